#include "planner/plan/framework_effects.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dtplan {
namespace {

class FrameworkEffects {
 public:
  FrameworkEffects(const CostModel& costs, Program& program)
      : costs_(costs), program_(program), commands_(program.commands), framework_(program.cluster.framework) {
    for (const Program::Command& command : commands_)
      unused_.push_back(command.computes() && !command.is_once ? command.compute : 0);
  }

  void run() {
    for (const std::vector<int>& segment : program_.segments) {
      if (framework_.has(Overlap::attention)) hide_beside_ops(segment, true);
      if (framework_.has(Overlap::matmuls)) hide_beside_ops(segment, false);
    }
    for (int stage = 0; stage < count(program_.segments) / kPasses; ++stage) hide_in_stage(stage);
    for (Program::Command& command : commands_) {
      if (command.computes() && node_of(command).is(OpKind::dispatch) && command.hidden == 0)
        add_dispatch_wait(command);
    }
  }

 private:
  const Node& node_of(const Program::Command& command) const {
    return program_.graph().nodes[command.as<Instruction::Op>()->node];
  }

  /// The collective that the command is, if it moves a tensor of this role.
  const Instruction::Redistribution* move_of(int index, TensorRole role) const {
    const auto* step = commands_[index].as<Instruction::Redistribution>();
    return step != nullptr && step->move.is_collective() && program_.step->roles[step->tensor] == role
               ? step
               : nullptr;
  }

  /// Takes from `compute` what hides the rest of the collective.
  void hide(int index, Nanoseconds& compute, double share) {
    Program::Command& command = commands_[index];
    const Nanoseconds taken = std::min(compute, command.time() - covered_[index]);
    compute -= taken;
    covered_[index] += taken;
    command.hidden += std::llround(framework_.hidden_share * share * static_cast<double>(taken));
  }

  void add_dispatch_wait(Program::Command& command) {
    const Node& node = node_of(command);
    // A layer dispatches its rows and their weights by one set of counts.
    if (node.phase != Phase::backward && !node.inputs.empty() &&
        std::exchange(counted_, node.inputs.back()) != node.inputs.back())
      command.hidden = -std::llround(1e3 * std::min(framework_.dispatch_us, 1e9));
  }

  /// A gather hides under the ops after it, and a reduce-scatter under those before it, or else under the
  /// weight's gradient after it. Neither reaches past an op of the other kind.
  void hide_beside_ops(const std::vector<int>& segment, bool is_attention) {
    // In commands. A projection's three matmuls, with their views and what joins their gradients, are fewer.
    constexpr int kReach = 32;
    for (int at = 0; at < count(segment); ++at) {
      const auto* step = move_of(segment[at], TensorRole::activation);
      if (step == nullptr ||
          (step->move.kind != MoveKind::all_gather && step->move.kind != MoveKind::reduce_scatter))
        continue;
      const double share = 1 - 1.0 / program_.mesh.group_size(step->move.axes);
      for (const int direction : {step->move.kind == MoveKind::all_gather ? 1 : -1, 1}) {
        bool has_met = false;
        for (int other = at + direction;
             other >= 0 && other < count(segment) && std::abs(other - at) <= kReach; other += direction) {
          const Program::Command& command = commands_[segment[other]];
          if (!command.computes() || !node_of(command).body().contains<prim::Contract>()) continue;
          if (node_of(command).body().is_attention != is_attention) break;
          hide(segment[at], unused_[segment[other]], share);
          has_met = true;
        }
        if (!has_met) break;
      }
    }
  }

  void hide_in_stage(int stage) {
    Nanoseconds forward = 0, all = 0;
    std::vector<int> updates, all_to_alls;
    for (int segment = segment_of(stage, Pass::forward); stage_of(segment) == stage; ++segment) {
      for (const int index : program_.segments[segment]) {
        const Program::Command& command = commands_[index];
        all += unused_[index];
        if (command.computes() && node_of(command).phase == Phase::forward) forward += command.compute;
        if (move_of(index, TensorRole::updated_parameter) != nullptr) updates.push_back(index);
        const auto* step = move_of(index, TensorRole::activation);
        if (step != nullptr && command.collectives[0].is_routed) all_to_alls.push_back(index);
      }
    }
    for (const int index : all_to_alls) {
      if (framework_.has(Overlap::experts) && program_.graph().microbatches > 1) hide(index, all, 1);
    }
    for (const int index : updates) {
      if (framework_.has(Overlap::updates)) hide(index, forward, 1);
      if (!framework_.broadcasts_updates) continue;
      // Whole tensors are dealt out to the ranks, and each rank that has any broadcasts once.
      const AxisSet axes = commands_[index].collectives[0].move.axes;
      const double broadcasts = std::min(1.0, 1.0 * program_.mesh.group_size(axes) / count(updates));
      commands_[index].hidden -=
          std::llround(broadcasts * static_cast<double>(costs_.move_time({MoveKind::broadcast, axes}, 1, 1)));
    }
  }

  const CostModel& costs_;
  Program& program_;
  std::vector<Program::Command>& commands_;
  const Framework& framework_;
  std::vector<Nanoseconds> unused_;  ///< By command: its compute that hides nothing yet.
  std::vector<Nanoseconds> covered_ =
      std::vector<Nanoseconds>(commands_.size());  ///< Its time that has compute beside it.
  TensorId counted_ = kNone;
};

}  // namespace

void apply_framework(const CostModel& costs, Program& program) {
  const Framework& framework = program.cluster.framework;
  for (Program::Command& command : program.commands) command.hidden = 0;
  if (framework.overlaps_more() || framework.broadcasts_updates || framework.dispatch_us > 0)
    FrameworkEffects(costs, program).run();
}

}  // namespace dtplan
