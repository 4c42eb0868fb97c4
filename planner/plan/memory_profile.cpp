#include "planner/plan/memory_profile.h"

#include <algorithm>
#include <numeric>

#include "planner/step/training_step.h"

namespace dtplan {
namespace {

MemoryKind kind_of(TensorRole role, bool is_moved_copy) {
  switch (role) {
    case TensorRole::parameter:
    case TensorRole::updated_parameter:
      return is_moved_copy ? MemoryKind::buffers : MemoryKind::parameters;
    case TensorRole::gradient:
      return MemoryKind::gradients;
    case TensorRole::optimizer_state:
      return is_moved_copy ? MemoryKind::buffers : MemoryKind::optimizer_state;
    default:
      return MemoryKind::activations;
  }
}

std::vector<MemoryProfile::Block> blocks_of(const Program& program, bool is_padded) {
  const Graph& graph = program.graph();
  const int end = count(program.commands) - 1;
  const std::vector<TensorRole>& roles = program.step->roles;
  std::vector<MemoryProfile::Block> blocks;
  std::vector<int> block_of(program.values.size(), kNone);
  const auto add = [&](int value, int first, int last, bool is_moved_copy) {
    const auto& [tensor, placement] = program.values[value];
    block_of[value] = count(blocks);
    const TensorType& type = graph.tensors[tensor].type;
    blocks.push_back({value, local_bytes(is_padded ? type.padded() : type, placement, program.mesh), first,
                      last, kind_of(roles[tensor], is_moved_copy)});
  };
  for (int index = 0; index <= end; ++index) {
    const Program::Command& command = program.commands[index];
    // An input that nothing reads takes no memory: an export lists a tied weight once for each of its names.
    for (const int value : command.reads) {
      if (value != kNone && block_of[value] == kNone) add(value, 0, end, false);
    }
    const auto* op = command.as<Instruction::Op>();
    for (const int value : command.writes) {
      if (command.is_view()) {
        block_of[value] = block_of[std::ranges::max(command.reads)];
      } else if (op != nullptr && graph.nodes[op->node].operation->accumulates && graph.microbatches > 1) {
        add(value, 0, end, false);
      } else {
        add(value, index, index, op == nullptr);
      }
    }
    for (const int value : command.frees)
      blocks[block_of[value]].last = std::max(blocks[block_of[value]].last, index);
    if (const auto* output = command.as<Instruction::Output>();
        output != nullptr && !replaces_input(graph, graph.outputs[output->index]))
      blocks[block_of[command.reads[0]]].last = end;
  }
  return blocks;
}

}  // namespace

MemoryProfile memory_profile(const Program& program, bool is_padded) {
  MemoryProfile profile{blocks_of(program, is_padded), std::vector<MemoryParts>(program.commands.size() + 1)};
  for (const MemoryProfile::Block& block : profile.blocks) {
    const auto kind = static_cast<size_t>(block.kind);
    profile.in_use[block.first][kind] = checked_add(profile.in_use[block.first][kind], block.bytes);
    profile.in_use[block.last + 1][kind] = checked_add(profile.in_use[block.last + 1][kind], -block.bytes);
  }
  profile.in_use.pop_back();
  for (int index = 1; index < count(profile.in_use); ++index) {
    std::ranges::transform(profile.in_use[index], profile.in_use[index - 1], profile.in_use[index].begin(),
                           checked_add);
    if (total(profile.in_use[index]) > total(profile.in_use[profile.peak_command]))
      profile.peak_command = index;
  }
  return profile;
}

int64_t padded_peak_bytes(const Program& program) {
  if (!program.recipe().expert_imbalance) return program.summary.peak_memory_bytes;
  const MemoryProfile profile = memory_profile(program, true);
  return total(profile.in_use[profile.peak_command]);
}

int64_t total(const MemoryParts& parts) {
  return std::accumulate(parts.begin(), parts.end(), int64_t{0}, checked_add);
}

}  // namespace dtplan
