#include "planner/solver/branch_and_bound/tree_search.h"

#include <numeric>

#include "planner/solver/branch_and_bound/presolve.h"

namespace dtplan::solver {
namespace {

bool comes_later(const Branch& a, const Branch& b) { return a.bound > b.bound; }

}  // namespace

TreeSearch::TreeSearch(const Problem& problem, Multipliers multipliers, double bound) {
  const int states = std::reduce(problem.state_counts.begin(), problem.state_counts.end());
  open_.push_back(
      {std::vector<bool>(states, true), std::move(multipliers), std::max(bound, problem.constant)});
}

bool TreeSearch::is_full() const {
  // 512 MiB of open branches, each a bit for every state plus an allowance for its multipliers and headers.
  constexpr size_t kMaxBytes = size_t{1} << 29;
  constexpr size_t kOverhead = 400;
  return !open_.empty() && open_.size() * (open_[0].is_allowed.size() / 8 + kOverhead) > kMaxBytes;
}

double TreeSearch::bound() const {
  return open_.empty() ? std::numeric_limits<double>::infinity() : open_.front().bound;
}

std::optional<Branch> TreeSearch::take(double cutoff) {
  if (bound() >= cutoff) return std::nullopt;
  std::ranges::pop_heap(open_, comes_later);
  Branch branch = std::move(open_.back());
  open_.pop_back();
  return branch;
}

void TreeSearch::put(Branch branch) {
  open_.push_back(std::move(branch));
  std::ranges::push_heap(open_, comes_later);
}

Finding search_part(const Problem& problem, const StateLists& states, const Multipliers& multipliers,
                    double budget, BoundingOptions options) {
  Finding finding;
  const std::optional<Presolved> part = presolve(problem, Substitution::keeping(states), options.limit,
                                                 options.cutoff, options.effort, finding.work);
  finding.is_complete = !part;
  if (!part) return finding;
  TreeSearch tree(part->problem, multipliers, 0);
  std::optional<Branch> branch = tree.take(options.cutoff);
  bool is_first = true;
  while (branch && !options.effort.is_out_of_time()) {
    ++options.seed;
    Bounded bounded = bound_branch(part->problem, *branch, options);
    finding.work += bounded.work;
    if (std::exchange(is_first, false)) {
      for (Choice& choice : bounded.near_misses)
        finding.near_misses.push_back(part->expand(std::move(choice)));
    }
    if (bounded.best) finding.choice = part->expand(std::move(*bounded.best));
    options.cutoff = bounded.best_cost;
    // Following the better child down finds choices that fit sooner than the lowest bound does.
    for (size_t child = 1; child < bounded.children.size(); ++child)
      tree.put(std::move(bounded.children[child]));
    branch = bounded.children.empty() ? tree.take(options.cutoff) : std::move(bounded.children[0]);
    if (finding.work > budget) break;
  }
  finding.is_complete = !branch;
  return finding;
}

}  // namespace dtplan::solver
