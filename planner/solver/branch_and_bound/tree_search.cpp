#include "planner/solver/branch_and_bound/tree_search.h"

#include <numeric>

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

}  // namespace dtplan::solver
