#include "planner/trainers/layout.h"

#include <numeric>

#include "planner/base/text.h"
#include "planner/search/layers.h"
#include "planner/search/presets/presets.h"
#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Keeps the first reason that it is given.
class Obstacles {
 public:
  template <class... Args>
  void unless(bool holds, fmt::format_string<Args...> format, Args&&... args) {
    if (!holds && first_.empty()) first_ = fmt::format(format, std::forward<Args>(args)...);
  }
  const std::string& first() const { return first_; }

 private:
  std::string first_;
};

void check_degrees(const TrainerLayout& layout, const DecoderFacts& facts, Obstacles& found) {
  const auto& [pp, replicas, dp, cp, tp, ep] = layout.degrees;
  const int data = layout.degrees.data(), microbatches = layout.recipe.microbatches.value_or(1);
  found.unless(layout.trainer != Trainer::megatron || tp <= facts.key_heads,
               "dtplan prices its tensor parallelism only up to the {} key heads", facts.key_heads);
  found.unless(facts.heads % tp == 0 && facts.key_heads % tp == 0,
               "tp={} does not divide the {} query heads and {} key heads", tp, facts.heads, facts.key_heads);
  const int parts = tp * (cp > 1 || layout.trainer == Trainer::torchtitan ? 2 * cp : 1);
  found.unless(facts.length % parts == 0,
               "a sequence of {} tokens is not a multiple of {}, as tp={} and cp={} need", facts.length,
               parts, tp, cp);
  found.unless(
      layout.framework.context != ContextMethod::all_to_all || facts.key_heads % (int64_t{tp} * cp) == 0,
      "all-to-alls need tp x cp to divide the {} key heads", facts.key_heads);
  found.unless(facts.batch % (int64_t{data} * microbatches) == 0,
               "a batch of {} is not whole samples for {} data-parallel ranks and {} micro-batches",
               facts.batch, data, microbatches);
  if (facts.experts == 0) {
    found.unless(ep == 1, "the model has no experts for ep={}", ep);
  } else {
    found.unless(ep % tp == 0,
                 "ep={} is not a multiple of tp={}, and dtplan prices no tensor parallelism inside experts",
                 ep, tp);
    found.unless(facts.experts % ep == 0, "ep={} does not divide the {} experts", ep, facts.experts);
    found.unless((dp * cp * tp) % ep == 0 && (ep % (cp * tp) == 0 || (cp * tp) % ep == 0),
                 "ep={} is not made of whole groups of tp={}, cp={} and dp={}", ep, tp, cp, dp);
  }
  found.unless(pp == 1 || !facts.predicts_further,
               "dtplan cuts no pipeline for a trainer with multi-token prediction");
  found.unless(replicas == 1 ||
                   layout.sharding == (pp > 1 || layout.trainer == Trainer::megatron ? Sharding::optimizer
                                                                                     : Sharding::parameters),
               "it has no replicas of that sharding");
}

void check_recipe(const TrainerLayout& layout, const DecoderFacts& facts, Obstacles& found) {
  const RecipeOptions& recipe = layout.recipe;
  found.unless(recipe.optimizer == Optimizer::adamw, "its optimizer is AdamW");
  found.unless(recipe.loss_chunks == 1, "it does not take the loss in chunks");
  found.unless(recipe.key_head_copies == 1, "it does not copy key heads");
  found.unless(layout.framework.context != ContextMethod::any, "it needs one method of context parallelism");
  found.unless(recipe.recomputed_share == 1 || layout.degrees.pp == 1,
               "dtplan prices a pipeline's stages with all their layers recomputed, or none");
  if (layout.degrees.pp == 1) return;
  const std::vector<int>& layers = recipe.stage_layers;
  found.unless(layers.empty() || std::reduce(layers.begin(), layers.end()) == facts.layers,
               "its stages have {} layers, and the model {}", std::reduce(layers.begin(), layers.end()),
               facts.layers);
  found.unless(layout.sharding <= Sharding::optimizer,
               "in a pipeline, it keeps weights and gradients whole until the step ends");
}

