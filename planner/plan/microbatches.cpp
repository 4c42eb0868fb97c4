#include "planner/plan/microbatches.h"

#include <algorithm>
#include <map>

namespace dtplan {
namespace {

/// By value: the parameter that it is made from, in the same way in every micro-batch; else kNone.
std::vector<int> source_parameters(const Program& program) {
  const Graph& graph = program.graph();
  std::vector<int> sources(program.values.size(), kNone);
  for (int input = 0; input < count(graph.inputs); ++input)
    sources[input] = graph.inputs[input].kind == InputKind::parameter ? input : kNone;
  for (const Program::Command& command : program.commands) {
    if (command.is_once || command.send || command.ring || command.reads.empty()) continue;
    if (const auto* op = command.as<Instruction::Op>()) {
      const Node& node = graph.nodes[op->node];
      if (node.operation->accumulates || node.body().contains<prim::Random>() ||
          node.body().contains<prim::Custom>() || node.body().contains<prim::Opaque>())
        continue;
    }
    const int read = std::ranges::max(command.reads);
    if (read == kNone || std::ranges::any_of(command.reads, [&](int other) {
          return other != kNone && sources[other] != sources[read];
        }))
      continue;
    for (const int value : command.writes) sources[value] = sources[read];
  }
  return sources;
}

/// The commands from `begin` to `end`, cut before each that waits for routed rows.
std::vector<Program::Turn> turns_of(const Program& program, int begin, int end, bool is_behind) {
  std::vector<Program::Turn> turns = {{begin, end, is_behind}};
  std::vector<int> sent_in(program.values.size(), kNone);  // By value in flight: the turn that sent it.
  for (int index = begin; index < end; ++index) {
    const Program::Command& command = program.commands[index];
    const bool waits = std::ranges::any_of(
        command.reads, [&](int value) { return value != kNone && sent_in[value] + 1 == count(turns); });
    const int cut = index - command.ring_place;
    if (waits && !command.is_view() && !command.joins_bucket && cut > turns.back().begin) {
      turns.back().end = cut;
      turns.push_back({cut, end, is_behind});
    }
    const bool sends = command.as<Instruction::Redistribution>() != nullptr && !command.ring &&
                       !command.collectives.empty() && command.collectives[0].is_routed;
    if (!sends && !(waits && command.is_view())) continue;
    for (const int value : command.writes) sent_in[value] = count(turns) - 1;
  }
  return turns;
}

}  // namespace

void mark_held_gathers(Program& program) {
  for (Program::Command& command : program.commands) command.is_first = false;
  if (!program.holds_weights || program.graph().microbatches == 1) return;
  const std::vector<int> sources = source_parameters(program);
  std::map<int, std::vector<Program::Command*>> moves;  // By parameter.
  for (Program::Command& command : program.commands) {
    if (command.as<Instruction::Redistribution>() != nullptr && !command.collectives.empty() &&
        sources[command.writes[0]] != kNone)
      moves[sources[command.writes[0]]].push_back(&command);
  }
  for (const auto& [parameter, own] : moves) {
    AxisSet crossed = 0, again = 0;
    for (const Program::Command* command : own) {
      again |= crossed & command->collectives[0].move.axes;
      crossed |= command->collectives[0].move.axes;
    }
    for (Program::Command* command : own) command->is_first = again == 0;
  }
}

void mark_pairing(Program& program) {
  program.pairing.clear();
  const Graph& graph = program.graph();
  if (!program.pairs_microbatches || graph.microbatches == 1 || program.step->stages) return;
  const auto first = std::ranges::find_if(program.commands, [&](const Program::Command& command) {
    if (!command.computes()) return false;
    const Phase phase = graph.nodes[command.as<Instruction::Op>()->node].phase;
    return phase == Phase::backward || phase == Phase::recomputation;
  });
  if (first == program.commands.end()) return;
  const int middle = static_cast<int>(first - program.commands.begin()) - first->ring_place;
  const std::vector<Program::Turn> behind = turns_of(program, middle, count(program.commands), true),
                                   ahead = turns_of(program, 0, middle, false);
  for (size_t turn = 0; turn < std::max(behind.size(), ahead.size()); ++turn) {
    if (turn < behind.size()) program.pairing.push_back(behind[turn]);
    if (turn < ahead.size()) program.pairing.push_back(ahead[turn]);
  }
}

}  // namespace dtplan
