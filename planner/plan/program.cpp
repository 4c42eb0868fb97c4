#include "planner/plan/program.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner/base/overloaded.h"
#include "planner/base/text.h"
#include "planner/cost/cost_model.h"
#include "planner/plan/ring.h"
#include "planner/plan/step_floor.h"

namespace dtplan {
namespace {

std::string describe(const Graph& graph, const Instruction::Action& action, int index) {
  const std::string what = std::visit(
      Overloaded{
          [&](const Instruction::Op& op) { return graph.describe(op.node); },
          [&](const Instruction::Redistribution& step) {
            return fmt::format("{} of '{}'", to_string(step.move.kind), graph.tensors[step.tensor].name);
          },
          [&](const Instruction::Output& output) {
            return fmt::format("output '{}'", graph.outputs[output.index].name);
          },
      },
      action);
  return fmt::format("step {} ({})", index, what);
}

class Lowering {
 public:
  explicit Lowering(const Plan& plan)
      : plan_(plan),
        graph_(plan.graph()),
        costs_(plan.mesh, plan.cluster),
        program_{plan},
        made_(graph_.tensors.size()),
        delivered_(graph_.outputs.size()) {}

  Program run() {
    for (int input = 0; input < count(graph_.inputs); ++input)
      write(graph_.inputs[input].tensor, plan_.inputs[input]);
    for (int index = 0; index < count(plan_.instructions); ++index) {
      const Instruction::Action& action = plan_.instructions[index].action;
      Program::Command command =
          at_place([&] { return describe(graph_, action, index); },
                   [&] { return std::visit([&](const auto& kind) { return command_for(kind); }, action); });
      command.action = action;
      program_.commands.push_back(std::move(command));
    }
    for (int output = 0; output < count(graph_.outputs); ++output) {
      if (!delivered_[output]) throw Rejection("no step hands over output '{}'", graph_.outputs[output].name);
    }
    add_rings();
    add_up(costs_, program_);
    return std::move(program_);
  }

 private:
  void add_rings() {
    RingMaker maker(costs_, program_);
    for (int begin = 0; begin < count(plan_.instructions); ++begin) {
      const int size = plan_.instructions[begin].ring;
      if (size == 0) continue;
      std::shared_ptr<const Ring> ring;
      std::vector<int> members(std::min(size, count(plan_.instructions) - begin));
      std::iota(members.begin(), members.end(), begin);
      if (count(members) == size) ring = maker.make(members);
      if (!ring)
        throw Rejection("{}: the {} steps from here cannot run as a ring; take its \"ring\" out",
                        describe_command(program_, begin), size);
      join_ring(ring, members, program_);
    }
  }

  struct OpKey {
    const Operation* operation;
    Strategy strategy;
    uint64_t hash() const {
      return mix(mix(std::bit_cast<uintptr_t>(operation), Hash{}(strategy.inputs)), Hash{}(strategy.outputs));
    }
    bool operator==(const OpKey&) const = default;
  };

  int write(TensorId tensor, const Placement& placement) {
    made_[tensor].push_back(count(program_.values));
    program_.values.push_back({tensor, placement});
    return made_[tensor].back();
  }

  int read(TensorId tensor, const Placement& placement) const {
    const std::vector<int>& made = made_[tensor];
    // An input lasts the whole step, so a copy in its own placement would only take room.
    if (graph_.tensors[tensor].producer == kNone && !made.empty() &&
        program_.values[made[0]].placement == placement)
      return made[0];
    const auto latest = std::find_if(
        made.rbegin(), made.rend(), [&](int value) { return program_.values[value].placement == placement; });
    if (latest != made.rend()) return *latest;
    const std::string has = made.empty() ? "nothing has made it yet"
                                         : "it is in " + text(tensor, program_.values[made.back()].placement);
    throw Rejection("it needs '{}' in {}, but {}; a step is missing", graph_.tensors[tensor].name,
                    text(tensor, placement), has);
  }

  std::string text(TensorId tensor, const Placement& placement) const {
    return to_string(plan_.text(tensor, placement));
  }

  std::string text(const std::vector<TensorId>& tensors, const std::vector<Placement>& placements) const {
    std::vector<std::string> parts;
    for (size_t index = 0; index < tensors.size(); ++index)
      parts.push_back(text(tensors[index], placements[index]));
    return parts.empty() ? "nothing" : join(parts, " and ");
  }

  Program::Collective collective(const Move& move, Nanoseconds time, const TensorType& type,
                                 const Placement& from, const Placement& to) {
    std::vector<uint64_t> key(type.shape.begin(), type.shape.end());
    key.insert(key.end(), {static_cast<uint64_t>(type.dtype), Hash{}(from), Hash{}(to)});
    const double padded =
        memoized(bytes_moved_, key, [&] { return bytes_moved(move, type, from, to, plan_.mesh); });
    return {move, time, padded * type.ragged.density(), type.is_ragged()};
  }

  Program::Command priced_op(const Node& node, const Strategy& strategy) {
    const Splitter& splitter =
        memoized(splitters_, node.operation.get(), [&] { return Splitter(node.body()); });
    std::optional<ShardedBody> sharded = shard_body(splitter, strategy, plan_.mesh);
    if (!sharded)
      throw Rejection("no rule gives {} from {}", text(node.outputs, strategy.outputs),
                      text(node.inputs, strategy.inputs));
    Program::Command command;
    const OpCost cost = costs_.op_cost(node.body(), *sharded);
    command.compute = cost.compute;
    for (const Exchange& exchange : cost.exchanges) {
      if (exchange.routed_bytes) {
        command.collectives.push_back(
            {{MoveKind::all_to_all, exchange.axes}, exchange.time, *exchange.routed_bytes, true});
        continue;
      }
      const ShardedBody::Entry& entry = sharded->values[exchange.value];
      command.collectives.push_back(collective({MoveKind::all_reduce, exchange.axes}, exchange.time,
                                               node.body().equations[exchange.value].type, entry.made,
                                               entry.held()));
    }
    command.sharded = std::make_shared<const ShardedBody>(std::move(*sharded));
    return command;
  }

