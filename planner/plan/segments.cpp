#include "planner/plan/segments.h"

#include <algorithm>

#include "planner/plan/ring.h"

namespace dtplan {

std::vector<int> segments_of_commands(const Program& program) {
  std::vector<int> segments(program.commands.size());
  if (!program.step->stages) return segments;
  const Stages& stages = *program.step->stages;
  const auto stage_of_value = [&](int value) { return stages.stage_of_tensor[program.values[value].tensor]; };
  std::vector<int> next, previous;  // By stage: the segments of the ops on either side.
  for (int stage = 0; stage < stages.timetable.stages(); ++stage) {
    next.push_back(segment_of(stage, Pass::update));
    previous.push_back(segment_of(stage, Pass::forward));
  }
  for (int index = count(segments) - 1; index >= 0; --index) {
    const Program::Command& command = program.commands[index];
    if (command.computes()) {
      segments[index] = stages.segment_of_node[command.as<Instruction::Op>()->node];
      next[stage_of(segments[index])] = segments[index];
    } else {
      segments[index] = next[stage_of_value(std::ranges::max(command.reads))];
    }
  }
  for (int index = 0; index < count(segments); ++index) {
    const Program::Command& command = program.commands[index];
    if (command.ring && command.computes())
      std::fill_n(segments.begin() + index - command.ring_place, command.ring->size(), int{segments[index]});
  }
  std::vector<int> earliest(program.values.size());  // By value: the first segment that may read it.
  for (int index = 0; index < count(segments); ++index) {
    const Program::Command& command = program.commands[index];
    if (!command.send) continue;
    const int to = stage_of_value(command.writes[0]);
    const bool goes_on = to > stage_of(segments[index]) && pass_of(segments[index]) == Pass::forward;
    earliest[command.writes[0]] = segment_of(to, command.is_once ? Pass::update
                                                 : goes_on       ? Pass::forward
                                                                 : Pass::backward);
  }
  for (int index = 0; index < count(segments); ++index) {
    const Program::Command& command = program.commands[index];
    int& segment = segments[index];
    const int stage = stage_of(segment);
    if (command.computes()) {
      if (pass_of(segment) != Pass::update) previous[stage] = std::max(previous[stage], segment);
    } else {
      if (pass_of(segment) == Pass::update && (!command.is_once || command.compute == 0))
        segment = previous[stage];
      segment = std::max(segment, earliest[std::ranges::max(command.reads)]);
    }
    for (const int value : command.writes) earliest[value] = command.send ? earliest[value] : segment;
  }
  return segments;
}

void mark_segments(Program& program) {
  const int stages = program.step->stages ? program.step->stages->timetable.stages() : 1;
  const std::vector<int> segments = segments_of_commands(program);
  program.segments.assign(static_cast<size_t>(stages) * kPasses, {});
  std::vector<int> reached(stages);
  std::vector<int> sender(program.values.size(), kNone);
  for (int index = 0; index < count(segments); ++index) {
    Program::Command& command = program.commands[index];
    int& segment = reached[stage_of(segments[index])];
    if (command.computes() && segments[index] < segment)
      throw Rejection("{} comes after a later pass of its stage", describe_command(program, index));
    command.segment = segment = std::max(segment, segments[index]);
    if (command.computes() && pass_of(segment) == Pass::update &&
        program.graph().nodes[command.as<Instruction::Op>()->node].operation->accumulates)
      throw Rejection("{} sums over micro-batches, but runs only after the last",
                      describe_command(program, index));
    command.is_once = command.is_once || pass_of(segment) == Pass::update;
    program.segments[segment].push_back(index);
    for (const int value : command.reads) {
      if (value != kNone && sender[value] != kNone)
        program.commands[std::exchange(sender[value], kNone)].send->to = segment;
    }
    if (command.send) sender[command.writes[0]] = index;
  }
}

std::vector<Task> tasks_of(const Program& program) {
  if (program.step->stages) return program.step->stages->timetable.order;
  std::vector<Task> tasks;
  for (int microbatch = 0; microbatch < program.graph().microbatches; ++microbatch)
    tasks.push_back({0, Pass::forward, microbatch});
  return tasks;
}

int pipeline_rank_of(const ShardedStep& sharded, TensorId tensor) {
  return sharded.step->stages ? sharded.step->stages->rank_of_tensor(tensor) : 0;
}

bool holds(const ShardedStep& sharded, int rank, TensorId tensor) {
  return pipeline_rank_of(sharded, tensor) == sharded.mesh.pipeline_rank(rank);
}

}  // namespace dtplan
