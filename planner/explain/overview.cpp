#include "planner/explain/overview.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace dtplan {
namespace {

std::vector<CollectiveTotal> collective_totals(const PlanIndex& index) {
  std::vector<CollectiveTotal> totals;
  std::map<std::tuple<MoveKind, AxisSet, std::string>, int> places;
  for (int id = 0; id < count(index.program().commands); ++id) {
    const Program::Command& command = index.program().commands[id];
    const int runs = command.runs(index.graph());
    const TensorId tensor = index.root(index.tensor_of(id));
    for (const Program::Collective& collective : command.collectives) {
      const std::string of =
          (index.computing_node(id) != nullptr ? "inside " : "") + index.folded_label(tensor);
      const auto [place, is_new] =
          places.emplace(std::tuple(collective.move.kind, collective.move.axes, of), count(totals));
      CollectiveTotal& total =
          is_new ? totals.emplace_back(CollectiveTotal{collective.move, of, tensor}) : totals[place->second];
      total.calls += runs;
      total.bytes += std::llround(collective.total_bytes * runs / index.plan().mesh.gpu_count());
      total.time += collective.time * runs;
      // A collective inside an op is never hidden.
      total.exposed += index.computing_node(id) != nullptr ? collective.time * runs : index.exposed(id);
    }
  }
  const int ranks = index.plan().mesh.pipeline_size();
  for (CollectiveTotal& total : totals) {
    total.calls = ceil_div(total.calls, ranks);
    total.time /= ranks;
    total.exposed /= ranks;
  }
  std::ranges::stable_sort(totals, std::greater(), &CollectiveTotal::time);
  return totals;
}

/// How many of a block the fullest rank holds at its peak. A stage holds what it saves for each micro-batch
/// in flight.
int copies_at_peak(const PlanIndex& index, const MemoryProfile::Block& block) {
  const Program& program = index.program();
  const int peak = index.memory().peak_command;
  const bool is_live = block.first <= peak && peak <= block.last;
  const std::optional<Stages>& stages = program.step->stages;
  if (const std::vector<int>& beside = index.memory().beside; !beside.empty() && beside[peak] != kNone) {
    if (block.is_lasting) return 1;
    const int paused = beside[peak];
    const bool is_made = !program.commands[block.first].is_once;  // By the micro-batch that is behind.
    const bool is_other = block.first <= paused && paused < block.last;
    return (is_live && (is_made || peak < paused) ? 1 : 0) + (is_other && (is_made || paused < peak) ? 1 : 0);
  }
  if (!stages) return is_live ? 1 : 0;
  const TensorId tensor = program.values[block.value].tensor;
  if (stages->rank_of_tensor(tensor) != index.memory().fullest_rank) return 0;
  if (block.is_lasting) return 1;
  const int made_in = program.commands[block.first].segment, last_in = program.commands[block.last].segment;
  const int peak_in = program.commands[peak].segment;
  const bool is_saved =
      pass_of(made_in) == Pass::forward && pass_of(last_in) != Pass::forward && !block.is_output;
  if (!is_saved || pass_of(peak_in) == Pass::update)
    return is_live && (made_in == peak_in || last_in == peak_in || block.is_output) ? 1 : 0;
  const int stage = stages->stage_of_tensor[tensor];
  return stages->timetable.in_flight[stage] - (stage == stage_of(peak_in) && !is_live ? 1 : 0);
}

std::vector<MemoryHolder> holders_at_peak(const PlanIndex& index) {
  std::vector<MemoryHolder> holders;
  std::map<std::pair<MemoryKind, std::string>, int> places;
  for (const MemoryProfile::Block& block : index.memory().blocks) {
    const int copies = copies_at_peak(index, block);
    if (copies <= 0) continue;
    const TensorId tensor = index.root(index.program().values[block.value].tensor);
    const auto [place, is_new] =
        places.emplace(std::pair(block.kind, index.folded_label(tensor)), count(holders));
    MemoryHolder& holder = is_new
                               ? holders.emplace_back(MemoryHolder{block.kind, place->first.second, tensor})
                               : holders[place->second];
    holder.tensors += copies;
    holder.bytes += copies * block.bytes;
  }
  std::ranges::stable_sort(holders, std::greater(), &MemoryHolder::bytes);
  return holders;
}

}  // namespace

Overview overview_of(const AxisRoles& roles) {
  const PlanIndex& index = roles.index();
  return {layout_words(roles), collective_totals(index), holders_at_peak(index),
          index.program().commands.empty() ? kNone : index.tensor_of(index.memory().peak_command)};
}

}  // namespace dtplan
