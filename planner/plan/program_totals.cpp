#include <algorithm>
#include <cmath>
#include <span>

#include "planner/plan/bucket.h"
#include "planner/plan/device_memory.h"
#include "planner/plan/framework_effects.h"
#include "planner/plan/memory_profile.h"
#include "planner/plan/microbatches.h"
#include "planner/plan/program.h"
#include "planner/plan/ring.h"
#include "planner/plan/segments.h"
#include "planner/plan/timeline.h"
#include "planner/step/training_step.h"

namespace dtplan {
namespace {

/// Sets Command::is_once. Only the optimizer's update runs once a step, with the moves and views that nothing
/// else reads. A move whose result goes unread, because its reader found another copy in the same placement,
/// runs as often as that reader.
void mark_once(Program& program) {
  std::vector<bool> is_read(program.values.size());
  std::vector<bool> is_read_each_time(program.values.size());
  const auto is_next_read_once = [&](int index, const Program::Value& made) {
    for (const Program::Command& later : std::span(program.commands).subspan(index + 1)) {
      for (const int read : later.reads) {
        if (read != kNone && program.values[read].tensor == made.tensor &&
            program.values[read].placement == made.placement)
          return std::optional(later.is_once);
      }
    }
    return std::optional<bool>();
  };
  for (int index = count(program.commands) - 1; index >= 0; --index) {
    Program::Command& command = program.commands[index];
    const auto* op = command.as<Instruction::Op>();
    if (command.ring) {
      command.is_once = false;
    } else if (command.computes()) {
      command.is_once = program.graph().nodes[op->node].phase == Phase::update;
    } else if (std::ranges::any_of(command.writes, [&](int value) { return is_read[value]; })) {
      command.is_once =
          std::ranges::none_of(command.writes, [&](int value) { return is_read_each_time[value]; });
    } else {
      command.is_once = std::ranges::all_of(command.writes, [&](int value) {
        return is_next_read_once(index, program.values[value]).value_or(op != nullptr);
      });
    }
    for (const int value : command.reads) {
      if (value == kNone) continue;
      is_read[value] = true;
      if (!command.is_once) is_read_each_time[value] = true;
    }
  }
}

/// Liveness analysis: sets Command::frees. An async reshard may still be reading its source until compute
/// waits for its result, so the source lives that long.
void mark_last_uses(Program& program) {
  const int never = count(program.commands);
  std::vector<int> awaited(program.values.size(), never);
  std::vector<int> last_use(program.values.size(), kNone);
  for (int index = never - 1; index >= 0; --index) {
    Program::Command& command = program.commands[index];
    command.frees.clear();
    const bool is_async =
        command.as<Instruction::Redistribution>() != nullptr && !command.collectives.empty() && !command.ring;
    int done = is_async || (command.is_view() && !command.ring) ? never : index;
    for (const int value : command.writes) {
      last_use[value] = std::max(last_use[value], index);
      done = std::min(done, awaited[value]);
    }
    for (const int value : command.reads) {
      if (value == kNone) continue;
      last_use[value] = std::max(last_use[value], is_async && done != never ? done : index);
      awaited[value] = std::min(awaited[value], done);
    }
  }
  for (int value = 0; value < count(last_use); ++value) {
    if (last_use[value] != kNone) program.commands[last_use[value]].frees.push_back(value);
  }
}

/// Prices the collectives that move weights, gradients and state, with each run of like ones as one bucket
/// for as long as latency counts. Returns the objective, which knows only a typical bucket, and no held
/// weights.
Nanoseconds price_in_buckets(const CostModel& costs, Program& program) {
  Bucket bucket;
  int first = kNone;
  int last = kNone;
  const std::vector<TensorRole>& roles = program.step->roles;
  const std::vector<bool>& is_background = program.step->is_background;
  const CostModel typical = costs.in_buckets_of(program.step->typical_bucket);
  std::vector<int> made_at(program.values.size(), kNone);
  std::array<Nanoseconds, 2> sums{};  // In the foreground, and in the background.
  for (int index = 0; index < count(program.commands); ++index) {
    Program::Command& command = program.commands[index];
    const Instruction::Redistribution* step = command.as<Instruction::Redistribution>();
    Nanoseconds counted = command.time();
    if (step != nullptr && step->move.is_collective() && roles[step->tensor] != TensorRole::activation) {
      const TensorType& type = program.graph().tensors[step->tensor].type;
      const Bucket own{step->move, local_bytes(type, step->from, program.mesh),
                       local_bytes(type, step->to, program.mesh)};
      counted = own.time(typical);
      command.joins_bucket = last != kNone && last == index - 1 && bucket.move == own.move &&
                             program.commands[last].is_once == command.is_once &&
                             program.commands[last].is_first == command.is_first &&
                             program.commands[last].segment == command.segment &&
                             made_at[command.reads[0]] < first &&
                             bucket.takes(own, costs, program.bucket_latencies);
      command.collectives[0].time =
          command.joins_bucket
              ? std::clamp<Nanoseconds>(bucket.with(own).time(costs) - bucket.time(costs), 0, own.time(costs))
              : own.time(costs);
      bucket = command.joins_bucket ? bucket.with(own) : own;
      if (!command.joins_bucket) first = index;
      last = made_at[command.writes[0]] = index;
    }
    Nanoseconds& sum = sums[step != nullptr && is_background[step->tensor] ? 1 : 0];
    sum = checked_add(sum, checked_mul(counted, command.is_once ? 1 : program.graph().microbatches));
  }
  return checked_add(sums[0], std::llround(program.background_weight * static_cast<double>(sums[1])));
}

}  // namespace

void add_up(const CostModel& costs, Program& program) {
  mark_once(program);
  mark_segments(program);
  mark_held_gathers(program);
  mark_last_uses(program);
  mark_ring_values(program);
  Summary summary;
  summary.fallback_ops = program.summary.fallback_ops;
  summary.objective = price_in_buckets(costs, program);
  mark_pairing(program);
  apply_framework(costs, program);
  for (const Program::Command& command : program.commands) {
    const auto add = [&](int64_t& sum, int64_t each) {
      sum = checked_add(sum, checked_mul(each, command.runs(program.graph())));
    };
    add(summary.compute, command.compute - std::clamp<Nanoseconds>(command.hidden, 0, command.compute));
    add(summary.comm, command.time() - command.compute + (command.send ? command.send->time : 0));
    add(summary.comm_bytes, command.comm_bytes(program.mesh));
    add(summary.collectives, count(command.collectives));
  }
  const int ranks = program.mesh.pipeline_size();
  for (int64_t* sum : {&summary.compute, &summary.comm, &summary.comm_bytes, &summary.collectives})
    *sum /= ranks;
  summary.compute += program.clipping;
  const Timeline timeline = simulate(program);
  summary.step_time = timeline.step_time;
  for (const Nanoseconds busy : timeline.tasks.busy) {
    summary.bubble = std::max(summary.bubble, timeline.tasks.step_time - busy);
    summary.mean_bubble += (timeline.tasks.step_time - busy) / ranks;
  }
  const MemoryProfile profile = memory_profile(program);
  if (!profile.in_use.empty()) summary.memory = profile.in_use[profile.peak_command];
  summary.peak_memory_bytes = total(summary.memory);
  summary.overheads = overheads_of(program, summary.peak_memory_bytes, profile.fullest_rank);
  program.summary = summary;
}

}  // namespace dtplan
