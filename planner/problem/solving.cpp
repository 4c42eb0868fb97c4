#include "planner/problem/solving.h"

namespace dtplan {

solver::Solution solve_within(const Formulation& formulation, const Shortlists& shortlists,
                              const solver::SolveOptions& options) {
  solver::Solution solution = solver::solve(formulation.problem(shortlists, options.effort.threads), options);
  for (int node = 0; node < count(solution.choice) && !shortlists.empty(); ++node) {
    if (!shortlists[node].empty()) solution.choice[node] = shortlists[node][solution.choice[node]];
  }
  return solution;
}

Appraisal appraise(const Formulation& formulation, const solver::Choice& choice, int threads) {
  const solver::Problem problem = formulation.problem(only(choice), threads);
  const solver::Choice firsts(choice.size());
  const std::vector<double> profile = problem.profile(firsts);
  const auto peak = std::ranges::max_element(profile);
  return {problem.cost(firsts), *peak, static_cast<int>(peak - profile.begin())};
}

Shortlists only(const solver::Choice& choice) {
  Shortlists shortlists;
  for (const int state : choice) shortlists.push_back({state});
  return shortlists;
}

bool is_better(const solver::Solution& a, const solver::Solution& b) {
  if (a.fits != b.fits) return a.fits;
  return a.fits ? a.cost < b.cost : a.peak < b.peak;
}

}  // namespace dtplan
