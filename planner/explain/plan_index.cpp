#include "planner/explain/plan_index.h"

#include <algorithm>

#include "planner/base/error.h"
#include "planner/base/text.h"
#include "planner/explain/layer_names.h"
#include "planner/step/training_step.h"

namespace dtplan {
namespace {

std::string parent_of(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

/// The leading dotted parts that both have, with the last one's dot.
std::string shared_parts(std::string_view a, std::string_view b) {
  const std::string_view same = a.substr(0, std::ranges::mismatch(a, b).in1 - a.begin());
  return std::string(same.substr(0, same.rfind('.') + 1));
}

/// What only gradients depend on is the backward pass.
std::vector<Phase> phases_of(const Graph& graph) {
  std::vector<bool> is_forward(graph.tensors.size());
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of == kNone && !replaces_input(graph, output)) is_forward[output.tensor] = true;
  }
  std::vector<Phase> phases(graph.nodes.size());
  for (int index = count(graph.nodes) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    const bool is_needed = std::ranges::any_of(node.outputs, [&](TensorId id) { return is_forward[id]; });
    for (const TensorId input : node.inputs) is_forward[input] = is_forward[input] || is_needed;
    phases[index] = node.phase == Phase::forward && !is_needed ? Phase::backward : node.phase;
  }
  return phases;
}

std::vector<Nanoseconds> exposed_times(const Program& program, const Timeline& timeline) {
  std::vector<Nanoseconds> starts;
  std::vector<Nanoseconds> busy_before = {0};
  for (const Timeline::Span& span : timeline.spans) {
    if (span.lane != Lane::compute) continue;
    starts.push_back(span.start);
    busy_before.push_back(busy_before.back() + span.end - span.start);
  }
  const auto busy_until = [&](Nanoseconds time) -> Nanoseconds {
    const auto begun = std::ranges::upper_bound(starts, time) - starts.begin();
    return begun == 0 ? 0 : std::min(busy_before[begun], busy_before[begun - 1] + time - starts[begun - 1]);
  };
  std::vector<Nanoseconds> exposed(program.commands.size());
  for (const Timeline::Span& span : timeline.spans) {
    if (span.lane == Lane::compute) continue;
    const Nanoseconds hidden = busy_until(span.end) - busy_until(span.start);
    exposed[span.command] +=
        (span.end - span.start - hidden) * program.commands[span.command].runs(program.graph());
  }
  return exposed;
}

}  // namespace

PlanIndex::PlanIndex(const PlannedProgram& planned)
    : planned_(planned),
      plan_(planned.plan),
      program_(planned.program),
      timeline_(simulate(program_)),
      memory_(memory_profile(program_)),
      tensors_(graph().tensors.size()),
      makers_(program_.values.size(), kNone),
      phases_(phases_of(graph())),
      exposed_(exposed_times(program_, timeline_)) {
  for (TensorId tensor = 0; tensor < count(tensors_); ++tensor) tensors_[tensor].root = tensor;
  for (int input = 0; input < count(graph().inputs); ++input)
    tensors_[graph().inputs[input].tensor].input = input;
  index_commands();
  find_gradients_and_states();
  find_projections();
}

void PlanIndex::index_commands() {
  for (int index = 0; index < count(program_.commands); ++index) {
    const Program::Command& command = program_.commands[index];
    for (const int value : command.writes) makers_[value] = index;
    if (const auto* move = command.as<Instruction::Redistribution>())
      tensors_[root(move->tensor)].moves.push_back(index);
    const auto* op = command.as<Instruction::Op>();
    if (op == nullptr) continue;
    const Node& node = graph().nodes[op->node];
    for (const TensorId output : node.outputs) {
      if (tensors_[output].command == kNone) tensors_[output].command = index;
      if (op->is_view) tensors_[output].root = root(node.viewed());
    }
    for (const int value : command.reads) {
      if (value == kNone || op->is_view) continue;
      std::vector<int>& readers = tensors_[root(program_.values[value].tensor)].readers;
      if (readers.empty() || readers.back() != index) readers.push_back(index);
    }
  }
}

