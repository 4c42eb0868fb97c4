#include "planner/plan/searches.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <utility>

#include "planner/base/parallel.h"
#include "planner/lazy/shortlist_search.h"
#include "planner/plan/eager.h"
#include "planner/plan/layouts.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

/// A choice that was made with no search, and so is its own bound.
ShortlistSolution priced(const Formulation& formulation, const solver::Choice& choice,
                         const SolveOptions& options) {
  const Appraisal own = appraise(formulation, choice, options.effort.threads);
  return {{choice, own.cost, own.peak, own.cost, own.peak <= options.memory_limit}, only(choice)};
}

/// Solving on full tables takes time as the cube of a node's states.
bool can_afford_tables(const Formulation& formulation) {
  constexpr int kFewStates = 100;
  constexpr double kLittleWork = 2e8;
  int most = 0;
  double work = 0;
  for (const Formulation::ChoiceNode& node : formulation.nodes()) {
    most = std::max(most, node.states);
    work += std::pow(node.states, 3);
  }
  return most <= kFewStates || work <= kLittleWork;
}

/// The free search is not exact, so the hand-written layouts get their chance to beat it.
/// Each stops as soon as its bound shows that it cannot.
ShortlistSolution solve_freely(const Formulation& formulation, SolveOptions options) {
  ShortlistSolution found = can_afford_tables(formulation)
                                ? ShortlistSolution{solve_within(formulation, {}, options), {}}
                                : lazy::search_by_shortlists(formulation, options);
  Solution& best = found.solution;
  // A search that was cut short may have no sensible plan yet.
  constexpr double kSensibleGap = 0.05;
  const double slack = options.effort.is_out_of_time() ? kSensibleGap * best.cost : 1;
  if (best.fits && best.cost - best.lower_bound < slack) return found;

  const WeightRoles roles(formulation.space());
  std::vector<Layout> layouts;
  std::vector<ShortlistSolution> rivals;
  for (const std::string& name : layout_names()) {
    const Layout layout = layout_named(name, formulation.space().mesh());
    if (std::ranges::count(layouts, layout) > 0) continue;
    layouts.push_back(layout);
    rivals.push_back({{}, allowed_states(formulation, roles, layout)});
  }
  const int threads = std::exchange(options.effort.threads, 1);
  options.on_progress = nullptr;
  if (best.fits) options.cutoff = best.cost;
  parallel_for(count(rivals), threads, [&](int index) {
    rivals[index].solution = solve_within(formulation, rivals[index].shortlists, options);
  });
  for (ShortlistSolution& rival : rivals) {
    if (!is_better(rival.solution, best)) continue;
    rival.solution.lower_bound = best.lower_bound;
    best = std::move(rival.solution);
    if (!found.shortlists.empty()) found.shortlists = std::move(rival.shortlists);
  }
  return found;
}

ShortlistSolution solve_for(const Formulation& formulation, const PlanOptions& options,
                            const SolveOptions& solve_options) {
  if (options.strategy == "auto") return solve_freely(formulation, solve_options);
  if (options.strategy == "eager") return priced(formulation, eager_choice(formulation), solve_options);
  if (options.strategy == "random")
    return priced(formulation, random_choice(formulation, options.seed), solve_options);
  const Mesh& mesh = formulation.space().mesh();
  const Layout layout = layout_named(options.strategy, mesh);
  if (mesh.axis_count() == 1 && (options.strategy == "hsdp" || options.strategy == "fsdp+tp")) {
    spdlog::warn("{} needs two mesh axes; on {} it is plain {}", options.strategy, to_string(mesh),
                 layout.tensor_axis == kNone ? "fsdp" : "tp");
  }
  if (std::ranges::count(formulation.space().graph().inputs, InputKind::parameter, &GraphInput::kind) == 0) {
    spdlog::warn(R"(no input has "kind": "parameter", so {} treats them all as batches)", options.strategy);
  }
  const Shortlists allowed = allowed_states(formulation, WeightRoles(formulation.space()), layout);
  return {solve_within(formulation, allowed, solve_options), allowed};
}

/// Spends the time that a time limit has left on the problem that gave the plan.
void improve_until_deadline(const Formulation& formulation, bool is_free, SolveOptions options,
                            ShortlistSolution& found) {
  constexpr double kNegligibleGap = 1e-4;
  Solution& best = found.solution;
  if (options.effort.is_out_of_time() || !best.fits ||
      best.cost - best.lower_bound <= kNegligibleGap * best.cost)
    return;
  const bool bounds_all = !is_free || found.shortlists.empty();
  options.goal = {kNegligibleGap, solver::kUnlimited};
  if (!bounds_all) options.on_progress = nullptr;
  Solution again = solve_within(formulation, found.shortlists, options);
  const double bound = bounds_all ? std::max(best.lower_bound, again.lower_bound) : best.lower_bound;
  if (is_better(again, best)) best = std::move(again);
  best.lower_bound = bound;
}

}  // namespace

ShortlistSolution search(const Formulation& formulation, const PlanOptions& options,
                         const SolveOptions& solve_options) {
  ShortlistSolution found = solve_for(formulation, options, solve_options);
  if (options.time_limit_s)
    improve_until_deadline(formulation, options.strategy == "auto", solve_options, found);
  return found;
}

}  // namespace dtplan
