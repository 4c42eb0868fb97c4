#include "runtime/executor.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "planner/plan/ring.h"
#include "planner/plan/segments.h"
#include "planner/step/training_step.h"
#include "runtime/body_run.h"
#include "runtime/host/elements.h"
#include "runtime/ring_run.h"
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
    if (program_.pairing.empty()) {
      run_tasks(seed);
    } else {
      run_pairs(seed);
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

  void run_tasks(uint64_t seed) {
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
  }

  /// The first forward pass has no backward pass beside it, and the last backward pass no forward one.
  void run_pairs(uint64_t seed) {
    for (int ahead = 0; ahead <= graph_.microbatches; ++ahead) {
      for (const Program::Turn& turn : program_.pairing) {
        microbatch_ = turn.is_behind ? ahead - 1 : ahead;
        if (microbatch_ < 0 || microbatch_ == graph_.microbatches) continue;
        set_index(0, {});
        for (int index = turn.begin; index < turn.end; ++index)
          run_and_free(index, microbatch_ + 1 == graph_.microbatches, microbatch_seed(seed, microbatch_));
      }
    }
  }

  void run_and_free(int index, bool is_last, uint64_t seed) {
    const Program::Command& command = program_.commands[index];
    if (command.ring) {
      if (command.ring_place == 0) run_ring_at(index, seed);
    } else if (command.runs_in({microbatch_ == 0, is_last})) {
      run_command(index, seed);
    }
    for (const int value : command.frees) {
      shards_.erase({microbatch_, value});
      if (is_last) lasting_[value].reset();
    }
  }

  void run_task(const Task& task, bool is_last, uint64_t seed) {
    for (const int index : program_.segments[task.segment()]) run_and_free(index, is_last, seed);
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
    std::vector<Array> results = run_body(operation.body, *command.sharded, operands, program_.mesh, rank_,
                                          backend_, seed, graph_.nodes[node].origin);
    backend_.end_op({operation, *command.sharded, program_.mesh, rank_}, operands, results);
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
    return reshard_ragged(shard, reshard.move, from, to, backend_,
                          [&](const Body& body, std::vector<Array> operands) {
                            return run_locally(body, std::move(operands), program_.mesh, rank_, backend_);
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

  void run_ring_at(int begin, uint64_t seed) {
    const Ring& ring = *program_.commands[begin].ring;
    std::vector<RingOutcome> outcomes =
        run_ring(program_, begin, rank_, backend_, [&](int value) { return shard_of(value).array; });
    for (int index = begin; index < begin + ring.size(); ++index) {
      const Program::Command& command = program_.commands[index];
      auto& [made, bytes_received] = outcomes[index - begin];
      result_.bytes_received[index] += bytes_received;
      if (command.is_view()) {
        if (std::ranges::any_of(command.writes, [&](int value) -> bool { return program_.is_whole[value]; }))
          run_command(index, seed);
        continue;
      }
      backend_.begin_command(index);
      backend_.end_command({}, made);
      for (size_t result = 0; result < made.size(); ++result) {
        const int value = command.writes[result];
        if (program_.is_whole[value]) {
          store(index, value, std::move(made[result]));
        } else {
          const TensorType type{region_of(value).shape(),
                                graph_.tensors[program_.values[value].tensor].type.dtype};
          shard_of(value).claim = meter_.claim(ring.held_bytes(type.bytes()));
        }
      }
    }
  }

  void store(int index, int value, Array made) {
    if (made.shape() != region_of(value).shape()) {
      throw Rejection("{} made a shard of shape {} on rank {}, where its placement has {}",
                      describe_command(program_, index), to_string(made.shape()), rank_,
                      to_string(region_of(value).shape()));
    }
    if (observer_) observer_(rank_, value, backend_.download(made));
    const auto* op = program_.commands[index].as<Instruction::Op>();
    const bool is_sum =
        op != nullptr && graph_.nodes[op->node].operation->accumulates && graph_.microbatches > 1;
    MemoryMeter::Claim claim;
    if (op != nullptr && op->is_view) {
      claim = shard_of(std::ranges::max(program_.commands[index].reads)).claim;
    } else if (!is_sum && !program_.commands[index].is_first) {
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
  std::vector<std::optional<Shard>> lasting_;    ///< By value: what all micro-batches share.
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
