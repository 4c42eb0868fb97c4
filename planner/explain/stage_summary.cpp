#include "planner/explain/stage_summary.h"

#include "planner/plan/memory_profile.h"
#include "planner/plan/timeline.h"

namespace dtplan {

std::vector<StageSummary> summarise_stages(const Program& program) {
  if (!program.step->stages) return {};
  const Graph& graph = program.graph();
  const Timetable& table = program.step->stages->timetable;
  const Replay tasks = simulate(program).tasks;
  const std::vector<int64_t> peaks = memory_profile(program).peaks;
  std::vector<StageSummary> stages;
  for (int stage = 0; stage < table.stages(); ++stage) {
    const int rank = table.rank_of[stage];
    stages.push_back({.rank = rank,
                      .recompute = program.recipe().pipeline->recompute[stage],
                      .in_flight = table.in_flight[stage],
                      .peak_bytes = peaks[rank],
                      .waiting = tasks.step_time - tasks.busy[rank]});
  }
  for (size_t index = 0; index < table.order.size(); ++index) {
    const auto [stage, pass, microbatch] = table.order[index];
    if (microbatch == 0 && pass != Pass::update)
      (pass == Pass::forward ? stages[stage].forward : stages[stage].backward) +=
          tasks.spans[index].end - tasks.spans[index].start;
  }
  std::vector<bool> is_seen(graph.inputs.size());
  std::vector<std::string> lasts(stages.size());
  for (const Program::Command& command : program.commands) {
    for (const int value : command.reads) {
      if (value == kNone || value >= count(is_seen) || is_seen[value] ||
          graph.inputs[value].kind != InputKind::parameter)
        continue;
      is_seen[value] = true;
      StageSummary& stage = stages[stage_of(command.segment)];
      stage.weight_bytes +=
          local_bytes(graph.tensors[graph.inputs[value].tensor].type, program.inputs[value], program.mesh);
      const std::string& label = graph.label(graph.inputs[value]);
      lasts[stage_of(command.segment)] = label.substr(0, label.rfind('.'));
      if (stage.modules.empty()) stage.modules = lasts[stage_of(command.segment)];
    }
  }
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    if (lasts[stage] != stages[stage].modules) stages[stage].modules += " to " + lasts[stage];
  }
  return stages;
}

}  // namespace dtplan
