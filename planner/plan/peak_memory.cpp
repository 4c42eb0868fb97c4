#include "planner/plan/peak_memory.h"

#include <algorithm>
#include <numeric>

namespace dtplan {

int64_t peak_memory(const Plan& plan, const Program& program) {
  const auto bytes_of = [&](int value) {
    return local_bytes(plan.graph().tensors[program.values[value].tensor].type,
                       program.values[value].placement, plan.mesh);
  };
  std::vector<int> storage(program.values.size());
  std::iota(storage.begin(), storage.end(), 0);
  std::vector<int> first_stage(storage.size(), 0);
  std::vector<int> last_stage(storage.size(), kNone);
  std::vector<int64_t> change(program.commands.size() + 2);
  int stage = 0;
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const Program::Command& command = program.commands[index];
    const Instruction& instruction = plan.instructions[index];
    const auto* op = instruction.as<Instruction::Op>();
    const bool is_view = op != nullptr && op->is_view;
    for (const int value : command.reads) {
      if (value != kNone) last_stage[storage[value]] = stage;
    }
    for (const int value : command.writes) {
      if (is_view) {
        storage[value] = storage[std::ranges::max(command.reads)];
      } else {
        first_stage[value] = last_stage[value] = stage;
      }
    }
    if (!is_view && instruction.as<Instruction::Redistribution>() == nullptr) ++stage;
    if (instruction.as<Instruction::Output>() != nullptr)
      change[stage] = checked_add(change[stage], bytes_of(command.reads[0]));
  }
  for (int value = 0; value < count(storage); ++value) {
    if (last_stage[value] == kNone) continue;
    const int64_t bytes = bytes_of(value);
    change[first_stage[value]] = checked_add(change[first_stage[value]], bytes);
    if (value >= count(plan.inputs))
      change[last_stage[value] + 1] = checked_add(change[last_stage[value] + 1], -bytes);
  }
  std::partial_sum(change.begin(), change.end(), change.begin(), checked_add);
  return std::ranges::max(change);
}

}  // namespace dtplan
