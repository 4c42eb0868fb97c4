#include "planner/solver/branch_and_bound/part_search.h"

#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/branch_and_bound/tree_search.h"

namespace dtplan::solver {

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