  Program::Send send(const Node& node, const Placement& placement) const {
    const Stages& stages = *plan_.step->stages;
    const int to = segment_of(stages.stage_of_tensor[node.outputs[0]], Pass::update);
    if (stages.rank_of_tensor(node.inputs[0]) == stages.rank_of_tensor(node.outputs[0])) return {to, 0, 0};
    const TensorType& type = graph_.tensors[node.outputs[0]].type;
    const int copies = plan_.mesh.group_size(axes_of_kind(placement, AxisPlacement::replicate) |
                                             axes_of_kind(placement, AxisPlacement::partial));
    return {to, costs_.send_time(local_bytes(type, placement, plan_.mesh)),
            static_cast<double>(type.bytes()) * copies};
  }

  Program::Command command_for(const Instruction::Op& op) {
    const Node& node = graph_.nodes[op.node];
    if (op.is_view && !node.body().is_view()) throw Rejection("it is marked as a view, but it computes");
    Program::Command command = memoized(priced_ops_, {node.operation.get(), op.strategy},
                                        [&] { return priced_op(node, op.strategy); });
    if (op.is_view) command.compute = 0;
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      command.reads.push_back(node.body().reads[slot] ? read(node.inputs[slot], op.strategy.inputs[slot])
                                                      : kNone);
    }
    for (int result = 0; result < count(node.outputs); ++result)
      command.writes.push_back(write(node.outputs[result], op.strategy.outputs[result]));
    if (node.is(OpKind::send)) command.send = send(node, op.strategy.outputs[0]);
    program_.summary.fallback_ops += node.operation->is_fallback() ? 1 : 0;
    return command;
  }

  Program::Command command_for(const Instruction::Redistribution& step) {
    if (const std::optional<Move> move = find_move(step.from, step.to); move != step.move) {
      throw Rejection("going from {} to {} is {}", text(step.tensor, step.from), text(step.tensor, step.to),
                      move ? to_string(*move, plan_.mesh) : "not a single step");
    }
    Program::Command command;
    command.reads = {read(step.tensor, step.from)};
    command.writes = {write(step.tensor, step.to)};
    const TensorType& type = graph_.tensors[step.tensor].type;
    const int64_t before = local_bytes(type, step.from, plan_.mesh),
                  after = local_bytes(type, step.to, plan_.mesh);
    const Nanoseconds time = type.is_ragged() ? costs_.moving(type).move_time(step.move, before, after)
                                              : costs_.move_time(step.move, before, after);
    if (step.move.is_collective()) {
      command.collectives.push_back(collective(step.move, time, type, step.from, step.to));
    } else {
      command.compute = time;
    }
    return command;
  }

  Program::Command command_for(const Instruction::Output& output) {
    if (delivered_[output.index]) throw Rejection("that output was handed over already");
    delivered_[output.index] = true;
    Program::Command command;
    command.reads = {read(graph_.outputs[output.index].tensor, plan_.outputs[output.index])};
    return command;
  }

  const Plan& plan_;
  const Graph& graph_;
  CostModel costs_;
  Program program_;
  std::vector<std::vector<int>> made_;
  std::vector<bool> delivered_;
  std::unordered_map<const Operation*, Splitter> splitters_;
  HashMap<OpKey, Program::Command> priced_ops_;
  HashMap<std::vector<uint64_t>, double> bytes_moved_;
};

}  // namespace

Nanoseconds Program::Command::time() const {
  Nanoseconds total = compute;
  for (const Collective& collective : collectives) total += collective.time;
  return total;
}

int64_t Program::Command::comm_bytes(const Mesh& mesh) const {
  double total = send ? send->total_bytes : 0;
  for (const Collective& collective : collectives) total += collective.total_bytes;
  return static_cast<int64_t>(std::ceil(total / mesh.rank_count()));
}

Program lower(const Plan& plan) {
  const int ranks = plan.step->stages ? plan.step->stages->timetable.ranks : 1;
  if (ranks != plan.mesh.pipeline_size())
    throw Rejection("the schedule is for {} ranks, but the pipeline has {}", ranks,
                    plan.mesh.pipeline_size());
  return Lowering(plan).run();
}

void record_program(const Program& program, Nanoseconds lower_bound, Plan& plan) {
  static_cast<ShardedStep&>(plan) = program;
  plan.instructions.clear();
  plan.instructions.reserve(program.commands.size());
  for (const Program::Command& command : program.commands) {
    plan.instructions.push_back({command.action, command.time(), command.comm_bytes(program.mesh),
                                 command.ring && command.ring_place == 0 ? command.ring->size() : 0});
  }
  plan.summary = program.summary;
  plan.summary.lower_bound = std::clamp<Nanoseconds>(lower_bound, 0, program.summary.objective);
  plan.summary.step_floor = step_floor(plan);
}

std::string describe_command(const Program& program, int index) {
  return describe(program.graph(), program.commands[index].action, index);
}

}  // namespace dtplan
