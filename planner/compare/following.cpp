#include "planner/compare/following.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "planner/base/disjoint_sets.h"
#include "planner/base/overloaded.h"
#include "planner/compare/carrier.h"
#include "planner/compare/graph_match.h"
#include "planner/compare/old_choices.h"
#include "planner/compare/reordering.h"
#include "planner/plan/device_memory.h"
#include "planner/plan/verify.h"
#include "planner/search/memory_limit.h"
#include "planner/search/planner.h"
#include "planner/search/step_planner.h"

namespace dtplan {
namespace {

/// Throws a Rejection if a placement has no counterpart.
void copy_steps(const Plan& old, const GraphMatch& match, Plan& plan) {
  const Carrier carrier(old, plan.graph(), plan.mesh);
  const auto carry = [&](TensorId tensor, Placement& placement) {
    std::optional<Placement> carried = carrier.carried(tensor, placement, match.tensors.to_new[tensor]);
    if (!carried) throw Rejection("a placement has no counterpart");
    placement = std::move(*carried);
  };
  plan.inputs.resize(old.inputs.size());
  plan.outputs.resize(old.outputs.size());
  for (size_t input = 0; input < old.inputs.size(); ++input)
    carry(old.graph().inputs[input].tensor, plan.inputs[match.inputs.to_new[input]] = old.inputs[input]);
  for (size_t output = 0; output < old.outputs.size(); ++output)
    carry(old.graph().outputs[output].tensor,
          plan.outputs[match.outputs.to_new[output]] = old.outputs[output]);

  plan.instructions = old.instructions;
  plan.bucket_latencies = old.bucket_latencies;
  plan.holds_weights = old.holds_weights && plan.cluster.framework.follows_plan_in(Overlap::updates);
  plan.pairs_microbatches =
      old.pairs_microbatches && plan.cluster.framework.follows_plan_in(Overlap::experts);
  const Overloaded renumber{
      [&](Instruction::Op& op) {
        const Node& node = old.graph().nodes[op.node];
        for (size_t slot = 0; slot < node.inputs.size(); ++slot)
          carry(node.inputs[slot], op.strategy.inputs[slot]);
        for (size_t result = 0; result < node.outputs.size(); ++result)
          carry(node.outputs[result], op.strategy.outputs[result]);
        op.node = match.nodes.to_new[op.node];
      },
      [&](Instruction::Redistribution& step) {
        carry(step.tensor, step.from);
        carry(step.tensor, step.to);
        step.tensor = match.tensors.to_new[step.tensor];
        step.move = find_move(step.from, step.to).value_or(step.move);
      },
      [&](Instruction::Output& output) { output.index = match.outputs.to_new[output.index]; },
  };
  for (Instruction& instruction : plan.instructions) std::visit(renumber, instruction.action);
}

/// `target` with the very steps of `old`, in their order and priced anew. Nothing if its graph has another
/// form, or if the steps are not legal for it or do not fit.
std::optional<PlannedProgram> transplant(const Plan& old, Plan target) {
  const GraphMatch match = match_graphs(old.model(), target.model());
  if (!match.has_same_form) return std::nullopt;
  try {
    copy_steps(old, match, target);
    Program program = lower(target);
    record_program(program, target.summary.lower_bound, target);
    if (target.fits_gpu)
      target.memory_limit = room_for_tensors(target.cluster, own_overheads(target.summary));
    verify(target);
    return PlannedProgram{std::move(target), std::move(program)};
  } catch (const Rejection&) {
    return std::nullopt;
  }
}

using solver::Solution;

/// The search may give any plan that ties with the fastest, and the order of the ops alone moves that one by
/// about 0.1%.
constexpr double kTie = kStepTie + 1e-3;

template <class Cost>
bool is_tie(Cost a, Cost b) {
  return static_cast<double>(std::abs(a - b)) <= kTie * static_cast<double>(std::max(a, b));
}

/// The nodes where two choices differ fall into connected parts, whose costs do not depend on one another.
/// Each part that costs the same either way goes back to `old`.
void undo_idle_changes(const Formulation& formulation, const solver::Choice& old, double limit,
                       Solution& found) {
  Shortlists both;
  solver::Choice olds;
  solver::Choice news;
  for (size_t node = 0; node < old.size(); ++node) {
    const int own = found.choice[node];
    both.push_back(own == old[node] ? std::vector{own}
                                    : std::vector{std::min(own, old[node]), std::max(own, old[node])});
    olds.push_back(old[node] > own ? 1 : 0);
    news.push_back(own > old[node] ? 1 : 0);
  }
  const solver::Problem problem = formulation.problem(both);
  DisjointSets parts(old.size());
  const auto differs = [&](int node) { return node != solver::Term::kUnary && olds[node] != news[node]; };
  for (const solver::Term& term : problem.costs) {
    if (differs(term.row_node) && differs(term.column_node)) parts.merge(term.row_node, term.column_node);
  }
  std::vector<double> savings(old.size());
  for (const solver::Term& term : problem.costs) {
    savings[parts.leader(differs(term.row_node) ? term.row_node : term.column_node)] +=
        problem.value(term, olds) - problem.value(term, news);
  }
  for (int node = 0; node < count(old); ++node) {
    if (std::abs(savings[parts.leader(node)]) < 1) news[node] = olds[node];
  }
  const double peak = std::ranges::max(problem.profile(news));
  if (peak > limit) return;
  for (size_t node = 0; node < old.size(); ++node) found.choice[node] = both[node][news[node]];
  found.cost = problem.cost(news);
  found.peak = peak;
}

/// For a plan with the collectives of `like`.
double limit_of(const PlanOptions& options, const PlannedProgram& like) {
  return as_limit(tensor_limit(options, own_overheads(like.program.summary)));
}

/// The best solution that makes the choices of `plan`.
Solution solve_like(const PlannedProgram& plan, const Formulation& formulation, const PlanOptions& options) {
  return solve_within(formulation, old_choices(formulation, plan),
                      {limit_of(options, plan), {options.threads}});
}

/// By node; empty for a view.
std::vector<Strategy> strategies_of(const Plan& plan) {
  std::vector<Strategy> strategies(plan.graph().nodes.size());
  for (const Instruction& instruction : plan.instructions) {
    if (const auto* op = instruction.as<Instruction::Op>(); op != nullptr && !op->is_view)
      strategies[op->node] = op->strategy;
  }
  return strategies;
}

/// Whether `options`, which gave `fresh`, allow the old recipe's pipeline too.
bool may_keep(const Recipe& old, const Pipeline& fresh, const RecipeOptions& options) {
  return old.pipeline && old.pipeline->schedule.size() == fresh.schedule.size() &&
         old.microbatches == options.microbatches.value_or(old.microbatches) &&
         (!options.schedule || old.pipeline->kind == fresh.kind) &&
         (!options.virtual_stages || old.pipeline->stages() == fresh.stages()) &&
         (options.stage_layers.empty() || old.pipeline->starts == fresh.starts) &&
         (!options.recompute ||
          std::ranges::count(old.pipeline->recompute, *options.recompute) == old.pipeline->stages());
}

/// `fresh`, with the old choices wherever `options` leave one open.
Recipe with_old_choices(Recipe fresh, const Recipe& old, const RecipeOptions& options) {
  if (fresh.pipeline || old.pipeline) {
    if (!fresh.pipeline || !may_keep(old, *fresh.pipeline, options)) return fresh;
    fresh.pipeline = old.pipeline;
  }
  if (!options.microbatches) fresh.microbatches = old.microbatches;
  fresh.balances_microbatches = options.balances_microbatches && fresh.microbatches > 1;
  fresh.loss_chunks = options.loss_chunks.value_or(old.loss_chunks);
  if (options.recompute) return fresh;
  fresh.recompute = old.recompute;
  fresh.recomputed_blocks = old.recomputed_blocks;
  fresh.others = old.others;
  return fresh;
}

/// For a graph that differs from the old one in names, and in the order of its inputs and outputs, at most.
std::optional<PlannedProgram> old_steps_if_tied(const Plan& old, const Plan& fresh,
                                                const RecipeOptions& recipes) {
  const GraphMatch match = match_graphs(old.source_model(), fresh.source_model());
  if (!match.is_same || with_old_choices(fresh.recipe(), old.recipe(), recipes) != old.recipe())
    return std::nullopt;
  Plan target = fresh;
  if (old.recipe() != fresh.recipe()) {
    target.step = with_recipe(fresh.step, old.recipe());
    target.background_weight = old.background_weight;
    target.summary.lower_bound = std::min(old.summary.lower_bound, fresh.summary.lower_bound);
  }
  std::optional<PlannedProgram> same = transplant(old, std::move(target));
  if (!same) return std::nullopt;
  const Summary& kept = same->plan.summary;
  if (is_tie(kept.step_time, fresh.summary.step_time)) return same;
  const bool is_as_good = kept.step_time < fresh.summary.step_time ||
                          (old.recipe() == fresh.recipe() && is_tie(kept.objective, fresh.summary.objective));
  const bool is_reordered =
      !std::ranges::is_sorted(match.inputs.to_new) || !std::ranges::is_sorted(match.outputs.to_new);
  return is_as_good && is_reordered ? same : std::nullopt;
}

PlannedProgram keep_ties(const PlannedProgram& old, PlannedProgram fresh, const PlanOptions& options) {
  const Plan& plan = fresh.plan;
  if (std::optional<PlannedProgram> same = old_steps_if_tied(old.plan, plan, options.recipes))
    return std::move(*same);
  StepPlanner planner(plan.step, plan.mesh, options);
  Solution kept = solve_like(old, planner.formulation(), options);
  Solution found = solve_like(fresh, planner.formulation(), options);
  if (!found.fits) return fresh;
  if (kept.fits && is_tie(kept.cost, found.cost)) {
    found = std::move(kept);
  } else {
    undo_idle_changes(planner.formulation(), kept.choice, limit_of(options, fresh), found);
  }
  found.lower_bound = static_cast<double>(plan.summary.lower_bound);
  try {
    PlannedProgram mixed = planner.adopt(std::move(found));
    // Choices of equal cost may still overlap differently.
    return is_tie(mixed.plan.summary.step_time, plan.summary.step_time) ? std::move(mixed) : std::move(fresh);
  } catch (const Rejection&) {  // The mix does not fit, or has a move that the target cannot run.
    return fresh;
  }
}

PlannedProgram keep_all(const PlannedProgram& old, const Model& model, const Mesh& mesh,
                        PlanOptions options) {
  const RecipeOptions given = options.recipes;
  const Recipe& was = old.plan.recipe();
  options.recipes.microbatches = given.microbatches.value_or(was.microbatches);
  options.recipes.recompute = given.recompute.value_or(was.max_recompute());
  if (was.pipeline && mesh.pipeline_size() == old.plan.mesh.pipeline_size() && !given.asks_for_pipeline() &&
      !given.microbatches) {
    options.recipes.schedule = was.pipeline->kind;
    options.recipes.virtual_stages = was.pipeline->virtual_stages();
  }
  const ProblemObserver on_problem = std::exchange(options.on_problem, {});
  const Plan fresh = make_plan(model, mesh, options).plan;  // For its bound.
  const bool has_same_blocks = match_graphs(old.plan.source_model(), fresh.source_model()).has_same_form;
  const Recipe recipe = has_same_blocks ? with_old_choices(fresh.recipe(), was, given) : fresh.recipe();

  StepPlanner planner(with_recipe(fresh.step, recipe), mesh, options);
  if (on_problem)
    on_problem(planner.formulation().problem(old_choices(planner.formulation(), old)),
               limit_of(options, old));
  Solution kept = solve_like(old, planner.formulation(), options);
  kept.lower_bound =
      static_cast<double>(recipe == fresh.recipe() ? fresh.summary.lower_bound : planner.least_compute());
  PlannedProgram planned = planner.adopt(std::move(kept));
  // The same choices may take other routes on another cluster, so the old steps go first if they make them.
  std::optional<PlannedProgram> same = transplant(old.plan, planned.plan);
  return same && strategies_of(same->plan) == strategies_of(planned.plan) ? std::move(*same)
                                                                          : std::move(planned);
}

}  // namespace

PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& given, const Guide& guide) {
  const PlanOptions options = for_graph(given, model.graph);
  if (guide.old == nullptr || guide.old->plan.strategy != options.strategy)
    return make_plan(std::move(model), mesh, options);
  adopt_order(model, guide.old->plan.source_model());
  if (guide.where == Guide::Where::possible) return keep_all(*guide.old, model, mesh, options);
  return keep_ties(*guide.old, make_plan(std::move(model), mesh, options), options);
}

}  // namespace dtplan