void check_torchtitan(const TrainerLayout& layout, const DecoderFacts& facts, Obstacles& found) {
  const auto& [pp, replicas, dp, cp, tp, ep] = layout.degrees;
  const RecipeOptions& recipe = layout.recipe;
  const Framework& framework = layout.framework;
  const bool has_fsdp = layout.sharding != Sharding::none && dp * cp > 1;
  found.unless(
      has_fsdp || pp * tp * cp * ep == 1,
      "beside tp, pp or ep it computes in float32 unless it has FSDP; give dp or cp two or more ranks");
  found.unless(pp > 1 || layout.sharding != Sharding::optimizer, "it has no ZeRO-1; use fsdp");
  found.unless(layout.sharding != Sharding::gradients || recipe.microbatches.value_or(1) == 1,
               "dtplan prices weights that stay gathered only with no gradient accumulation");
  found.unless(pp == 1 || !facts.ties_embeddings, "it ties no embeddings across a pipeline");
  found.unless(pp == 1 || (!facts.has_head_norms && !facts.has_sinks),
               "its models with norms on their heads or with attention sinks have no pipeline");
  found.unless(cp == 1 || !facts.has_sinks, "its model with attention sinks has no context parallelism");
  found.unless(!facts.predicts_further, "it has no multi-token prediction");
  found.unless(!recipe.sums_in_half, "it reduces gradients in float32");
  found.unless(recipe.recompute != Recompute::pointwise && recipe.recompute != Recompute::mlp,
               "it recomputes none, selective or full");
  found.unless(recipe.fp8 != Fp8::delayed && recipe.fp8 != Fp8::blockwise,
               "its fp8 is tensorwise, rowwise or mxfp8");
  found.unless(facts.experts == 0 || recipe.fp8 != Fp8::tensorwise, "its experts' fp8 is rowwise or mxfp8");
  found.unless(cp == 1 || framework.context == ContextMethod::all_gather,
               "its context parallelism is all-gather");
  found.unless(cp == 1 || !facts.has_latent_attention,
               "its models with latent attention have no context parallelism");
  const bool is_compiled = recipe.is_fused && recipe.fuses_model;
  found.unless(!framework.has(Overlap::matmuls) || is_compiled,
               "it overlaps matmuls only in a compiled model");
  found.unless(recipe.fp8 != Fp8::mxfp8 || tp == 1 || !is_compiled,
               "it has no mxfp8 with tensor parallelism in a compiled model");
  found.unless(framework.has(Overlap::gradients) && !framework.has(Overlap::updates),
               "it overlaps gradients always, and updates never");
  if (!recipe.schedule) return;
  const ScheduleKind kind = *recipe.schedule;
  found.unless(!framework.has(Overlap::experts) || kind == ScheduleKind::dualpipe_v,
               "it overlaps experts only under dualpipe-v");
  if (pp == 1) return;
  found.unless(kind != ScheduleKind::zb_h1 && kind != ScheduleKind::zb_h2, "it has no schedule {}",
               to_string(kind));
  found.unless(kind < ScheduleKind::zb_v || !is_compiled, "{} does not run a compiled model",
               to_string(kind));
  found.unless(kind == ScheduleKind::gpipe || recipe.microbatches.value_or(pp) >= pp,
               "{} needs {} or more micro-batches", to_string(kind), pp);
  found.unless(recipe.stage_layers.size() < 2 ||
                   std::count(recipe.stage_layers.begin() + 1, recipe.stage_layers.end() - 1, 0) == 0,
               "a stage between the first and the last needs a layer");
}

