#include "planner/search/planner.h"

#include <algorithm>
#include <bit>
#include <map>

#include "planner/base/text.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/presets.h"
#include "planner/search/recipe_search.h"
#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

constexpr RecipeSearch::Budget kUsual = RecipeSearch::kUsual, kFirstThatFits{0, 0};

/// Groups the axes that have one role in a preset.
AxisGroups groups_by_role(const PresetAxes& preset, AxisSet working) {
  std::map<std::array<bool, 5>, AxisSet> by_role;
  for (AxisSet rest = working; rest != 0; rest &= rest - 1) {
    const int axis = std::countr_zero(rest);
    by_role[{axis == preset.tensor_axis, axis == preset.expert_axis, has_axis(preset.sharding_axes, axis),
             has_axis(preset.gradient_axes, axis), has_axis(preset.state_axes, axis)}] |= axis_bit(axis);
  }
  AxisGroups groups;
  for (const auto& [role, axes] : by_role) groups.push_back(axes);
  return groups;
}

/// Coarser views of a mesh, the coarsest first. The search takes many times longer with each axis, so these
/// are planned in a fraction of its time. The first has two groups: outer axes that the batch can fill, and
/// inner ones, which span a node if they can. Each later one frees the innermost axis that is still grouped.
std::vector<AxisGroups> coarse_views(const Mesh& mesh, int64_t batch, const PlanOptions& options) {
  const AxisSet working = working_axes(mesh);
  const int axes = std::popcount(working);
  if (axes <= 2 || options.is_explicit) return {};
  if (find_preset(options.strategy) != nullptr) {
    const AxisGroups groups = groups_by_role(preset_named(options.strategy).on(mesh), working);
    return count(groups) < axes ? std::vector<AxisGroups>{groups} : std::vector<AxisGroups>{};
  }
  AxisSet outer = working & ~std::bit_floor(working);
  while (std::popcount(outer) > 1 &&
         (batch % mesh.group_size(outer) != 0 ||
          mesh.group_size(working & ~(outer ^ std::bit_floor(outer))) <= options.cluster.host.gpus))
    outer ^= std::bit_floor(outer);
  std::vector<AxisGroups> views = {{outer, working & ~outer}};
  while (count(views.back()) + 1 < axes && options.strategy == "auto") {
    AxisGroups finer = views.back();
    AxisSet& group = finer[std::popcount(finer[1]) > 1 ? 1 : 0];
    const AxisSet freed = std::bit_floor(group);
    group ^= freed;
    finer.push_back(freed);
    views.push_back(std::move(finer));
  }
  return views;
}

