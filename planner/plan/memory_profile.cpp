#include "planner/plan/memory_profile.h"

#include <algorithm>
#include <numeric>

#include "planner/plan/device_memory.h"
#include "planner/plan/microbatches.h"
#include "planner/plan/ring.h"
#include "planner/plan/segments.h"
#include "planner/step/passes/fp8.h"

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
  const bool halves =
      !is_padded && program.cluster.framework.keeps_fp8_inputs && program.recipe().fp8 != Fp8::none;
  const std::vector<bool> is_halved = halves ? saved_for_fp8(graph) : std::vector<bool>(graph.tensors.size());
  // With no command, it lasts the whole step.
  const auto add = [&](int value, int command = kNone, bool is_moved_copy = false) {
    const auto& [tensor, placement] = program.values[value];
    block_of[value] = count(blocks);
    const TensorType& type = graph.tensors[tensor].type;
    const int64_t bytes = local_bytes(is_padded ? type.padded() : type, placement, program.mesh) /
                          (is_halved[program.step->roots[tensor]] ? 2 : 1);
    blocks.push_back({value,
                      program.is_whole[value] ? bytes : program.commands[command].ring->held_bytes(bytes),
                      std::max(command, 0), command == kNone ? end : command,
                      kind_of(roles[tensor], is_moved_copy), command == kNone});
  };
  for (int index = 0; index <= end; ++index) {
    const Program::Command& command = program.commands[index];
    // An input that nothing reads takes no memory: an export lists a tied weight once for each of its names.
    for (const int value : command.reads) {
      if (value != kNone && block_of[value] == kNone) add(value);
    }
    const auto* op = command.as<Instruction::Op>();
    for (const int value : command.writes) {
      if (command.is_view()) {
        block_of[value] = block_of[std::ranges::max(command.reads)];
      } else if (op != nullptr && graph.nodes[op->node].operation->accumulates && graph.microbatches > 1) {
        add(value);
      } else {
        add(value, command.is_first ? kNone : index, op == nullptr);
      }
    }
    for (const int value : command.frees)
      blocks[block_of[value]].last = std::max(blocks[block_of[value]].last, index);
    if (const auto* output = command.as<Instruction::Output>();
        output != nullptr && !replaces_input(graph, graph.outputs[output->index])) {
      blocks[block_of[command.reads[0]]].last = end;
      blocks[block_of[command.reads[0]]].is_output = true;
    }
  }
  return blocks;
}

void add_to(MemoryParts& sum, const MemoryParts& more) {
  std::ranges::transform(sum, more, sum.begin(), checked_add);
}

MemoryParts parts_of(const MemoryProfile::Block& block, int sign) {
  MemoryParts parts{};
  parts[static_cast<size_t>(block.kind)] = sign * block.bytes;
  return parts;
}

/// How one micro-batch changes what ranks hold.
struct Changes {
  Changes(const Program& program, const std::vector<MemoryProfile::Block>& blocks, bool is_last)
      : at_command(program.commands.size()),
        after_command(program.pairing.empty() ? 0 : at_command.size()),
        after_segment(program.segments.size()),
        sent(after_segment.size()) {
    std::vector<MemoryParts> freed(program.commands.size());
    for (const MemoryProfile::Block& block : blocks) {
      const Program::Command& maker = program.commands[block.first];
      if (block.is_lasting || (maker.is_once && !is_last)) continue;
      const TensorId tensor = program.values[block.value].tensor;
      if (maker.send && pipeline_rank_of(program, tensor) != program.pipeline_rank_of(maker.segment)) {
        sent[maker.segment].emplace_back(pipeline_rank_of(program, tensor), parts_of(block, 1));
      } else {
        add_to(at_command[block.first], parts_of(block, 1));
      }
      if (is_last && block.is_output) continue;
      const std::optional<Stages>& stages = program.step->stages;
      if (stages && !is_last &&
          (block.is_output || pass_of(program.commands[block.last].segment) == Pass::update)) {
        add_to(after_segment[stages->timetable.last_repeated(stages->stage_of_tensor[tensor])],
               parts_of(block, -1));
      } else {
        add_to(freed[block.last], parts_of(block, -1));
      }
    }
    for (size_t segment = 0; segment < after_segment.size(); ++segment) {
      MemoryParts held{};
      for (const int command : program.segments[segment]) {
        add_to(held, at_command[command]);
        at_command[command] = held;
        add_to(held, freed[command]);
        if (!after_command.empty()) after_command[command] = held;
      }
      add_to(after_segment[segment], held);
    }
  }

