#include "planner/step/training_step.h"

#include <algorithm>

#include "planner/step/passes/expert_ops.h"
#include "planner/step/passes/fp8.h"
#include "planner/step/passes/optimizer.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/raise_experts.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

Model apply_recipe(const Model& given, const Recipe& recipe, std::optional<Stages>& stages) {
  if (given.graph.holds_update && (recipe.microbatches > 1 || recipe.pipeline))
    throw InputError(
        "a graph that holds its optimizer's update takes no micro-batches and no pipeline; write a scan, or "
        "export its loss "
        "and "
        "gradients, and give --optimizer");
  std::optional<Model> copied;
  if (recipe.key_head_copies > 1) copied = with_key_head_copies(given, recipe.key_head_copies);
  const Model& source = copied ? *copied : given;
  MicrobatchModel step = recipe.microbatches > 1
                             ? one_microbatch(source, recipe.microbatches, recipe.balances_microbatches)
                             : MicrobatchModel{source, std::vector<bool>(source.graph.outputs.size())};
  const bool recomputes = recipe.is_fused || recipe.recomputes();
  if (recomputes && has_backward_pass(source.graph)) step.model = with_recomputation(step.model, recipe);
  if (recipe.loss_chunks > 1) step.model = with_chunked_loss(step.model, recipe.loss_chunks);
  if (recipe.is_fused) step.model = with_fused_chains(step.model, recipe);
  if (recipe.fp8 != Fp8::none) mark_fp8(step.model.graph, recipe.fp8);
  const bool ends_as_it_is = recipe.microbatches == 1 && recipe.optimizer == Optimizer::none;
  Model model = ends_as_it_is ? std::move(step.model) : with_sums_and_updates(std::move(step), recipe);
  if (const std::optional<Pipeline>& pipeline = recipe.pipeline) {
    stages = Stages{Timetable(pipeline->schedule, pipeline->stages(), recipe.microbatches)};
    model = with_stages(model, *pipeline, *stages);
  }
  if (recipe.expert_imbalance) experts::mark_ragged(model.graph, *recipe.expert_imbalance);
  return model;
}

std::vector<TensorRole> tensor_roles(const Graph& graph, const std::vector<TensorId>& root) {
  std::vector<TensorRole> roles(graph.tensors.size(), TensorRole::activation);
  std::vector<bool> feeds_compute(graph.tensors.size());
  // A compiler writes the gradients of stacked layers straight into their stack.
  std::vector<bool> is_stack(graph.tensors.size());
  for (const GraphOutput& output : graph.outputs) {
    const int producer = graph.tensors[output.tensor].producer;
    is_stack[output.tensor] = graph.is_compiled && output.gradient_of != kNone && producer != kNone &&
                              graph.nodes[producer].is(OpKind::cat);
  }
  const auto stacks = [&](const Node& node) { return node.is(OpKind::cat) && is_stack[node.outputs[0]]; };
  for (const Node& node : graph.nodes) {
    if (node.operation->accumulates || node.phase == Phase::update || node.body().is_view() || stacks(node))
      continue;
    for_each_read(node, [&](TensorId input) { feeds_compute[root[input]] = true; });
  }
  const auto mark_gradient = [&](TensorId tensor) {
    if (!feeds_compute[root[tensor]]) roles[root[tensor]] = TensorRole::gradient;
  };
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) mark_gradient(output.tensor);
    if (!replaces_input(graph, output)) continue;
    const bool is_parameter = graph.inputs[output.updates].kind == InputKind::parameter;
    roles[root[output.tensor]] = is_parameter ? TensorRole::updated_parameter : TensorRole::optimizer_state;
    // An update's first operand is the gradient.
    if (!graph.holds_update) mark_gradient(graph.nodes[graph.tensors[output.tensor].producer].inputs[0]);
  }
  for (const Node& node : graph.nodes) {
    if (!stacks(node) && !(graph.holds_update && node.phase == Phase::update)) continue;
    for_each_read(node, [&](TensorId input) {
      const int producer = graph.tensors[root[input]].producer;
      if (producer != kNone && graph.nodes[producer].phase == Phase::backward) mark_gradient(input);
    });
  }
  // A tied weight's gradient is the total of sums that its stages exchange.
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->phase == Phase::update && roles[node->outputs[0]] == TensorRole::gradient)
      for_each_read(*node, mark_gradient);
  }
  for (const Node& node : graph.nodes) {
    if (node.operation->accumulates && roles[node.outputs[0]] == TensorRole::gradient)
      mark_gradient(node.inputs[0]);
  }
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter) roles[input.tensor] = TensorRole::parameter;
    if (input.kind == InputKind::optimizer_state) roles[input.tensor] = TensorRole::optimizer_state;
  }
  for (TensorId tensor = 0; tensor < count(roles); ++tensor) roles[tensor] = roles[root[tensor]];
  return roles;
}

