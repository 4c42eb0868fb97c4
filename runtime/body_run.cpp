#include "runtime/body_run.h"

#include <utility>

#include "planner/ir/graph.h"
#include "planner/sharding/linearity.h"
#include "runtime/routing.h"

namespace dtplan::runtime {
namespace {

class BodyRun {
 public:
  BodyRun(const Body& body, const ShardedBody& sharded, const Mesh& mesh, int rank, Backend& backend)
      : body_(body),
        sharded_(sharded),
        mesh_(mesh),
        rank_(rank),
        backend_(backend),
        last_use_(body.equations.size()) {
    for (int index = 0; index < count(body.equations); ++index) {
      held_.push_back(sharded.values[index].held());
      for (const int operand : body.equations[index].operands) last_use_[operand] = index;
    }
    for (const int result : body.results) last_use_[result] = kNone;
  }

  std::vector<Array> run(std::vector<Array> inputs, uint64_t seed, int node) {
    values_ = std::move(inputs);
    for (int index = body_.input_count(); index < count(body_.equations); ++index) {
      const Equation& equation = body_.equations[index];
      const ShardedBody::Entry& entry = sharded_.values[index];
      Launch launch{equation, {}, {}, region(index, entry.made), seed, node};
      for (int operand = 0; operand < count(equation.operands); ++operand) {
        const int value = equation.operands[operand];
        launch.operands.push_back(is_data_operand(equation, operand) ? filled(value, entry) : values_[value]);
        launch.regions.push_back(region(value, held_[value]));
      }
      values_.push_back(compute(launch, entry));
      if (entry.reduced_axes != 0) {
        values_[index] = backend_.redistribute(values_[index], {MoveKind::all_reduce, entry.reduced_axes},
                                               launch.result, region(index, held_[index]));
      }
      for (const int operand : equation.operands) {
        if (last_use_[operand] == index) values_[operand] = {};
      }
    }
    std::vector<Array> results;
    for (const int result : body_.results) results.push_back(values_[result]);
    return results;
  }

 private:
  Region region(int value, const Placement& placement) const {
    return {body_.equations[value].type.shape, placement, mesh_, rank_};
  }

  Array compute(const Launch& launch, const ShardedBody::Entry& entry) const {
    if (launch.equation.as<prim::Custom>() != nullptr) return run_custom(launch);
    if (launch.equation.as<prim::Route>() == nullptr) return backend_.compute(launch);
    return run_route(launch, entry.routed_axes, backend_,
                     [&](const Body& local, std::vector<Array> operands) {
                       return run_here(local, std::move(operands), launch);
                     });
  }

  std::vector<Array> run_here(const Body& local, std::vector<Array> operands, const Launch& launch) const {
    return run_locally(local, std::move(operands), mesh_, rank_, backend_, launch.seed, launch.node);
  }

  /// A custom operator's body sees this rank's shards as whole tensors, so a wrong rule gives wrong values.
  Array run_custom(const Launch& launch) const {
    const prim::Custom& custom = *launch.equation.as<prim::Custom>();
    std::vector<TensorType> types;
    for (const Array& operand : launch.operands) types.push_back(operand.type);
    return run_here(custom.kernel->body_for(types), launch.operands, launch)[custom.result];
  }

  /// An operand, made partial along the axes where its reader needs that.
  Array filled(int value, const ShardedBody::Entry& reader) {
    const AxisSet axes = reader.filled_axes & axes_of_kind(held_[value], AxisPlacement::replicate);
    if (axes == 0) return values_[value];
    Placement wanted = held_[value];
    for (int axis = 0; axis < count(wanted); ++axis) {
      if (has_axis(axes, axis)) wanted[axis] = reader.made[axis];
    }
    return backend_.redistribute(values_[value], {MoveKind::local, axes}, region(value, held_[value]),
                                 region(value, wanted));
  }

  const Body& body_;
  const ShardedBody& sharded_;
  const Mesh& mesh_;
  int rank_;
  Backend& backend_;
  std::vector<Placement> held_;
  std::vector<int> last_use_;
  std::vector<Array> values_;
};

}  // namespace

std::vector<Array> run_body(const Body& body, const ShardedBody& sharded, std::vector<Array> operands,
                            const Mesh& mesh, int rank, Backend& backend, uint64_t seed, int node) {
  return BodyRun(body, sharded, mesh, rank, backend).run(std::move(operands), seed, node);
}

std::vector<Array> run_locally(const Body& body, std::vector<Array> operands, const Mesh& mesh, int rank,
                               Backend& backend, uint64_t seed, int node) {
  const ShardedBody whole{
      std::vector<ShardedBody::Entry>(body.equations.size(), {Placement(mesh.axis_count())})};
  return run_body(body, whole, std::move(operands), mesh, rank, backend, seed, node);
}

}  // namespace dtplan::runtime
