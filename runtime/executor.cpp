#include "runtime/executor.h"

#include <algorithm>

#include "planner/sharding/linearity.h"
#include "runtime/routing.h"

namespace dtplan::runtime {
namespace {

/// Runs the steps of one op's body on one rank.
class BodyRun {
 public:
  BodyRun(const Body& body, const ShardedBody& sharded, const Mesh& mesh, int rank, Backend& backend)
      : body_(body),
        sharded_(sharded),
        mesh_(mesh),
        rank_(rank),
        backend_(backend),
        last_use_(body.steps.size()) {
    for (int index = 0; index < count(body.steps); ++index) {
      held_.push_back(sharded.values[index].held());
      for (const int operand : body.steps[index].operands) last_use_[operand] = index;
    }
    for (const int result : body.results) last_use_[result] = kNone;
  }

  std::vector<Array> run(std::vector<Array> inputs, uint64_t seed, int node) {
    values_ = std::move(inputs);
    for (int index = body_.input_count(); index < count(body_.steps); ++index) {
      const Step& step = body_.steps[index];
      const ShardedBody::Entry& entry = sharded_.values[index];
      Launch launch{step, {}, {}, region(index, entry.made), seed, node};
      for (int operand = 0; operand < count(step.operands); ++operand) {
        const int value = step.operands[operand];
        launch.operands.push_back(is_data_operand(step, operand) ? filled(value, entry) : values_[value]);
        launch.regions.push_back(region(value, held_[value]));
      }
      values_.push_back(compute(launch, entry));
      if (entry.reduced_axes != 0) {
        values_[index] = backend_.redistribute(values_[index], {MoveKind::all_reduce, entry.reduced_axes},
                                               launch.result, region(index, held_[index]));
      }
      for (const int operand : step.operands) {
        if (last_use_[operand] == index) values_[operand] = {};
      }
    }
    std::vector<Array> results;
    for (const int result : body_.results) results.push_back(values_[result]);
    return results;
  }

 private:
  Region region(int value, const Placement& placement) const {
    return {body_.steps[value].type.shape, placement, mesh_, rank_};
  }

  Array compute(const Launch& launch, const ShardedBody::Entry& entry) const {
    if (launch.step.as<prim::Custom>() != nullptr) return run_custom(launch);
    if (launch.step.as<prim::Route>() == nullptr) return backend_.compute(launch);
    return run_route(launch, entry.routed_axes, backend_,
                     [&](const Body& local, std::vector<Array> operands) {
                       return run_locally(local, std::move(operands), launch);
                     });
  }

  std::vector<Array> run_locally(const Body& local, std::vector<Array> operands, const Launch& launch) const {
    const ShardedBody whole{
        std::vector<ShardedBody::Entry>(local.steps.size(), {Placement(mesh_.axis_count())})};
    return BodyRun(local, whole, mesh_, rank_, backend_).run(std::move(operands), launch.seed, launch.node);
  }

  /// A custom operator's body sees this rank's shards as whole tensors, so a wrong rule gives wrong values.
  Array run_custom(const Launch& launch) const {
    const prim::Custom& custom = *launch.step.as<prim::Custom>();
    std::vector<TensorType> types;
    for (const Array& operand : launch.operands) types.push_back(operand.type);
    return run_locally(custom.kernel->body_for(types), launch.operands, launch)[custom.result];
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

RankResult execute(const Plan& plan, const Program& program, int rank, Backend& backend,
                   std::vector<Array> inputs, uint64_t seed, const Observer& observer) {
  const Graph& graph = plan.graph();
  const auto region_of = [&](int value) {
    return Region{graph.tensors[program.values[value].tensor].type.shape, program.values[value].placement,
                  plan.mesh, rank};
  };
  std::vector<Array> values = std::move(inputs);
  for (Array& input : values) {
    if (input.storage) input = backend.upload(input);
  }
  values.resize(program.values.size());
  RankResult result{std::vector<Array>(graph.outputs.size()), {}};

  for (int index = 0; index < count(program.commands); ++index) {
    const Program::Command& command = program.commands[index];
    const Instruction& instruction = plan.instructions[index];
    const int64_t received_before = backend.bytes_received();
    std::vector<Array> operands;
    for (const int value : command.reads) operands.push_back(value == kNone ? Array{} : values[value]);
    std::vector<Array> made;
    backend.begin_command(index);
    const auto is_here = [&](int value) {
      return value != kNone && takes_part(program.values[value].placement, plan.mesh, rank);
    };
    if (std::ranges::none_of(command.writes.empty() ? command.reads : command.writes, is_here)) {
      // It is on a submesh that this rank is not in.
    } else if (const auto* op = instruction.as<Instruction::Op>()) {
      BodyRun run(graph.nodes[op->node].body(), *command.sharded, plan.mesh, rank, backend);
      made = at_place([&] { return graph.describe(op->node); },
                      [&] { return run.run(operands, seed, op->node); });
    } else if (const auto* step = instruction.as<Instruction::Redistribution>()) {
      operands[0].type.dtype = graph.tensors[step->tensor].type.dtype;  // A rank may hold none of it yet.
      made = {backend.redistribute(operands[0], step->move, region_of(command.reads[0]),
                                   region_of(command.writes[0]))};
    } else {
      result.outputs[instruction.as<Instruction::Output>()->index] = backend.download(operands[0]);
    }
    at_place([&] { return describe_instruction(plan, index); }, [&] { backend.end_command(operands, made); });
    for (size_t i = 0; i < made.size(); ++i) {
      const int value = command.writes[i];
      if (made[i].shape() != region_of(value).shape()) {
        throw Rejection("{} made a shard of shape {} on rank {}, where its placement has {}",
                        describe_instruction(plan, index), to_string(made[i].shape()), rank,
                        to_string(region_of(value).shape()));
      }
      if (observer) observer(rank, value, backend.download(made[i]));
      values[value] = std::move(made[i]);
    }
    for (const int value : command.frees) values[value] = {};
    result.bytes_received.push_back(backend.bytes_received() - received_before);
  }
  return result;
}

}  // namespace dtplan::runtime