void check_megatron(const TrainerLayout& layout, const DecoderFacts& facts, Obstacles& found) {
  const int pp = layout.degrees.pp;
  const RecipeOptions& recipe = layout.recipe;
  const Framework& framework = layout.framework;
  found.unless(recipe.is_mixed, "it keeps float32 master weights");
  found.unless(recipe.recompute != Recompute::selective &&
                   (recipe.recompute != Recompute::pointwise || facts.experts > 0),
               "it recomputes none, mlp or full, and pointwise in a mixture of experts");
  found.unless(recipe.fp8 != Fp8::rowwise, "its fp8 is delayed, tensorwise, blockwise or mxfp8");
  found.unless(!framework.has(Overlap::updates) || framework.has(Overlap::gradients),
               "it overlaps updates only with gradients");
  const bool pairs = framework.has(Overlap::experts);
  found.unless(!pairs || (layout.degrees.ep > 1 && recipe.recompute != Recompute::full &&
                          recipe.recompute != Recompute::mlp),
               "it overlaps experts only with ep, and with their layers not recomputed");
  if (!recipe.schedule || pp == 1) return;
  const bool interleaves = recipe.schedule == ScheduleKind::interleaved;
  found.unless(interleaves || recipe.schedule == ScheduleKind::one_f_one_b,
               "its schedules are 1f1b and interleaved");
  found.unless(!interleaves || recipe.microbatches.value_or(pp) % pp == 0,
               "interleaved needs a multiple of {} micro-batches", pp);
  found.unless(interleaves || !pairs, "in a pipeline, it overlaps experts only under interleaved");
}

RecipeOptions options_of(const TrainingStep& step) {
  const Recipe& recipe = step.recipe;
  RecipeOptions options{recipe.optimizer, recipe.is_mixed, recipe.is_fused, recipe.microbatches,
                        recipe.max_recompute()};
  options.expert_imbalance = recipe.expert_imbalance.value_or(options.expert_imbalance);
  options.balances_microbatches = true;
  options.fp8 = recipe.fp8;
  options.sums_in_half = recipe.sums_in_half;
  options.fuses_loss = recipe.fuses_loss;
  options.fuses_model = recipe.fuses_model;
  options.loss_chunks = recipe.loss_chunks;
  options.key_head_copies = recipe.key_head_copies;
  if (const std::optional<Pipeline>& pipeline = recipe.pipeline) {
    if (std::ranges::count(pipeline->recompute, *options.recompute) != pipeline->stages())
      throw Rejection("its stages differ in what they recompute");
    options.schedule = pipeline->kind;
    options.virtual_stages = pipeline->virtual_stages();
    options.stage_layers =
        layers_by_stage(*pipeline, layer_starts(step.routed ? *step.routed : *step.source, false));
    if (options.stage_layers.empty()) throw Rejection("a stage begins inside a layer, or after the head");
  } else if (recipe.recomputed_blocks > 0) {
    options.recomputed_share =
        1.0 * recipe.recomputed_blocks / find_blocks((step.routed ? *step.routed : *step.source).graph).count;
    if (options.recomputed_share < 1 &&
        (recipe.others != Recompute::none || recipe.recompute != Recompute::full))
      throw Rejection("its layers differ in what they recompute");
  }
  return options;
}

void read_attention(const Node& node, DecoderFacts& facts) {
  const auto shape_of = [&](std::string_view name) -> const Shape& {
    const auto found = std::ranges::find(node.operation->arguments, name, &Argument::name);
    return node.body()
        .equations[found != node.operation->arguments.end() ? found->value.as<Slot>()->index : 0]
        .type.shape;
  };
  if (shape_of("query").size() != 4) return;
  ++facts.layers;
  facts.heads = shape_of("query")[1];
  facts.key_heads = shape_of("key")[1];
  facts.length = shape_of("query")[2];
  facts.head_size = shape_of("query").back();
  facts.has_latent_attention = shape_of("key").back() != shape_of("value").back();
}

}  // namespace

std::optional<Trainer> trainer_named(std::string_view name) {
  const auto* const found = std::ranges::find(kTrainerNames, name);
  return found == kTrainerNames.end() ? std::nullopt
                                      : std::optional(static_cast<Trainer>(found - kTrainerNames.begin()));
}

