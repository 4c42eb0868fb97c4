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
  std::ranges::stable_sort(totals, std::greater(), &CollectiveTotal::time);
  return totals;
}

std::vector<MemoryHolder> holders_at_peak(const PlanIndex& index) {
  std::vector<MemoryHolder> holders;
  std::map<std::pair<MemoryKind, std::string>, int> places;
  const int peak = index.memory().peak_command;
  for (const MemoryProfile::Block& block : index.memory().blocks) {
    if (block.first > peak || block.last < peak) continue;
    const TensorId tensor = index.root(index.program().values[block.value].tensor);
    const auto [place, is_new] =
        places.emplace(std::pair(block.kind, index.folded_label(tensor)), count(holders));
    MemoryHolder& holder = is_new
                               ? holders.emplace_back(MemoryHolder{block.kind, place->first.second, tensor})
                               : holders[place->second];
    ++holder.tensors;
    holder.bytes += block.bytes;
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
