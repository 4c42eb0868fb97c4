#include "planner/search/step_catalog.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner/base/log.h"
#include "planner/cost/cost_model.h"
#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/structure.h"
#include "planner/step/training_step.h"

namespace dtplan {
namespace {

StepSize measure(const TrainingStep& step, const Cluster& cluster) {
  const Graph& graph = step.graph();
  const CostModel costs(Mesh({{"rank", 1}}), cluster);
  const std::vector<bool> live = live_nodes(graph);
  const std::vector<TensorId>& roots = step.roots;
  const std::vector<TensorRole>& roles = step.roles;
  StepSize size;
  std::unordered_map<const Operation*, Nanoseconds> times;
  std::vector<int> last_use(graph.tensors.size(), kNone);
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!live[index] || node.body().is_view()) continue;
    ++size.ops;
    size.compute += static_cast<double>(memoized(times, node.operation.get(), [&] {
      const ShardedBody whole{std::vector<ShardedBody::Entry>(node.body().equations.size(), {Placement(1)})};
      return costs.op_cost(node.body(), whole).compute;
    }));
    for_each_read(node, [&](TensorId input) { last_use[roots[input]] = index; });
    for (const TensorId output : node.outputs) last_use[output] = index;
  }
  std::vector<double> change(graph.nodes.size() + 1);
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    if (last_use[tensor] == kNone) continue;
    const TensorType& type = graph.tensors[tensor].type;
    const auto bytes = static_cast<double>(type.bytes()) * type.ragged.density();
    const int producer = graph.tensors[tensor].producer;
    if (producer == kNone) {
      size.resident += bytes;
      if (roles[tensor] == TensorRole::parameter) size.weights += bytes;
    } else if (roles[tensor] == TensorRole::activation) {
      change[producer] += bytes;
      change[last_use[tensor] + 1] -= bytes;
    } else if (roles[tensor] == TensorRole::gradient && !graph.nodes[producer].operation->accumulates) {
      size.gradients += bytes;
    }
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  size.activations = std::ranges::max(change);
  size.compute = std::max(size.compute, 1.0);
  return size;
}

}  // namespace

StepCatalog::StepCatalog(Model source, const RecipeOptions& options, Cluster cluster)
    : StepCatalog(make_step(std::move(source)), options, std::move(cluster)) {
  if (levels_[0] != Recompute::none && blocks() == 0)
    logging::warn("nothing is recomputed: that takes a backward pass, and two or more layers");
}

StepCatalog::StepCatalog(StepPtr plain, const RecipeOptions& options, Cluster cluster)
    : plain_(std::move(plain)),
      options_(options),
      cluster_(std::move(cluster)),
      levels_{options.recompute.value_or(Recompute::none)} {
  separates_losses_ = options.is_fused && has_several_losses(plain_->graph());
  if (!options.recompute && has_backward_pass(plain_->graph()))
    levels_ = {Recompute::none, Recompute::pointwise, Recompute::selective, Recompute::full};
}

StepCatalog& StepCatalog::variant(int loss_chunks, int key_head_copies) {
  const std::scoped_lock lock(mutex_);
  return *memoized(variants_, {loss_chunks, key_head_copies}, [&] {
    RecipeOptions options = options_;
    options.loss_chunks = loss_chunks;
    options.key_head_copies = key_head_copies;
    return std::make_unique<StepCatalog>(plain_, options, cluster_);
  });
}

double StepCatalog::share_of_logits(int level) {
  // At the peak, the loss holds the logits and their gradient, in float32 unless it is fused.
  const double bytes_each = options_.is_fused && options_.fuses_loss ? 4 : 10;
  const std::optional<TensorId> logits = logits_of(source());
  if (!logits) return 0;
  return bytes_each * static_cast<double>(element_count(source().tensors[*logits].type.shape)) /
         std::max(1.0, size(level).activations);
}

int StepCatalog::level_of(const Recipe& recipe) const {
  const auto found = std::ranges::find(levels_, recipe.recompute);
  return found == levels_.end() ? 0 : static_cast<int>(found - levels_.begin());
}

int StepCatalog::blocks() {
  const std::scoped_lock lock(mutex_);
  if (!blocks_) blocks_ = has_backward_pass(source()) ? find_blocks(model().graph).count : 0;
  return *blocks_;
}

