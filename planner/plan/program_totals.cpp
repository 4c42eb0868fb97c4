#include "planner/plan/program_totals.h"

#include <algorithm>
#include <cmath>

#include "planner/plan/memory_profile.h"
#include "planner/plan/tensor_roles.h"
#include "planner/plan/timeline.h"

namespace dtplan {
namespace {

const Instruction::Redistribution* move_at(const Plan& plan, int index) {
  return plan.instructions[index].as<Instruction::Redistribution>();
}

/// A move or a view is repeated only if something that is repeated reads it.
void mark_once(const Plan& plan, Program& program) {
  std::vector<bool> is_read_each_time(program.values.size());
  for (int index = count(program.commands) - 1; index >= 0; --index) {
    Program::Command& command = program.commands[index];
    const auto* op = plan.instructions[index].as<Instruction::Op>();
    command.is_once =
        op != nullptr && !op->is_view
            ? plan.graph().nodes[op->node].phase == Phase::update
            : std::ranges::none_of(command.writes, [&](int value) { return is_read_each_time[value]; });
    for (const int value : command.reads) {
      if (value != kNone && !command.is_once) is_read_each_time[value] = true;
    }
  }
}

/// A collective may still be reading its source until compute waits for its result.
void mark_last_uses(const Plan& plan, Program& program) {
  const int never = count(program.commands);
  std::vector<int> awaited(program.values.size(), never);
  std::vector<int> last_use(program.values.size(), kNone);
  for (int index = never - 1; index >= 0; --index) {
    Program::Command& command = program.commands[index];
    command.frees.clear();
    const auto* op = plan.instructions[index].as<Instruction::Op>();
    const bool is_async = move_at(plan, index) != nullptr && !command.collectives.empty();
    int done = is_async || (op != nullptr && op->is_view) ? never : index;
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
/// for as long as latency counts. Returns the objective, in which each is alone, as the search sees it.
Nanoseconds price_in_buckets(const Plan& plan, const CostModel& costs, Program& program) {
  struct Bucket {
    int first = kNone, last = kNone;
    int64_t before = 0, after = 0;
    Nanoseconds time = 0;
  } bucket;
  const std::vector<TensorRole> roles = tensor_roles(plan.graph());
  std::vector<int> made_at(program.values.size(), kNone);
  std::array<Nanoseconds, 2> sums{};  // In the foreground, and in the background.
  for (int index = 0; index < count(program.commands); ++index) {
    Program::Command& command = program.commands[index];
    const Instruction::Redistribution* step = move_at(plan, index);
    Nanoseconds alone = command.time();
    if (step != nullptr && step->move.is_collective() && roles[step->tensor] != TensorRole::activation) {
      const TensorType& type = plan.graph().tensors[step->tensor].type;
      const int64_t before = local_bytes(type, step->from, plan.mesh);
      const int64_t after = local_bytes(type, step->to, plan.mesh);
      alone = costs.move_time(step->move, before, after);
      command.joins_bucket = bucket.first != kNone && bucket.last == index - 1 &&
                             move_at(plan, bucket.last)->move == step->move &&
                             program.commands[bucket.last].is_once == command.is_once &&
                             made_at[command.reads[0]] < bucket.first &&
                             is_small(step->move, std::min(alone, bucket.time), costs);
      if (!command.joins_bucket) bucket = {index};
      bucket.last = made_at[command.writes[0]] = index;
      bucket.before = checked_add(bucket.before, before);
      bucket.after = checked_add(bucket.after, after);
      command.collectives[0].time = std::clamp<Nanoseconds>(
          costs.move_time(step->move, bucket.before, bucket.after) - bucket.time, 0, alone);
      bucket.time += command.collectives[0].time;
    }
    Nanoseconds& sum = sums[step != nullptr && moves_in_background(roles[step->tensor]) ? 1 : 0];
    sum = checked_add(sum, checked_mul(alone, command.runs(plan.graph())));
  }
  return checked_add(sums[0], std::llround(plan.background_weight * static_cast<double>(sums[1])));
}

}  // namespace

bool is_small(const Move& move, Nanoseconds time, const CostModel& costs) {
  constexpr int kLatencies = 5;
  constexpr int64_t kFewBytes = 16;
  return time < kLatencies * costs.move_time(move, kFewBytes, kFewBytes);
}

void add_up(const Plan& plan, const CostModel& costs, Program& program) {
  mark_once(plan, program);
  mark_last_uses(plan, program);
  Summary summary;
  summary.fallback_ops = program.summary.fallback_ops;
  summary.objective = price_in_buckets(plan, costs, program);
  for (const Program::Command& command : program.commands) {
    const auto add = [&](int64_t& sum, int64_t each) {
      sum = checked_add(sum, checked_mul(each, command.runs(plan.graph())));
    };
    add(summary.compute, command.compute);
    add(summary.comm, command.time() - command.compute);
    add(summary.comm_bytes, command.comm_bytes(plan.mesh));
    add(summary.collectives, count(command.collectives));
  }
  summary.step_time = simulate(plan, program).step_time;
  const MemoryProfile profile = memory_profile(plan, program);
  if (!profile.in_use.empty()) summary.memory = profile.in_use[profile.peak_command];
  summary.peak_memory_bytes = total(summary.memory);
  program.summary = summary;
}

}  // namespace dtplan
