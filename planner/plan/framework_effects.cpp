#include "planner/plan/framework_effects.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dtplan {
namespace {

class FrameworkEffects {
 public:
  FrameworkEffects(const CostModel& costs, Program& program)
      : costs_(costs),
        program_(program),
        commands_(program.commands),
        framework_(program.cluster.framework) {}

  void run() {
    if (const Fp8 fp8 = program_.recipe().fp8; fp8 == Fp8::delayed || fp8 == Fp8::tensorwise) gather_in_fp8();
    for (int stage = 0; stage < count(program_.segments) / kPasses; ++stage) hide_in_stage(stage);
    for (Program::Command& command : commands_) {
      if (framework_.fuses_accumulation && command.computes() && node_of(command).operation->accumulates &&
          node_of(command).body().result_type(0).rank() > 1)
        command.hidden = command.compute;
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
  void hide(int index, Nanoseconds& compute) {
    Program::Command& command = commands_[index];
    const Nanoseconds taken = std::min(compute, command.time() - covered_[index]);
    compute -= taken;
    covered_[index] += taken;
    command.hidden += std::llround(framework_.hidden_share * static_cast<double>(taken));
  }

  void add_dispatch_wait(Program::Command& command) {
    const Node& node = node_of(command);
    // A layer dispatches its rows and their weights by one set of counts.
    if (node.phase != Phase::backward && !node.inputs.empty() &&
        std::exchange(counted_, node.inputs.back()) != node.inputs.back())
      command.hidden = -std::llround(1e3 * std::min(framework_.dispatch_us, 1e9));
  }

  /// A weight with one scale is cast before it is gathered, which halves the bytes.
  void gather_in_fp8() {
    const Graph& graph = program_.graph();
    const std::vector<TensorId>& roots = program_.step->roots;
    std::vector<bool> is_cast(graph.tensors.size());
    for (const Node& node : graph.nodes) {
      if (node.body().fp8 != Fp8::none)
        for_each_read(node, [&](TensorId input) { is_cast[roots[input]] = true; });
    }
    for (const GraphOutput& output : graph.outputs) {
      if (output.updates != kNone) is_cast[output.tensor] = is_cast[graph.inputs[output.updates].tensor];
    }
    for (int index = 0; index < count(commands_); ++index) {
      const auto* step = move_of(index, TensorRole::parameter);
      if (step == nullptr) step = move_of(index, TensorRole::updated_parameter);
      if (step != nullptr && step->move.kind == MoveKind::all_gather && is_cast[roots[step->tensor]])
        covered_[index] = commands_[index].hidden = commands_[index].time() / 2;
    }
  }

  void hide_in_stage(int stage) {
    Nanoseconds forward = 0, all = 0;
    std::vector<int> updates, all_to_alls;
    for (int segment = segment_of(stage, Pass::forward); stage_of(segment) == stage; ++segment) {
      for (const int index : program_.segments[segment]) {
        const Program::Command& command = commands_[index];
        all += command.computes() && !command.is_once ? command.compute : 0;
        if (command.computes() && node_of(command).phase == Phase::forward) forward += command.compute;
        if (move_of(index, TensorRole::updated_parameter) != nullptr) updates.push_back(index);
        const auto* step = move_of(index, TensorRole::activation);
        if (step != nullptr && command.collectives[0].is_routed) all_to_alls.push_back(index);
      }
    }
    for (const int index : all_to_alls) {
      if (framework_.has(Overlap::experts) && program_.graph().microbatches > 1) hide(index, all);
    }
    for (const int index : updates) {
      if (framework_.has(Overlap::updates)) hide(index, forward);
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

  std::vector<Nanoseconds> covered_ =
      std::vector<Nanoseconds>(commands_.size());  ///< Its time that has compute beside it.
  TensorId counted_ = kNone;
};

/// The fullest rank reads its gradients for their norm, all ranks sum that, and it scales them in place.
Nanoseconds clipping_time(const CostModel& costs, const Program& program) {
  const Graph& graph = program.graph();
  std::vector<double> bytes(program.mesh.pipeline_size());
  for (const Program::Command& command : program.commands) {
    const auto* output = command.as<Instruction::Output>();
    const bool is_update =
        command.computes() && graph.nodes[command.as<Instruction::Op>()->node].phase == Phase::update &&
        program.step->roles[program.values[command.writes[0]].tensor] == TensorRole::updated_parameter;
    if (!is_update && (output == nullptr || graph.outputs[output->index].gradient_of == kNone)) continue;
    const auto& [tensor, placement] = program.values[command.reads[0]];
    bytes[program.pipeline_rank_of(command.segment)] +=
        static_cast<double>(local_bytes(graph.tensors[tensor].type, placement, program.mesh));
  }
  const double most = std::ranges::max(bytes);
  if (most == 0) return 0;
  const Move sum{MoveKind::all_reduce, axis_bit(program.mesh.axis_count()) - 1};
  return costs.pass_time(most) + costs.pass_time(2 * most) +
         (program.mesh.rank_count() > 1 ? costs.move_time(sum, 4, 4) : 0);
}

}  // namespace

void apply_framework(const CostModel& costs, Program& program) {
  const Framework& framework = program.cluster.framework;
  for (Program::Command& command : program.commands) command.hidden = 0;
  program.clipping = framework.clips_gradients ? clipping_time(costs, program) : 0;
  if (framework.overlaps_more() || framework.broadcasts_updates || framework.dispatch_us > 0 ||
      framework.fuses_accumulation || program.recipe().fp8 != Fp8::none)
    FrameworkEffects(costs, program).run();
}

}  // namespace dtplan