Recipe StepCatalog::recipe(int level, int microbatches) {
  Recipe recipe{options_.optimizer, options_.is_mixed || options_.optimizer == Optimizer::none,
                options_.is_fused, microbatches};
  recipe.balances_microbatches = options_.balances_microbatches && microbatches > 1;
  recipe.separates_losses = separates_losses_;
  recipe.fp8 = options_.fp8;
  recipe.fuses_loss = options_.fuses_loss || !options_.is_fused;
  recipe.fuses_model = options_.fuses_model;
  recipe.loss_chunks = options_.loss_chunks.value_or(1);
  recipe.key_head_copies = options_.key_head_copies.value_or(1);
  recipe.sums_in_half = options_.sums_in_half && options_.is_mixed && options_.optimizer != Optimizer::none;
  if (plain_->routed) recipe.expert_imbalance = options_.expert_imbalance;
  if (levels_[level] != Recompute::none && blocks() > 0) {
    recipe.recompute = levels_[level];
    recipe.recomputed_blocks =
        std::max(1, static_cast<int>(std::lround(options_.recomputed_share * blocks())));
  }
  return recipe;
}

const StepSize& StepCatalog::size(int level) {
  const std::scoped_lock lock(mutex_);
  return memoized(sizes_, level, [&] { return measure(*step(recipe(level, 1)), cluster_); });
}

Recipe StepCatalog::recipe(const ScheduleShape& shape, std::vector<int> starts,
                           const std::vector<int>& levels) {
  Recipe made = recipe(0, shape.microbatches);
  made.recompute = Recompute::none;
  made.recomputed_blocks = 0;
  made.pipeline = {shape.kind, std::move(starts), {}, make_schedule(shape)};
  for (const int level : levels) made.pipeline->recompute.push_back(recipe(level, 1).recompute);
  return made;
}

const std::vector<int>& StepCatalog::layer_starts(bool is_fine) {
  const std::scoped_lock lock(mutex_);
  return memoized(layer_starts_, is_fine, [&] { return dtplan::layer_starts(model(), is_fine); });
}

const std::vector<LayerSize>& StepCatalog::layer_sizes(bool is_fine, int level) {
  const std::scoped_lock lock(mutex_);
  return memoized(layer_sizes_, {is_fine, level}, [&] {
    const std::vector<int>& starts = layer_starts(is_fine);
    const Recipe apart =
        recipe({ScheduleKind::zb_h1, count(starts), 1, 1}, starts, std::vector(starts.size(), level));
    return dtplan::layer_sizes(*with_recipe(plain_, apart), cluster_);
  });
}

int StepCatalog::fewest_experts() const {
  int64_t fewest = 0;
  for (const Node& node : model().graph.nodes) {
    if (!node.is(OpKind::dispatch)) continue;
    const int64_t experts = *node.operation->arguments[0].value.as<int64_t>();
    fewest = fewest == 0 ? experts : std::min(fewest, experts);
  }
  return static_cast<int>(fewest);
}

int64_t StepCatalog::divisible_batch() const { return has_gradients(source()) ? batch_size(source()) : 1; }

bool StepCatalog::can_split(int microbatches) {
  const std::scoped_lock lock(mutex_);
  return memoized(splits_, microbatches, [&] {
    try {
      const Model one = one_microbatch(model(), microbatches, options_.balances_microbatches).model;
      if (options_.loss_chunks > 1) with_chunked_loss(one, *options_.loss_chunks);
      return true;
    } catch (const CountsWholeBatch& error) {
      if (splits_.empty()) logging::warn("{}", error.what());
      return false;
    } catch (const InputError& error) {
      logging::debug("{}", error.what());
      return false;
    }
  });
}

StepPtr StepCatalog::step(const Recipe& recipe) {
  // Each is a whole graph. The meshes of one search mostly ask for the same few recipes.
  constexpr size_t kMaxKept = 8;
  if (recipe.is_plain()) return plain_;
  {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(steps_, recipe, &TrainingStep::recipe);
    if (known != steps_.end()) return *known;
  }
  StepPtr made = with_recipe(plain_, recipe);
  const std::scoped_lock lock(mutex_);
  if (steps_.size() == kMaxKept) steps_.erase(steps_.begin());
  return steps_.emplace_back(std::move(made));
}

}  // namespace dtplan
