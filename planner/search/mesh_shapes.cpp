#include "planner/search/mesh_shapes.h"

#include <algorithm>
#include <numeric>

#include "planner/search/presets/weight_roles.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

std::vector<int> proper_divisors(int number) {
  std::vector<int> divisors;
  for (int divisor = 2; divisor < number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

/// Inside `pipeline`, if that has several ranks. A name that is taken gets a number.
Mesh mesh_within(const MeshAxis& pipeline, const std::vector<MeshAxis>& inner) {
  std::vector<MeshAxis> axes;
  if (pipeline.size > 1) axes.push_back(pipeline);
  for (const auto& [kind, size] : inner) {
    std::string name = kind;
    for (int number = 2; std::ranges::count(axes, name, &MeshAxis::name) > 0; ++number)
      name = kind + std::to_string(number);
    if (size > 1 || (pipeline.size == 1 && inner.size() == 1)) axes.push_back({name, size});
  }
  return pipeline.size > 1 ? Mesh(axes).with_pipeline(pipeline.name) : Mesh(axes);
}

}  // namespace

MeshShapes::MeshShapes(StepCatalog& steps, const PlanOptions& options, const MeshSearchOptions& search)
    : steps_(steps),
      options_(options),
      search_(search),
      preset_(find_preset(options.strategy)),
      domain_(options.cluster.levels.front().gpus == 0 ? search.gpus : options.cluster.levels.front().gpus),
      experts_(steps.fewest_experts()) {}

Mesh MeshShapes::mesh_of(const std::vector<int>& sizes, int pipeline_size) const {
  std::vector<MeshAxis> axes;
  for (const int size : sizes) axes.push_back({"dp", size});
  if (preset_ == nullptr ? sizes.size() > 1 : preset_->has_tensor_axis) axes.back().name = "tp";
  const bool may_split_experts = preset_ == nullptr ? sizes.size() > 1 : preset_->has_expert_axis;
  if (may_split_experts && experts_ > 0 && experts_ % sizes.back() == 0) axes.back().name = "ep";
  return mesh_within({search_.pipeline_axis, pipeline_size}, axes);
}

std::vector<Mesh> MeshShapes::plain() const {
  const int gpus = search_.gpus;
  const int wanted = preset_ != nullptr ? preset_->axes_needed() : kNone;
  const bool splits_experts = preset_ != nullptr && preset_->has_expert_axis;
  std::vector<int> inners =
      search_.max_axes > 1 && (wanted != 1 || splits_experts) ? proper_divisors(gpus) : std::vector<int>{};
  std::ranges::stable_sort(inners, {},
                           [&](int inner) { return std::max(inner, domain_) / std::min(inner, domain_); });
  std::vector<Mesh> meshes;
  for (const int inner : inners) {
    if (wanted != 3) meshes.push_back(mesh_of({gpus / inner, inner}));
    if (wanted != 3 || search_.max_axes < 3 || inner > domain_) continue;
    for (const int middle : proper_divisors(gpus / inner))
      meshes.push_back(mesh_of({gpus / inner / middle, middle, inner}));
  }
  if (wanted < 2 || preset_->is_pure_tp() || meshes.empty())
    meshes.insert(meshes.begin() + std::min(1, count(meshes)), mesh_of({gpus}));
  if (splits_experts && experts_ > 0 && meshes.size() > 1)
    std::erase_if(meshes, [&](const Mesh& mesh) { return mesh.axes().back().size > experts_; });
  return meshes;
}

std::vector<Mesh> MeshShapes::pipelined() const {
  const bool is_asked = options_.recipes.asks_for_pipeline();
  if (search_.pipeline_axis.empty() || options_.is_explicit || options_.cluster.framework.is_annotated ||
      (!is_asked && (search_.gpus <= domain_ || options_.strategy != "auto" || steps_.divisible_batch() < 2)))
    return {};
  std::vector<Mesh> meshes;
  for (int ranks = 2; ranks <= std::min(search_.gpus, count(steps_.layer_starts(is_asked))); ++ranks) {
    const int rest = search_.gpus / ranks;
    for (int inner = 1; inner <= std::min(rest, std::max(experts_, domain_)) && search_.gpus % ranks == 0;
         ++inner) {
      if (rest % inner != 0 || (experts_ > 0 && experts_ % inner != 0)) continue;
      if (Mesh mesh = mesh_of({rest / inner, inner}, ranks); mesh.whole().axis_count() <= search_.max_axes)
        meshes.push_back(std::move(mesh));
    }
  }
  return meshes;
}

std::vector<Mesh> MeshShapes::finer(const Mesh& mesh, int64_t samples) const {
  std::vector<Mesh> meshes;
  if (preset_ != nullptr || mesh.axis_count() < 2 || mesh.whole().axis_count() >= search_.max_axes)
    return meshes;
  for (const int axis : {0, mesh.axis_count() - 1}) {
    const int size = mesh.size(axis);
    const std::vector<int> parts = proper_divisors(size);
    if (parts.empty()) continue;
    // The outer axis keeps what the samples fill, and the rest can split each one. The inner one keeps a
    // node.
    const int unfilled = size / static_cast<int>(std::gcd<int64_t>(size, samples));
    int part = size > domain_ && size % domain_ == 0 ? domain_ : parts[0];
    if (axis == 0) part = unfilled > 1 && unfilled < size ? unfilled : parts[parts.size() / 2];
    std::vector<MeshAxis> axes = mesh.axes();
    for (MeshAxis& one : axes) one.name.resize(2);  // Without its number.
    if (axis == 0) {
      axes[0].size /= part;
      axes.insert(axes.begin() + 1, {part == unfilled ? "cp" : "dp", part});
    } else {
      // Experts may then go over either part, or both.
      axes.back() = {"cp", size / part};
      axes.push_back({"tp", part});
    }
    meshes.push_back(mesh_within(mesh.pipeline_axis(), axes));
  }
  return meshes;
}

Mesh named_by_roles(const StepPlanner& planner) {
  const Program& program = planner.program();
  const Mesh& mesh = program.mesh;
  const WeightRoles roles(planner.formulation().space());
  const std::vector<Sources> sources = tensor_sources(program.graph());
  /// The matmuls' time, by whether the axis splits them so.
  struct Votes {
    std::array<Nanoseconds, 2> experts{}, weights{}, sample{};
  };
  std::vector<Votes> votes(mesh.axis_count());
  int64_t experts = INT64_MAX;
  for (const Program::Command& command : program.commands) {
    if (!command.computes()) continue;
    const int index = command.as<Instruction::Op>()->node;
    const Node& node = program.graph().nodes[index];
    const Body& body = node.body();
    if (node.phase != Phase::forward || !body.contains<prim::Contract>()) continue;
    const Split* batch = roles.batch_split(index);
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      const Shape& shape = body.equations[slot].type.shape;
      if (sources[node.inputs[slot]] != kFromWeights || shape.size() < 2) continue;
      const bool is_of_experts = shape.size() == 3 && roles.follows_experts(index);
      if (is_of_experts) experts = std::min(experts, shape[0]);
      for (int axis = 0; axis < mesh.axis_count(); ++axis) {
        const AxisPlacement& weight = command.sharded->values[slot].made[axis];
        const AxisPlacement& result = command.sharded->values[body.results[0]].made[axis];
        if (is_of_experts) {
          votes[axis].experts[weight.is_shard() && weight.sub_dim.dim == 0 ? 1 : 0] += command.compute;
          continue;
        }
        votes[axis].weights[weight.is_shard() ? 1 : 0] += command.compute;
        const bool splits_sample =
            result.is_shard() &&
            (batch == nullptr || !overlaps(batch->values[body.results[0]].made.sub_dim, result.sub_dim));
        votes[axis].sample[splits_sample ? 1 : 0] += command.compute;
      }
    }
  }
  const auto wins = [](const std::array<Nanoseconds, 2>& times) { return times[1] > times[0]; };
  std::vector<MeshAxis> axes = mesh.axes();
  for (int axis = 0; axis < count(axes); ++axis) {
    const Votes& own = votes[axis];
    axes[axis].name = wins(own.experts) && axes[axis].size <= experts ? "ep"
                      : wins(own.weights)                             ? "tp"
                      : wins(own.sample)                              ? "cp"
                                                                      : "dp";
  }
  return mesh.has_pipeline() && mesh.rank_count() == 1 ? mesh : mesh_within(mesh.pipeline_axis(), axes);
}

}  // namespace dtplan