DecoderFacts::DecoderFacts(const TrainingStep& step) : batch(batch_size(step.source->graph)) {
  const Graph& graph = (step.routed ? *step.routed : *step.source).graph;
  const std::optional<TensorId> logits = logits_of(graph);
  int heads_of_logits = 0;
  for (const Node& node : graph.nodes) {
    if (node.phase != Phase::forward) break;
    const std::vector<Argument>& arguments = node.operation->arguments;
    if (node.is(OpKind::attention)) read_attention(node, *this);
    if (node.is(OpKind::dispatch)) experts = *arguments[0].value.as<int64_t>();
    const auto top = std::ranges::find(arguments, "k", &Argument::name);
    if (top != arguments.end() && top->value.as<int64_t>() != nullptr)
      top_ks.insert(*top->value.as<int64_t>());
    const Node& head = logits ? graph.nodes[graph.tensors[*logits].producer] : node;
    heads_of_logits += node.operation == head.operation && node.module == head.module ? 1 : 0;
  }
  if (!logits || layers == 0)
    throw InputError(
        "a trainer runs the training step of a decoder with fused attention, and this graph is none; name "
        "the model's config.json");
  if (!is_half(graph.tensors[*logits].type.dtype))
    throw InputError("a trainer computes in 16 bits, and this graph in {}; give --dtype bfloat16",
                     to_string(graph.tensors[*logits].type.dtype));
  predicts_further = heads_of_logits > 1;
  layers -= heads_of_logits - 1;
  int tables = 0;
  int64_t widest_input = 0, expert_area = INT64_MAX;
  const std::vector<bool> needed = needed_tensors(graph);
  for (const GraphInput& input : graph.inputs) {
    const Shape& shape = graph.tensors[input.tensor].type.shape;
    if (input.kind != InputKind::parameter || !needed[input.tensor]) continue;
    weight_sides.insert(shape.begin(), shape.end());
    has_head_norms = has_head_norms || (shape == Shape{head_size} && heads > 1);
    has_sinks = has_sinks || shape == Shape{heads};
    if (shape.size() == 2 && shape[0] == graph.tensors[*logits].type.shape.back()) {
      ++tables;
      width = shape[1];
    } else if (shape.size() == 2) {
      widest_input = std::max(widest_input, shape[1]);
    } else if (shape.size() == 3) {
      expert_area = std::min(expert_area, shape[1] * shape[2]);
    }
  }
  mlp_width = widest_input;  // That of the projection back.
  expert_width = experts > 0 ? expert_area / std::max<int64_t>(width, 1) : 0;
  ties_embeddings = tables == 1;
}

Mesh TrainerLayout::mesh() const {
  const auto& [pp, replicas, dp, cp, tp, ep] = degrees;
  // The axis ep is the part of dp, or of cp, that the experts take beside all the axes inside it.
  const int of_dp = std::max(1, ep / (cp * tp)), of_cp = ep > 1 && ep < cp * tp ? ep / tp : 1;
  std::vector<MeshAxis> axes;
  const auto add = [&](const char* name, int size, bool is_needed = false) {
    if (size > 1 || is_needed) axes.push_back({name, size});
  };
  add("pp", pp);
  add("dp_replicate", replicas);
  add("dp", dp / of_dp, of_dp == 1 && cp == 1);
  add("ep", of_dp, ep > 1 && ep >= cp * tp && cp > 1);
  add("cp", cp / of_cp);
  add("ep", of_cp);
  add("tp", tp);
  return pp > 1 ? Mesh(axes).with_pipeline("pp") : Mesh(axes);
}

std::string TrainerLayout::strategy() const {
  constexpr std::array<const char*, 4> kNames = {"ddp", "zero1", "zero2", "fsdp"};
  std::string name = degrees.replicas == 1              ? kNames[static_cast<size_t>(sharding)]
                     : sharding == Sharding::parameters ? "hsdp"
                                                        : "hzero1";
  return usual_strategy_name(name + (degrees.tp > 1 ? "+tp" : "") + (degrees.ep > 1 ? "+ep" : ""));
}

std::string TrainerLayout::obstacle(const DecoderFacts& facts) const {
  Obstacles found;
  check_degrees(*this, facts, found);
  check_recipe(*this, facts, found);
  (trainer == Trainer::torchtitan ? check_torchtitan : check_megatron)(*this, facts, found);
  return found.first();
}

PlanOptions TrainerLayout::applied_to(PlanOptions options) const {
  options.strategy = strategy();
  options.recipes = recipe;
  Framework& own = options.cluster.framework = framework;
  // So that equal settings are one plan, a switch that does nothing in this layout has one position.
  const auto only_if = [&](Overlap kind, bool applies) {
    own.overlaps[static_cast<size_t>(kind)] &= applies;
  };
  only_if(Overlap::matmuls, degrees.tp > 1);
  only_if(Overlap::updates, sharding != Sharding::none);
  if (degrees.cp == 1) own.context = ContextMethod::ring;
  if (degrees.ep == 1) own.dispatcher = Dispatcher::alltoall;
  if (degrees.pp == 1) {
    options.recipes.schedule.reset();
    options.recipes.virtual_stages.reset();
    options.recipes.stage_layers.clear();
  }
  return options;
}