void PlanIndex::find_gradients_and_states() {
  const auto mark = [&](TensorId tensor, int input) {
    tensors_[root(tensor)].gradient_of = input;
    const int producer = graph().tensors[root(tensor)].producer;
    if (producer != kNone && graph().nodes[producer].operation->accumulates)
      tensors_[root(graph().nodes[producer].inputs[0])].gradient_of = input;
  };
  for (const GraphOutput& output : graph().outputs) {
    if (output.gradient_of != kNone) mark(output.tensor, output.gradient_of);
    if (!replaces_input(graph(), output) || graph().holds_update) continue;
    // An update's first operands are the gradient and the parameter.
    const std::vector<TensorId>& operands = graph().nodes[graph().tensors[output.tensor].producer].inputs;
    mark(operands[0], input_of(operands[1]));
    const TensorId updated = graph().inputs[output.updates].tensor;
    const std::string& name =
        graph().tensors[graph().inputs[plan().step->original_input(output.updates)].tensor].name;
    if (updated != operands[1])
      tensors_[updated].state_label = label(operands[1]) + name.substr(name.rfind('@'));
  }
}

void PlanIndex::find_projections() {
  std::unordered_set<std::string> containers;
  for (const GraphInput& input : graph().inputs) {
    if (input.kind != InputKind::parameter || input.path.empty()) continue;
    if (graph().tensors[input.tensor].type.rank() >= 2 && input.path.ends_with(".weight"))
      projections_.insert(parent_of(input.path));
    containers.insert(parent_of(parent_of(input.path)));
    const std::string folded = fold_layers(input.path);
    if (const size_t star = folded.find(".*"); star != std::string::npos)
      layers_prefix_ = shared_parts(folded.substr(0, star), layers_prefix_.value_or(folded));
  }
  std::erase_if(projections_, [&](const std::string& module) { return containers.contains(module); });
}

std::vector<int> PlanIndex::moves_before(int command) const {
  std::vector<int> moves;
  for (int value : program_.commands[command].reads) {
    while (value != kNone && makers_[value] != kNone && computing_node(makers_[value]) == nullptr) {
      const int maker = makers_[value];
      if (program_.commands[maker].as<Instruction::Redistribution>() != nullptr) moves.push_back(maker);
      value = std::ranges::max(program_.commands[maker].reads);
    }
  }
  std::ranges::sort(moves);
  moves.erase(std::unique(moves.begin(), moves.end()), moves.end());
  return moves;
}

TensorId PlanIndex::tensor_of(int command) const {
  const Program::Command& own = program_.commands[command];
  return program_.values[own.writes.empty() ? std::ranges::max(own.reads) : own.writes[0]].tensor;
}

const Node* PlanIndex::computing_node(int command) const {
  const auto* op = program_.commands[command].as<Instruction::Op>();
  return op == nullptr || op->is_view ? nullptr : &graph().nodes[op->node];
}

const std::string& PlanIndex::label(TensorId tensor) const {
  if (!tensors_[tensor].state_label.empty()) return tensors_[tensor].state_label;
  const int input = input_of(tensor);
  return input == kNone ? graph().tensors[tensor].name : graph().label(graph().inputs[input]);
}

std::string PlanIndex::module(TensorId tensor) const {
  if (input_of(tensor) != kNone) return parent_of(label(tensor));
  const Node& node = graph().nodes[graph().tensors[tensor].producer];
  const auto is_of_weight = [&](TensorId own) {
    const int input = input_of(root(own));
    return gradient_of(own) != kNone ||
           (input != kNone && graph().inputs[input].kind == InputKind::parameter);
  };
  const bool stays = !projections_.contains(node.module) || std::ranges::any_of(node.inputs, is_of_weight) ||
                     std::ranges::any_of(node.outputs, is_of_weight);
  return stays ? node.module : parent_of(node.module);
}

std::string PlanIndex::shortened(const std::string& path) const {
  const std::string folded = fold_layers(path);
  return folded.substr(shared_parts(folded, layers_prefix_.value_or("")).size());
}

std::string PlanIndex::folded_label(TensorId tensor) const {
  const TensorId own = root(tensor);
  if (input_of(own) != kNone) return shortened(label(own));
  if (const int input = gradient_of(own); input != kNone)
    return "gradient of " + shortened(graph().label(graph().inputs[input]));
  const int producer = graph().tensors[own].producer;
  const std::string path = module(own);
  if (path.empty()) return label(own);
  return fmt::format("{}{} in {}", phase(producer) == Phase::backward ? "backward " : "",
                     short_op_name(graph().nodes[producer].operation->name), shortened(path));
}

std::string_view phase_name(Phase phase) {
  constexpr std::array<std::string_view, 4> kNames = {"forward", "backward", "recomputation", "update"};
  return kNames[static_cast<size_t>(phase)];
}

std::string short_op_name(const std::string& name) {
  const std::vector<std::string_view> parts = split(name, '.');
  return parts.size() < 2 ? name : std::string(parts[1]);
}

}  // namespace dtplan