  /// Since the segment began.
  std::vector<MemoryParts> at_command, after_command, after_segment;
  std::vector<std::vector<std::pair<int, MemoryParts>>> sent;  ///< By segment, with the ranks that get it.
};

/// While one of a pair has its turn, the other keeps what it had when it gave way.
void add_pairs(const Program& program, const MemoryParts& lasting, const Changes& ahead,
               MemoryProfile& profile) {
  const Changes behind(program, profile.blocks, false);
  profile.beside.assign(program.commands.size(), kNone);
  int of_ahead = kNone, of_behind = backward_begin(program) - 1;  // The last command that each has run.
  for (const Program::Turn& turn : program.pairing) {
    const int paused = turn.is_behind ? of_ahead : of_behind;
    for (int index = turn.begin; index < turn.end; ++index) {
      (turn.is_behind ? of_behind : of_ahead) = index;
      if (paused == kNone) continue;
      MemoryParts parts = lasting;
      add_to(parts, (turn.is_behind ? behind : ahead).at_command[index]);
      add_to(parts, (turn.is_behind ? ahead : behind).after_command[paused]);
      if (total(parts) <= total(profile.in_use[index])) continue;
      profile.in_use[index] = parts;
      profile.beside[index] = paused;
    }
  }
}

/// Follows the tasks, to find the most that a rank holds as each segment begins.
void fill_in_use(const Program& program, MemoryProfile& profile) {
  const std::optional<Stages>& stages = program.step->stages;
  std::vector<MemoryParts> held(program.mesh.pipeline_size());
  for (const MemoryProfile::Block& block : profile.blocks) {
    if (block.is_lasting)
      add_to(held[pipeline_rank_of(program, program.values[block.value].tensor)], parts_of(block, 1));
  }
  // With no pipeline, no micro-batch alone holds more than the last.
  std::vector<Changes> changes = {Changes(program, profile.blocks, true)};
  if (stages) changes.emplace_back(program, profile.blocks, false);
  const MemoryParts lasting = held[0];
  const int last = program.graph().microbatches - 1;
  const std::vector<Task> alone = {{0, Pass::forward, last}};
  std::vector fullest(changes.size(), std::vector<std::optional<MemoryParts>>(program.segments.size()));
  for (const Task& task : stages ? stages->timetable.order : alone) {
    const int which = task.microbatch == last ? 0 : 1;
    MemoryParts& own = held[stages ? stages->timetable.rank_of[task.stage] : 0];
    std::optional<MemoryParts>& most = fullest[which][task.segment()];
    if (!most || total(own) > total(*most)) most = own;
    add_to(own, changes[which].after_segment[task.segment()]);
    for (const auto& [rank, parts] : changes[which].sent[task.segment()]) add_to(held[rank], parts);
  }
  for (int index = 0; index < count(program.commands); ++index) {
    for (size_t which = 0; which < changes.size(); ++which) {
      std::optional<MemoryParts> parts = fullest[which][program.commands[index].segment];
      if (!parts) continue;
      add_to(*parts, changes[which].at_command[index]);
      if (total(*parts) > total(profile.in_use[index])) profile.in_use[index] = *parts;
    }
  }
  if (!program.pairing.empty()) add_pairs(program, lasting, changes[0], profile);
}

}  // namespace

MemoryProfile memory_profile(const Program& program, bool is_padded) {
  MemoryProfile profile{blocks_of(program, is_padded), std::vector<MemoryParts>(program.commands.size()),
                        std::vector<int64_t>(program.mesh.pipeline_size())};
  fill_in_use(program, profile);
  const std::vector<int64_t> state = outside_state_bytes(program);
  int64_t most = -1;
  for (int index = 0; index < count(profile.in_use); ++index) {
    const int rank = program.pipeline_rank_of(program.commands[index].segment);
    const int64_t bytes = total(profile.in_use[index]);
    profile.peaks[rank] = std::max(profile.peaks[rank], bytes);
    if (checked_add(bytes, state[rank]) > most)
      std::tie(most, profile.peak_command, profile.fullest_rank) =
          std::tuple(bytes + state[rank], index, rank);
  }
  return profile;
}

std::vector<int64_t> padded_peaks(const Program& program) {
  if (!program.recipe().expert_imbalance && !program.step->stages && program.recipe().fp8 == Fp8::none)
    return {program.summary.peak_memory_bytes};
  return memory_profile(program, true).peaks;
}

int64_t total(const MemoryParts& parts) {
  return std::accumulate(parts.begin(), parts.end(), int64_t{0}, checked_add);
}

}  // namespace dtplan
