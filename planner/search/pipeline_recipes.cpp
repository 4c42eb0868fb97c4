#include "planner/search/pipeline_recipes.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "planner/problem/search_space.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/presets.h"
#include "planner/step/passes/microbatches.h"

namespace dtplan {
namespace {

/// Of two schedules that are as fast, the one that holds fewer activations and sends less is taken.
double handicap(const ScheduleShape& shape) {
  return 1 + kStepTie * (shape.kind == ScheduleKind::gpipe
                             ? 1
                             : 0.1 * (shape.virtual_stages + (shape.splits_backward() ? 1 : 0)));
}

}  // namespace

PipelineRecipes::PipelineRecipes(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options)
    : steps_(steps),
      mesh_(mesh),
      options_(options),
      costs_(mesh, options.cluster),
      room_(static_cast<double>(expected_limit(options, mesh).value_or(INT64_MAX))),
      outside_state_(outside_state(steps.source(), mesh, options)) {
  list_entries();
}

/// Runs of outer axes that a micro-batch's samples fill.
std::vector<AxisSet> PipelineRecipes::data_axes_for(int microbatches) const {
  const int64_t samples = std::max<int64_t>(1, batch_size(steps_.source()) / microbatches);
  const Preset* preset = find_preset(options_.strategy);
  std::vector<AxisSet> runs;
  for (int axes = 0; axes <= mesh_.axis_count(); ++axes) {
    const AxisSet run =
        (axis_bit(axes) - 1) &
        (preset != nullptr ? preset->on(mesh_).data_axes & ~context_axes(mesh_, costs_.framework())
                           : ~AxisSet{0});
    if (samples % mesh_.group_size(run) != 0) break;
    if (preset != nullptr) runs.clear();
    runs.push_back(run);
  }
  return runs;
}

std::vector<ScheduleShape> PipelineRecipes::shapes_for(int microbatches, std::string& obstacle) {
  // More virtual stages than this gain less than their sends cost, and no published run has more.
  constexpr int kMaxVirtualStages = 8;
  const RecipeOptions& given = options_.recipes;
  const int ranks = mesh_.pipeline_size();
  std::optional<int> wanted = given.virtual_stages;
  if (const int stages = count(given.stage_layers); stages > 0) {
    if (stages % ranks != 0 || stages / ranks != wanted.value_or(stages / ranks))
      throw InputError("--stage-layers lists {} stages; give {} for the pipeline's {} ranks", stages,
                       wanted ? std::to_string(*wanted * ranks) : "the same number each", ranks);
    wanted = stages / ranks;
  }
  const int layers = count(steps_.layer_starts(false));
  std::vector<ScheduleShape> shapes;
  for (int index = 0; index < count(kScheduleNames); ++index) {
    const auto kind = static_cast<ScheduleKind>(index);
    if (ranks == 1 && kind != ScheduleKind::one_f_one_b) continue;
    const int least = kind == ScheduleKind::interleaved || kind >= ScheduleKind::zb_v ? 2 : 1;
    const int most =
        kind == ScheduleKind::interleaved ? std::clamp(layers / ranks, 2, kMaxVirtualStages) : least;
    for (int each = wanted.value_or(least);
         each <= wanted.value_or(most) && kind == given.schedule.value_or(kind); ++each) {
      const ScheduleShape shape{kind, ranks, each, microbatches};
      std::string own = shape.obstacle();
      if (own.empty() && given.stage_layers.empty() && shape.stages() > layers) {
        // Blocks are cut through only where there is no other way.
        if (each > 1 && !wanted && !given.schedule) continue;
        if (const int parts = count(steps_.layer_starts(true)); shape.stages() > parts)
          own = fmt::format("the graph can be cut into {} stages at most, not {}", parts, shape.stages());
      }
      if (own.empty() && given.allows &&
          (!given.allows(shape) || (ranks > 1 && given.stage_layers.empty() && shape.stages() > layers)))
        own = "the trainer has no such schedule for these layers and samples";
      if (own.empty()) shapes.push_back(shape);
      if (obstacle.empty() || (wanted.value_or(0) > 1 && kind == ScheduleKind::interleaved)) obstacle = own;
    }
  }
  return shapes;
}

void PipelineRecipes::list_entries() {
  // Stages times micro-batches. A longer schedule takes long to replay, and its bubble is small long before.
  constexpr int kMaxForwardTasks = 1 << 15;
  const std::optional<int> given = options_.recipes.microbatches;
  const int64_t batch = batch_size(steps_.source());
  std::string obstacle;
  for (int parts = given.value_or(1);
       parts <= given.value_or(std::clamp<int64_t>(batch, 1, kMaxMicrobatches)); ++parts) {
    if (!given && batch % parts != 0) continue;
    for (const ScheduleShape& shape : shapes_for(parts, obstacle)) {
      if (!given && !entries_.empty() && parts * shape.stages() > kMaxForwardTasks) continue;
      for (const AxisSet axes : data_axes_for(parts)) entries_.push_back({shape, axes});
    }
  }
  if (entries_.empty()) throw InputError("there is no such pipeline on {}: {}", to_string(mesh_), obstacle);
  for (Entry& entry : entries_) entry.time = optimistic_time(entry);
}

/// A graph is cut between single ops if it has too few blocks, or if one of them is more than a rank's share.
bool PipelineRecipes::is_fine(const ScheduleShape& shape) {
  const int layers = count(steps_.layer_starts(false));
  if (const std::vector<int>& given = options_.recipes.stage_layers; !given.empty())
    return std::reduce(given.begin(), given.end()) != std::max(0, layers - 2);
  if (shape.stages() > layers) return true;
  if (options_.recipes.allows) return false;
  int most = 0, all = 0;
  for (const LayerSize& size : steps_.layer_sizes(false, 0)) {
    most = std::max(most, size.matmuls);
    all += size.matmuls;
  }
  return most * shape.ranks > all + most && shape.stages() <= count(steps_.layer_starts(true));
}

std::vector<int> PipelineRecipes::given_firsts(bool is_fine) {
  const std::vector<int>& given = options_.recipes.stage_layers;
  if (given.empty()) return {};
  const int layers = count(steps_.layer_starts(is_fine));
  std::vector<int> firsts = {1};
  for (const int own : given) firsts.push_back(firsts.back() + own);
  if (is_fine && firsts.back() != layers) {
    throw InputError(
        "--stage-layers adds up to {}, but the graph has {} layers before its head, or {} heavy ops in all",
        firsts.back() - 1, std::max(0, count(steps_.layer_starts(false)) - 2), layers - 1);
  }
  firsts.front() = 0;
  firsts.back() = layers;
  for (int& first : firsts) first = std::min(first, layers);
  return firsts;
}

LayerLoad PipelineRecipes::load_of(const LayerSize& size, const Entry& entry) const {
  const AxisSet all = axis_bit(mesh_.axis_count()) - 1;
  const auto time_of = [&](MoveKind kind, AxisSet axes, double whole) {
    const int ranks = mesh_.group_size(axes);
    if (ranks == 1 || whole == 0) return 0.0;
    const auto bytes = static_cast<int64_t>(std::min(whole, 1e17));
    return static_cast<double>(costs_.move_time({kind, axes}, bytes / ranks, bytes));
  };
  const double parts = 1.0 * entry.shape.microbatches * mesh_.rank_count();
  const AxisSet sample_axes = all & ~entry.data_axes;
  const Preset* preset = find_preset(options_.strategy);
  const bool is_fixed = preset != nullptr;
  const PresetAxes fixed = is_fixed ? preset->on(mesh_) : PresetAxes{};
  // Of the axes that split a sample, the innermost splits the weights too.
  const AxisSet tensor_axes = !is_fixed ? std::bit_floor(sample_axes) : all & ~fixed.data_axes;
  const auto named = std::ranges::find(mesh_.axes(), "ep", &MeshAxis::name);
  AxisSet expert_axes = named != mesh_.axes().end() ? axis_bit(static_cast<int>(named - mesh_.axes().begin()))
                        : is_fixed && fixed.expert_axis != kNone ? axis_bit(fixed.expert_axis)
                                                                 : tensor_axes;
  const Framework& framework = costs_.framework();
  if (is_fixed && framework.folds_experts && expert_axes != 0) expert_axes = all & ~(expert_axes - 1);

  // Attention and an MLP each gather their input and scatter their result, in both passes. Along an axis for
  // context, only keys and values move, which are about a quarter as large. Rings hide about half of either.
  const AxisSet context = context_axes(mesh_, framework) & sample_axes;
  const auto gather = [&](AxisSet axes, bool has_rings) {
    return (has_rings ? 0.5 : 1) *
           time_of(MoveKind::all_gather, axes, size.sent / parts * mesh_.group_size(axes));
  };
  double exchanges =
      std::min(size.routed && is_fixed ? 2 : 4, size.matmuls) *
          gather(sample_axes & ~context, framework.uses_copy_engines && framework.has(Overlap::matmuls)) +
      std::min(1, size.matmuls) * gather(context, framework.context == ContextMethod::ring) / 2;
  if (size.routed && mesh_.group_size(expert_axes) > 1) {
    const auto bytes =
        std::llround(static_cast<double>(size.routed->bytes()) * size.routed->ragged.density() / parts);
    const Ragged& ragged = size.routed->ragged;
    exchanges +=
        2 * (framework.has(Overlap::experts) ? 1 - framework.hidden_share : 1) *
        memoized(all_to_alls_, {expert_axes, bytes, ragged.experts, ragged.choices}, [&] {
          return static_cast<double>(
              costs_.moving(*size.routed).move_time({MoveKind::all_to_all, expert_axes}, bytes, bytes));
        });
  }
  LayerLoad load;
  for (size_t pass = 0; pass < load.time.size(); ++pass)
    load.time[pass] = std::max(
        size.compute[pass] / parts + (1 - 1 / parts) * 1e3 * options_.cluster.gpu.launch_us * size.ops[pass],
        1e3 * options_.cluster.host.op_us * size.ops[pass]);
  load.time[0] += exchanges + (size.routed ? 1e3 * framework.dispatch_us : 0);
  // What is recomputed makes its exchanges again, and shows as more ops than the forward pass had.
  load.time[1] += exchanges * std::clamp(size.compute[1] / std::max(1.0, size.compute[0]), 0.0, 2.0);
  load.saved = size.saved / parts;
  load.deferred = size.deferred / parts;
  load.transient = size.transient / parts;
  load.send = mesh_.has_pipeline() && size.sent > 0
                  ? static_cast<double>(costs_.send_time(std::llround(size.sent / parts)))
                  : 0;

  for (const auto& [state, split] :
       {std::pair(size.dense, tensor_axes), std::pair(size.experts, expert_axes)}) {
    const AxisSet rest = all & ~split;
    const double share = 1.0 / mesh_.group_size(split);
    const double weights = time_of(MoveKind::all_gather, rest, share * state.weights);
    const double reduce = time_of(MoveKind::reduce_scatter, rest, share * state.gradients);
    const double optimizer =
        !outside_state_ ? state.optimizer : state.gradients * (outside_state_->is_mixed ? 6 : 2);
    const auto add = [&, &state = state](LayerLoad::Storage& storage, AxisSet of_weights,
                                         AxisSet of_gradients, AxisSet of_state) {
      const bool holds = is_fixed && framework.follows_plan_in(Overlap::updates);
      if (outside_state_ && !holds) of_state = of_weights | outside_state_->split_axes;
      const auto over = [&](AxisSet axes) { return share / mesh_.group_size(axes & rest); };
      storage.bytes += state.weights * over(of_weights) + state.gradients * over(of_gradients) +
                       (optimizer + (holds && of_state != of_weights ? state.weights : 0)) * over(of_state);
      (of_weights != 0 ? storage.traffic : storage.once) +=
          of_weights != 0 ? 2 * weights
                          : weights * (framework.has(Overlap::updates) ? 1 - framework.hidden_share : 1);
      (of_gradients != 0 ? storage.traffic : storage.once) += reduce;
    };
    for (LayerLoad::Storage* storage : {&load.fast, &load.lean}) {
      const AxisSet sharded = storage == &load.lean ? all : 0;
      is_fixed ? add(*storage, fixed.sharding_axes, fixed.gradient_axes, fixed.state_axes)
               : add(*storage, sharded, sharded, all);
    }
    load.transient += share * state.gradients / std::max(1, size.matmuls / 2);
  }
  return load;
}

const std::vector<LayerLoad>& PipelineRecipes::loads(const Entry& entry, int level) {
  const bool fine = is_fine(entry.shape);
  return memoized(loads_, {entry.shape.microbatches, entry.data_axes, level, fine ? 1 : 0}, [&] {
    std::vector<LayerLoad> made;
    for (const LayerSize& size : steps_.layer_sizes(fine, level)) made.push_back(load_of(size, entry));
    return made;
  });
}

/// The work of an even share, and the time that the first micro-batch takes to reach the last rank. With a
/// whole backward pass, the last one must come back too.
double PipelineRecipes::optimistic_time(const Entry& entry) {
  const ScheduleShape& shape = entry.shape;
  double forward = 0, all = 0, once = 0;
  for (const LayerLoad& load : loads(entry, 0)) {
    forward += load.time[0];
    all += load.time[0] + load.time[1] + load.time[2];
    once += std::min(load.fast.once, load.lean.once + options_.cluster.gpu.overlap_slowdown *
                                                          shape.microbatches * load.lean.traffic);
  }
  return (all * shape.microbatches + once) / shape.ranks +
         (shape.splits_backward() ? forward : all) * (shape.ranks - 1) / shape.stages();
}

Balance PipelineRecipes::balance(const Entry& entry, double room) {
  const Timetable table(make_schedule(entry.shape), entry.shape.stages(), entry.shape.microbatches);
  std::vector<const std::vector<LayerLoad>*> known(steps_.blocks() > 0 ? steps_.level_count() : 1);
  const auto at_level = [&](int level) -> const std::vector<LayerLoad>& {
    return *(known[level] != nullptr ? known[level] : known[level] = &loads(entry, level));
  };
  return StageBalancer(table, at_level, count(known), room, options_.cluster.gpu.overlap_slowdown)
      .balance(given_firsts(is_fine(entry.shape)));
}

Recipe PipelineRecipes::recipe_of(const ScheduleShape& shape, const Balance& balance) {
  if (!mesh_.has_pipeline()) return steps_.recipe(balance.levels[0], shape.microbatches);
  const std::vector<int>& starts = steps_.layer_starts(is_fine(shape));
  std::vector<int> firsts;
  for (int stage = 0; stage < shape.stages(); ++stage)
    firsts.push_back(balance.firsts[stage] < count(starts) ? starts[balance.firsts[stage]]
                                                           : count(steps_.source().nodes));
  return steps_.recipe(shape, std::move(firsts), balance.levels);
}

bool PipelineRecipes::drops(int microbatches) {
  // If there is no other choice, planning it says why the graph cannot be split.
  const auto is_multiple = [&](const Entry& entry) { return entry.shape.microbatches % microbatches == 0; };
  if (microbatches == 1 || std::ranges::all_of(entries_, is_multiple) || steps_.can_split(microbatches))
    return false;
  std::erase_if(entries_, is_multiple);
  return true;
}

bool PipelineRecipes::sharpen() {
  Entry& first = *std::ranges::min_element(entries_, {}, &Entry::time);
  if (first.balance) return false;
  first.balance = balance(first, room_);
  first.time = first.balance->bytes <= room_ ? first.balance->step_time * handicap(first.shape) : INFINITY;
  return true;
}

std::optional<PipelineRecipes::Proposal> PipelineRecipes::next() {
  while (true) {
    if (sharpen()) continue;
    Entry& first = *std::ranges::min_element(entries_, {}, &Entry::time);
    if (std::isinf(first.time)) return std::nullopt;
    if (drops(first.shape.microbatches)) continue;
    first.time = INFINITY;
    Recipe recipe = recipe_of(first.shape, *first.balance);
    if (std::ranges::count(proposed_, recipe) > 0) continue;
    return Proposal{proposed_.emplace_back(std::move(recipe)), first.balance->step_time,
                    first.balance->bytes};
  }
}

std::vector<Recipe> PipelineRecipes::leanest() {
  const auto leanness = [](const Entry& entry) {
    const ScheduleShape& shape = entry.shape;
    return std::tuple(shape.microbatches, -shape.virtual_stages, entry.data_axes);
  };

  std::map<ScheduleKind, const Entry*> by_kind;
  for (const Entry& entry : entries_) {
    const Entry*& own = by_kind[entry.shape.kind];
    if (own == nullptr || leanness(*own) < leanness(entry)) own = &entry;
  }
  std::multimap<double, Recipe> by_bytes;
  for (const auto& [kind, entry] : by_kind) {
    if (drops(entry->shape.microbatches)) return leanest();
    const Balance lean = balance(*entry, 0);
    by_bytes.emplace(lean.bytes, recipe_of(entry->shape, lean));
  }
  std::vector<Recipe> recipes;
  for (auto& [bytes, recipe] : by_bytes) recipes.push_back(std::move(recipe));
  return recipes;
}

void PipelineRecipes::scale_room(double factor) {
  room_ *= factor;
  for (Entry& entry : entries_) {
    entry.balance.reset();
    entry.time = optimistic_time(entry);
  }
}

}  // namespace dtplan