std::vector<bool> background_tensors(const Graph& graph, const std::vector<TensorId>& root,
                                     const std::vector<TensorRole>& roles) {
  const auto heavy = [](const Node& node) { return is_heavy(node.body()); };
  const auto first_heavy = std::ranges::find_if(graph.nodes, heavy) - graph.nodes.begin();
  const auto last_heavy =
      graph.nodes.rend() - std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), heavy) - 1;
  std::vector<bool> is_background(graph.tensors.size());
  for (TensorId tensor = 0; tensor < count(roles); ++tensor) {
    is_background[tensor] =
        roles[tensor] == TensorRole::parameter ||
        (roles[tensor] == TensorRole::gradient && graph.tensors[tensor].producer < last_heavy);
  }
  for (int index = 0; index < count(graph.nodes) && index <= first_heavy; ++index) {
    const Node& node = graph.nodes[index];
    if (node.body().is_view()) continue;
    for_each_read(node, [&](TensorId input) { is_background[root[input]] = false; });
  }
  for (TensorId tensor = 0; tensor < count(roles); ++tensor)
    is_background[tensor] = is_background[root[tensor]];
  return is_background;
}

/// Overlap needs many buckets in a step, so a model with under 2 * kMinBuckets parameters is priced with one
/// collective to a bucket. A layer has about kMaxMembers weights that are ready together.
int typical_bucket(const Graph& graph) {
  constexpr int64_t kMinBuckets = 24, kMaxMembers = 4;
  const int64_t parameters = std::ranges::count(graph.inputs, InputKind::parameter, &GraphInput::kind);
  return static_cast<int>(std::clamp<int64_t>(parameters / kMinBuckets, 1, kMaxMembers));
}

StepPtr analyse(std::shared_ptr<const Model> source, std::shared_ptr<const Model> routed,
                const Recipe& recipe) {
  if (recipe.expert_imbalance && !routed)
    throw InputError("the recipe routes experts, but the graph has none that can be; plan again");
  std::optional<Stages> stages;
  auto model = recipe.is_plain() ? source
                                 : std::make_shared<const Model>(apply_recipe(
                                       recipe.expert_imbalance ? *routed : *source, recipe, stages));
  const Graph& graph = model->graph;
  std::vector<TensorId> roots = storage_roots(graph);
  std::vector<TensorRole> roles = tensor_roles(graph, roots);
  std::vector<bool> is_background = background_tensors(graph, roots, roles);
  return std::make_shared<const TrainingStep>(
      TrainingStep{std::move(source), std::move(routed), recipe, std::move(model), std::move(roots),
                   std::move(roles), std::move(is_background), typical_bucket(graph), std::move(stages)});
}

}  // namespace

StepPtr make_step(Model source, const Recipe& recipe) {
  mark_phases(source.graph);
  for (int index = 0; index < count(source.graph.nodes); ++index) source.graph.nodes[index].origin = index;
  std::optional<Model> routed = raise_experts(source);
  return analyse(std::make_shared<const Model>(std::move(source)),
                 routed ? std::make_shared<const Model>(std::move(*routed)) : nullptr, recipe);
}

StepPtr with_recipe(const StepPtr& step, const Recipe& recipe) {
  return recipe == step->recipe ? step : analyse(step->source, step->routed, recipe);
}

bool replaces_input(const Graph& graph, const GraphOutput& output) {
  const int producer = graph.tensors[output.tensor].producer;
  return output.updates != kNone && output.is_donated && producer != kNone &&
         graph.nodes[producer].phase == Phase::update;
}

}  // namespace dtplan
