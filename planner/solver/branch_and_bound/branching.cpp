#include "planner/solver/branch_and_bound/branching.h"

#include <cmath>

#include "planner/solver/core/incidence.h"

namespace dtplan::solver {

using Trial = CuttingPlanes::Trial;

std::optional<Split> split_by_memory(const Problem& problem, double limit, const CuttingPlanes& search) {
  Multipliers multipliers = search.best_multipliers();
  // A time step that has no price yet may be all that keeps the mixture from being one choice.
  const double trace = multipliers.total() > 0 ? multipliers.total() / 100 : 1;
  std::vector<const Trial*> mixture;
  for (const Trial& trial : search.trials()) {
    if (trial.weight == 0) continue;
    mixture.push_back(&trial);
    if (trial.peak > limit) multipliers.add(overflows(trial.profile, limit)[0], trace);
  }
  if (mixture.size() < 2) return std::nullopt;
  const Choice& main_choice = std::ranges::max(mixture, {}, &Trial::weight)->choice;
  const std::vector<double> of_usage = multipliers.of_usages(problem);
  const Incidence incidence(problem);

  std::optional<Split> best;
  double widest = 0;
  std::vector<double> worth;
  for (int node = 0; node < problem.node_count(); ++node) {
    worth.assign(problem.state_counts[node], 0);
    for (const int usage : incidence.usages(node)) {
      if (of_usage[usage] == 0) continue;
      const Side side(problem, problem.usages[usage].bytes, node);
      const int other = side.other() == Term::kUnary ? 0 : main_choice[side.other()];
      for (int state = 0; state < count(worth); ++state) worth[state] += of_usage[usage] * side(state, other);
    }
    double low = worth[main_choice[node]];
    double high = low;
    double mean = 0;
    for (const Trial* trial : mixture) {
      low = std::min(low, worth[trial->choice[node]]);
      high = std::max(high, worth[trial->choice[node]]);
      mean += trial->weight * worth[trial->choice[node]];
    }
    const double spread = std::sqrt(std::max((high - mean) * (mean - low), 0.0)) + 1e-3 * (high - low);
    const double cut = std::clamp(mean, low, low + 0.999 * (high - low));
    if (spread <= widest || cut >= high) continue;
    widest = spread;
    best = {node, {}, spread};
    for (const double value : worth)
      best->is_first.push_back((value <= cut) == (worth[main_choice[node]] <= cut));
  }
  return best;
}

Split split_by_doubt(const Problem& problem, const Relaxation& relaxation) {
  const double blur = std::max(relaxation.value() - relaxation.bound(), 1.0) / problem.node_count();
  int best = 0;
  double best_score = -1;
  for (int node = 0; node < problem.node_count(); ++node) {
    const int chosen = relaxation.best()[node];
    double rival = std::numeric_limits<double>::infinity();
    for (int state = 0; state < problem.state_counts[node]; ++state) {
      if (state != chosen) rival = std::min(rival, relaxation.bound_with(node, state));
    }
    const double lead = std::max(rival - relaxation.bound_with(node, chosen), 0.0);
    const double degree = std::max(relaxation.degree(node), 1);
    const double score = degree / (blur + lead / degree);
    if (score > best_score) best = node;
    best_score = std::max(best_score, score);
  }
  Split split{best, std::vector<bool>(problem.state_counts[best])};
  split.is_first[relaxation.best()[best]] = true;
  return split;
}

}  // namespace dtplan::solver
