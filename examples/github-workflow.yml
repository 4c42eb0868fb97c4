# Copy this to .github/workflows/plans.yml. It fails a pull request that makes a plan in plans/ dearer.
name: plans
on: pull_request

permissions:
  contents: read
  pull-requests: write

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      # Set the repository variable DTPLAN to a wheel's URL, or to git+https://...@COMMIT. Pin it: a new release
      # may have a new cost model, and that belongs in a pull request of its own.
      - run: pip install "$DTPLAN"
        env:
          DTPLAN: ${{ vars.DTPLAN }}

      # If the graphs are not committed, write them here, to the paths that the baselines record.

      - run: dtplan check plans/ --markdown check.md --junit check.xml

      - name: Show the result on the job's page
        if: ${{ !cancelled() && hashFiles('check.md') != '' }}
        run: cat check.md >> "$GITHUB_STEP_SUMMARY"

      # A fork's token cannot comment.
      - name: Comment on the pull request
        if: ${{ failure() && hashFiles('check.md') != '' && !github.event.pull_request.head.repo.fork }}
        run: gh pr comment "$NUMBER" --body-file check.md
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: dtplan-check
          path: check.xml