/// Plans one mesh so that a plan is in hand whenever a time limit or a signal ends the search: first on
/// coarser views of the mesh, as drafts, and then on the mesh itself. Drafts are used only if that is cut
/// short, so they change no other plan.
class AnytimeSearch {
 public:
  AnytimeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options)
      : mesh_(mesh),
        options_(options),
        ops_(count(steps.source().nodes)),
        views_(coarse_views(mesh, batch_size(steps.source()), options)),
        deadline_(options, ops_),
        steps_(steps) {}

  PlannedProgram run() {
    check_expert_axis();
    warn_of_misfit(options_.strategy, steps_.source(), mesh_);
    if (options_.time_limit_s) {
      for (const AxisGroups& view : views_) draft(view, kUsual);
    } else if (options_.stop != nullptr && !views_.empty() && !can_draft_after_a_signal()) {
      draft(views_.front(), kFirstThatFits);
    }
    RecipeSearch search(steps_, mesh_, options_, deadline_, {kUsual, views_.empty(), {}, !views_.empty()});
    search.screen();
    search.refine();
    search.break_ties();
    if (!search.is_cut_short()) {
      if (options_.time_limit_s) search.persist();
      return search.finish();
    }
    if (!search.has_plan() && !draft_ && !views_.empty()) draft(views_.front(), kFirstThatFits);
    if (!draft_ || !draft_->has_plan() || (search.has_plan() && step_of(search) <= step_of(*draft_)))
      return search.finish();
    return draft_->finish_as_draft(search);
  }

 private:
  void check_expert_axis() const {
    const int experts = steps_.fewest_experts();
    const Preset* preset = find_preset(options_.strategy);
    for (int axis = 0; axis < mesh_.axis_count() && experts > 0; ++axis) {
      const auto& [name, size] = mesh_.axes()[axis];
      if (size > experts &&
          (lowercase(name) == "ep" || (preset != nullptr && preset->on(mesh_).expert_axis == axis))) {
        throw InputError(
            "axis {} has {} ranks, too many to split {} experts; give an axis ep of at most {}, and the "
            "other ranks to another axis",
            name, size, experts, experts);
      }
    }
  }

  static Nanoseconds step_of(const RecipeSearch& search) { return search.best().summary().step_time; }

  /// A small graph's draft takes a fifth of a second, which would slow its search on three axes by a third.
  bool can_draft_after_a_signal() const {
    // A larger graph's draft would not finish within the grace that a signal allows; see deadline.cpp.
    constexpr int kFewOps = 10'000;
    return ops_ < kFewOps && views_.size() == 1;
  }

  void draft(const AxisGroups& view, RecipeSearch::Budget budget) {
    const bool is_first = draft_ == nullptr;
    auto search = std::make_unique<RecipeSearch>(steps_, mesh_, options_, deadline_,
                                                 RecipeSearch::Terms{budget, is_first, view});
    search->screen();
    if (budget.work > 0) {
      search->refine();
      search->break_ties();
    }
    if (is_first || (search->has_plan() && (!draft_->has_plan() || step_of(*search) < step_of(*draft_))))
      draft_ = std::move(search);
  }

  const Mesh& mesh_;
  const PlanOptions& options_;
  int ops_;
  std::vector<AxisGroups> views_;
  Deadline deadline_;
  StepCatalog& steps_;
  std::unique_ptr<RecipeSearch> draft_;  ///< The best so far.
};

}  // namespace

void check_fp8(const PlanOptions& options) {
  const Gpu& gpu = options.cluster.gpu;
  if (options.recipes.fp8 != Fp8::none && gpu.float8_tflops <= gpu.half_tflops)
    throw InputError("{} has no fp8 matmuls; choose another --cluster, or give its float8_tflops", gpu.name);
  if (options.recipes.fp8 == Fp8::mxfp8 && !gpu.has_block_scales)
    throw InputError("{} has no mxfp8; choose other scales or another --cluster, or give its block_scales",
                     gpu.name);
}

PlanOptions for_graph(PlanOptions options, const Graph& graph) {
  check_fp8(options);
  Gpu& gpu = options.cluster.gpu;
  RecipeOptions& recipes = options.recipes;
  gpu.is_burst = gpu.burst_speedup > 1 && !has_backward_pass(graph);
  recipes.is_fused = recipes.is_fused || options.cluster.framework.fuses || graph.is_compiled;
  if (options.cluster.framework.is_annotated) {
    recipes.recompute = recipes.recompute.value_or(Recompute::none);
    for (std::optional<int>* parts : {&recipes.microbatches, &recipes.loss_chunks, &recipes.key_head_copies})
      *parts = parts->value_or(1);
  }
  return options;
}

PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options) {
  if (options.recipes.asks_for_pipeline() && !mesh.has_pipeline()) {
    throw InputError(
        "--schedule, --virtual-stages and --stage-layers need a pipeline, and mesh {} has none; give it an "
        "axis of two or more ranks, and name that pp or give --pipeline AXIS",
        to_string(mesh));
  }
  if (options.is_explicit && mesh.has_pipeline())
    throw InputError("--explicit allows no sends between stages; give --pipeline none");
  model.mesh = mesh.whole();
  const PlanOptions own = for_graph(options, model.graph);
  StepCatalog steps(std::move(model), recipes_in_step(own), own.cluster);
  return make_plan(steps, mesh, own);
}

PlannedProgram make_plan(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options) {
  return AnytimeSearch(steps, mesh, options).run();
}

}  // namespace dtplan
