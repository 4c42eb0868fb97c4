#include "runtime/executor.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "planner/plan/segments.h"
#include "planner/sharding/linearity.h"
#include "planner/step/training_step.h"
#include "runtime/host/elements.h"
#include "runtime/routing.h"

namespace dtplan::runtime {
namespace {

/// Counts the bytes of the arrays that one rank holds between commands.
class MemoryMeter {
 public:
  /// The bytes are counted until its last copy is gone, which must be before the meter is.
  using Claim = std::shared_ptr<void>;

  Claim claim(int64_t bytes) {
    held_ += bytes;
    peak_ = std::max(peak_, held_);
    return {nullptr, [this, bytes](void*) { held_ -= bytes; }};
  }
  int64_t peak() const { return peak_; }

 private:
  int64_t held_ = 0, peak_ = 0;
};

/// Runs the equations of one op's body on one rank.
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

  /// Takes this rank's arrays for whole tensors.
  static std::vector<Array> locally(const Body& body, std::vector<Array> operands, const Mesh& mesh, int rank,
                                    Backend& backend, uint64_t seed = 0, int node = 0) {
    const ShardedBody whole{
        std::vector<ShardedBody::Entry>(body.equations.size(), {Placement(mesh.axis_count())})};
    return BodyRun(body, whole, mesh, rank, backend).run(std::move(operands), seed, node);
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
                       return run_locally(local, std::move(operands), launch);
                     });
  }

  std::vector<Array> run_locally(const Body& local, std::vector<Array> operands, const Launch& launch) const {
    return locally(local, std::move(operands), mesh_, rank_, backend_, launch.seed, launch.node);
  }

  /// A custom operator's body sees this rank's shards as whole tensors, so a wrong rule gives wrong values.
  Array run_custom(const Launch& launch) const {
    const prim::Custom& custom = *launch.equation.as<prim::Custom>();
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

/// Follows a step's tasks: runs this rank's, and receives what the others send it.
class StepRun {
 public:
  StepRun(const Program& program, int rank, Backend& backend, const Observer& observer)
      : program_(program),
        graph_(program.graph()),
        rank_(rank),
        backend_(backend),
        observer_(observer),
        lasting_(program.values.size()),
        result_{std::vector<Array>(graph_.outputs.size()), std::vector<int64_t>(program.commands.size())} {}

  RankResult run(std::vector<Array> inputs, uint64_t seed) {
    for (int input = 0; input < count(inputs); ++input) {
      if (!inputs[input].storage) continue;
      kept_.push_back(meter_.claim(inputs[input].type.bytes()));
      lasting_[input] = {backend_.upload(std::exchange(inputs[input], {})), {}};
    }
    const Array repeated = graph_.microbatches > 1 ? backend_.repeated_index() : Array{};
    for (const Task& task : tasks_of(program_)) {
      microbatch_ = task.microbatch;
      const bool is_last = repeated.storage || microbatch_ + 1 == graph_.microbatches;
      if (program_.pipeline_rank_of(task.segment()) == program_.mesh.pipeline_rank(rank_)) {
        set_index(task.stage, repeated);
        run_task(task, is_last, microbatch_seed(seed, microbatch_));
      } else {
        receive_from(task, is_last);
      }
      if (repeated.storage) break;
    }
    result_.peak_bytes = meter_.peak();
    return std::move(result_);
  }

 private:
  struct Shard {
    Array array;
    MemoryMeter::Claim claim;
  };

  /// The value in the micro-batch in hand.
  Shard& shard_of(int value) { return lasting_[value] ? *lasting_[value] : shards_[{microbatch_, value}]; }

  void run_task(const Task& task, bool is_last, uint64_t seed) {
    for (const int index : program_.segments[task.segment()]) {
      const Program::Command& command = program_.commands[index];
      if (is_last || !command.is_once) run_command(index, seed);
      for (const int value : command.frees) {
        shards_.erase({microbatch_, value});
        if (is_last) lasting_[value].reset();
      }
    }
    // What only the update would read is needed of the last micro-batch alone.
    const std::optional<Stages>& stages = program_.step->stages;
    if (is_last || !stages || task.segment() != stages->timetable.last_repeated(task.stage)) return;
    for (const int index : program_.segments[segment_of(task.stage, Pass::update)]) {
      for (const int value : program_.commands[index].frees) shards_.erase({microbatch_, value});
    }
  }

  void receive_from(const Task& task, bool is_last) {
    for (const int index : program_.segments[task.segment()]) {
      const Program::Command& command = program_.commands[index];
      if (!command.send || (command.is_once && !is_last)) continue;
      const auto& [tensor, placement] = program_.values[command.writes[0]];
      if (!holds(program_, rank_, tensor) || !takes_part(placement, program_.mesh, rank_)) continue;
      const int64_t received_before = backend_.bytes_received();
      const int sender = program_.mesh.counterpart(rank_, program_.pipeline_rank_of(command.segment));
      const TensorType type{region_of(command.writes[0]).shape(), graph_.tensors[tensor].type.dtype};
      store(index, command.writes[0], backend_.transfer(index, {}, type, sender, rank_));
      result_.bytes_received[index] += backend_.bytes_received() - received_before;
    }
  }

  Region region_of(int value) const {
    const auto& [tensor, placement] = program_.values[value];
    return {graph_.tensors[tensor].type.shape, placement, program_.mesh, rank_};
  }

  void set_index(int stage, const Array& repeated) {
    for (int input = 0; input < count(graph_.inputs); ++input) {
      const GraphInput& own = graph_.inputs[input];
      if (own.kind != InputKind::microbatch_index ||
          (program_.step->stages && program_.step->stages->stage_of_tensor[own.tensor] != stage))
        continue;
      // A view of it that an earlier task made keeps its own array.
      lasting_[input] = {
          repeated.storage ? repeated
                           : backend_.upload(array_of({{}, DType::int64}, std::vector<int64_t>{microbatch_})),
          {}};
    }
  }

  std::vector<Array> run_op(int node, const Program::Command& command, std::vector<Array>& operands,
                            uint64_t seed) {
    const Operation& operation = *graph_.nodes[node].operation;
    std::vector<Array> results = BodyRun(operation.body, *command.sharded, program_.mesh, rank_, backend_)
                                     .run(operands, seed, graph_.nodes[node].origin);
    if (!operation.accumulates || !lasting_[command.writes[0]]) return results;
    const Array& sum = lasting_[command.writes[0]]->array;
    operands.push_back(sum);
    const Region region = region_of(command.writes[0]);
    const Equation addition{prim::Map{prim::Function::add}, {0, 1}, operation.body.result_type(0)};
    return {backend_.compute({addition, {sum, results[0]}, {region, region}, region, seed, node})};
  }

  Array move_shard(const Instruction::Redistribution& reshard, const Program::Command& command,
                   const Array& shard) {
    const Region from = region_of(command.reads[0]), to = region_of(command.writes[0]);
    if (!graph_.tensors[reshard.tensor].type.is_ragged())
      return backend_.redistribute(shard, reshard.move, from, to);
    return reshard_ragged(
        shard, reshard.move, from, to, backend_, [&](const Body& body, std::vector<Array> operands) {
          return BodyRun::locally(body, std::move(operands), program_.mesh, rank_, backend_);
        });
  }

  void run_command(int index, uint64_t seed) {
    const Program::Command& command = program_.commands[index];

    const int64_t received_before = backend_.bytes_received();
    std::vector<Array> operands;
    for (const int value : command.reads)
      operands.push_back(value == kNone ? Array{} : shard_of(value).array);
    std::vector<Array> made;
    backend_.begin_command(index);
    const auto is_here = [&](int value) {
      return value != kNone && takes_part(program_.values[value].placement, program_.mesh, rank_);
    };
    if (std::ranges::none_of(command.writes.empty() ? command.reads : command.writes, is_here)) {
      // It is on a submesh that this rank is not in.
    } else if (const auto* op = command.as<Instruction::Op>()) {
      made = at_place([&] { return graph_.describe(op->node); },
                      [&] { return run_op(op->node, command, operands, seed); });
    } else if (const auto* reshard = command.as<Instruction::Redistribution>()) {
      operands[0].type.dtype = graph_.tensors[reshard->tensor].type.dtype;  // A rank may hold none of it yet.
      made = {move_shard(*reshard, command, operands[0])};
    } else {
      const int output = command.as<Instruction::Output>()->index;
      result_.outputs[output] = backend_.download(operands[0]);
      if (!replaces_input(graph_, graph_.outputs[output])) kept_.push_back(shard_of(command.reads[0]).claim);
    }
    at_place([&] { return describe_command(program_, index); },
             [&] { backend_.end_command(operands, made); });
    if (command.send && !made.empty()) {
      const int receiver = program_.mesh.counterpart(rank_, program_.pipeline_rank_of(command.send->to));
      if (receiver != rank_) backend_.transfer(index, made[0], made[0].type, rank_, receiver);
      if (receiver != rank_) made.clear();
    }
    for (size_t result = 0; result < made.size(); ++result)
      store(index, command.writes[result], std::move(made[result]));
    result_.bytes_received[index] += backend_.bytes_received() - received_before;
  }

  void store(int index, int value, Array made) {
    if (made.shape() != region_of(value).shape()) {
      throw Rejection("{} made a shard of shape {} on rank {}, where its placement has {}",
                      describe_command(program_, index), to_string(made.shape()), rank_,
                      to_string(region_of(value).shape()));
    }
    if (observer_) observer_(rank_, value, backend_.download(made));
    const auto* op = program_.commands[index].as<Instruction::Op>();
    MemoryMeter::Claim claim;
    if (op != nullptr && op->is_view) {
      claim = shard_of(std::ranges::max(program_.commands[index].reads)).claim;
    } else if (op == nullptr || !graph_.nodes[op->node].operation->accumulates || graph_.microbatches == 1) {
      claim = meter_.claim(made.type.bytes());
    } else if (!lasting_[value]) {
      kept_.push_back(meter_.claim(made.type.bytes()));
      lasting_[value].emplace();
    }
    shard_of(value) = {std::move(made), std::move(claim)};
  }

  const Program& program_;
  const Graph& graph_;
  int rank_;
  Backend& backend_;
  const Observer& observer_;
  MemoryMeter meter_;
  std::vector<std::optional<Shard>> lasting_;  ///< By value: inputs and sums, which all micro-batches share.
  std::map<std::pair<int, int>, Shard> shards_;  ///< The others, by micro-batch and value.
  std::vector<MemoryMeter::Claim> kept_;  ///< Those of inputs, sums and outputs, which the caller owns.
  int microbatch_ = 0;
  RankResult result_;
};

}  // namespace

uint64_t microbatch_seed(uint64_t seed, int microbatch) {
  return microbatch == 0 ? seed : mix(seed, microbatch);
}

RankResult execute(const Program& program, int rank, Backend& backend, std::vector<Array> inputs,
                   uint64_t seed, const Observer& observer) {
  return StepRun(program, rank, backend, observer).run(std::move(inputs), seed);
}

}  // namespace dtplan::runtime