Sharding sharding_of(const Preset& preset) {
  return preset.parameters != Preset::none        ? Sharding::parameters
         : preset.gradients != Preset::none       ? Sharding::gradients
         : preset.optimizer_state != Preset::none ? Sharding::optimizer
                                                  : Sharding::none;
}

std::vector<int> layers_by_stage(const Pipeline& pipeline, const std::vector<int>& layer_starts) {
  const int all = count(layer_starts) - 2;  // Less the embedding and the head.
  std::vector<int> firsts;
  for (const int start : pipeline.starts) {
    const auto found = std::ranges::lower_bound(layer_starts, start);
    if (found == layer_starts.end() || *found != start) return {};
    firsts.push_back(std::clamp(static_cast<int>(found - layer_starts.begin()) - 1, 0, all));
  }
  firsts.push_back(all);
  std::adjacent_difference(firsts.begin(), firsts.end(), firsts.begin());
  return {firsts.begin() + 1, firsts.end()};
}

PlanOptions for_trainer(Trainer trainer, PlanOptions options) {
  if (options.cluster.framework.name != to_string(trainer))
    set_framework(to_string(trainer), options.cluster);
  if (trainer == Trainer::torchtitan) options.cluster.framework.context = ContextMethod::all_gather;
  options.is_optimizer_outside = false;
  options.recipes.balances_microbatches = true;
  options.recipes.is_fused = options.recipes.is_fused || options.cluster.framework.fuses;
  options.recipes.loss_chunks = options.recipes.loss_chunks.value_or(1);
  options.recipes.key_head_copies = 1;
  return options;
}

Degrees degrees_of(const Mesh& mesh, bool has_experts) {
  constexpr std::array<std::string_view, 7> kOrder = {"pp", "dp_replicate", "dp", "ep", "cp", "ep", "tp"};
  std::array<int, kOrder.size()> sizes{};
  const Mesh whole = mesh.whole();
  const auto* place = kOrder.begin();
  for (const MeshAxis& axis : whole.axes()) {
    const std::string name = lowercase(axis.name);
    place = std::find(place, kOrder.end(), name == "dp_shard" || name == "fsdp" ? "dp" : name);
    if (place == kOrder.end() || (place == kOrder.begin() && axis.size != mesh.pipeline_size()))
      throw Rejection("its mesh is some of pp, dp_replicate, dp, ep, cp and tp, in that order, and not {}",
                      to_string(whole));
    sizes[place++ - kOrder.begin()] = axis.size;
  }
  const bool is_outside_cp = sizes[3] > 0;
  for (int& size : sizes) size = std::max(size, 1);
  const auto [pp, replicas, dp, of_dp, cp, of_cp, tp] = sizes;
  const int ep = is_outside_cp ? of_dp * cp * tp : of_cp * tp;
  return {pp, replicas, dp * of_dp, cp * of_cp, tp, has_experts || of_dp * of_cp > 1 ? ep : 1};
}

TrainerLayout layout_of(const Plan& plan, Trainer trainer) {
  const Preset* preset = find_preset(plan.strategy);
  if (plan.cluster.framework.name != to_string(trainer) || preset == nullptr)
    throw Rejection("it was not planned with --target {}", to_string(trainer));
  if (!plan.source_model().tensor_pins.empty()) throw Rejection("it has pins");
  const DecoderFacts facts(*plan.step);
  TrainerLayout layout{trainer, degrees_of(plan.mesh, facts.experts > 0), sharding_of(*preset),
                       options_of(*plan.step), plan.cluster.framework};
  if (const std::string obstacle = layout.obstacle(facts); !obstacle.empty()) throw Rejection("{}", obstacle);
  if (layout.strategy() != plan.strategy)
    throw Rejection("on this mesh its strategy would be {}, not {}", layout.strategy(), plan.strategy);
  return layout;
}

}  // namespace dtplan
