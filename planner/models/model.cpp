#include "planner/models/model.h"

#include <algorithm>
#include <utility>

#include "planner/base/text.h"

namespace dtplan {

void Model::pin(std::string_view assignment) {
  // The placement may hold an '=' of its own, as in Shard(dim=0), but only inside brackets.
  size_t equals = std::string_view::npos;
  int depth = 0;
  for (size_t at = assignment.size(); at-- > 0 && equals == std::string_view::npos;) {
    depth += static_cast<int>(assignment[at] == ')') - static_cast<int>(assignment[at] == '(');
    if (assignment[at] == '=' && depth == 0) equals = at;
  }
  if (equals == std::string_view::npos)
    throw InputError("write GLOB=PLACEMENT, as in '*q_proj.weight=R,S(0)'");
  const std::string_view glob = trim(assignment.substr(0, equals));
  const PlacementText placement = split_placement(assignment.substr(equals + 1));

  std::vector<bool> matches(graph.tensors.size());
  std::vector<std::string> names;
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    matches[tensor] = glob_matches(glob, names.emplace_back(graph.tensors[tensor].name));
  }
  for (const GraphOutput& output : graph.outputs) {
    if (glob_matches(glob, output.name) && !graph.by_name.contains(output.name))
      matches[output.tensor] = true;
  }
  for (const GraphInput& input : graph.inputs) {
    if (!input.path.empty() && glob_matches(glob, names.emplace_back(input.path)))
      matches[input.tensor] = true;
  }
  if (std::ranges::count(matches, true) == 0) {
    const std::string hint = did_you_mean(glob, names);
    throw InputError("'{}' matches no tensor{}", glob,
                     hint.empty() ? "; a glob must match a whole name, so try '*' at both ends" : hint);
  }

  std::vector<bool> is_output(graph.tensors.size());
  for (int index = 0; index < count(graph.outputs); ++index) {
    const TensorId tensor = graph.outputs[index].tensor;
    is_output[tensor] = graph.tensors[tensor].producer != kNone;
    if (matches[tensor]) output_pins[index] = placement;
  }
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    if (matches[tensor] && !is_output[tensor]) tensor_pins[tensor] = placement;
  }
}

const PlacementText* Model::output_pin(int output) const {
  if (output_pins.contains(output)) return &output_pins.at(output);
  const auto pin = tensor_pins.find(graph.outputs[output].tensor);
  return pin == tensor_pins.end() || graph.outputs[output].placed_like() != kNone ? nullptr : &pin->second;
}

Pins::Pins(const Model& model, const Mesh& mesh) {
  const auto parse = [&](const PlacementText& text, TensorId id) {
    const Tensor& tensor = model.graph.tensors[id];
    return at_place([&] { return fmt::format("the pin of '{}'", tensor.name); },
                    [&] { return parse_placement(text, tensor.type, mesh); });
  };
  for (const auto& [tensor, text] : model.tensor_pins) tensors.emplace(tensor, parse(text, tensor));
  for (int index = 0; index < count(model.graph.outputs); ++index) {
    if (const PlacementText* text = model.output_pin(index))
      outputs.emplace(index, parse(*text, model.graph.outputs[index].tensor));
  }
}

bool may_end_in(const Placement& placement, const Shape& shape, const Mesh& mesh) {
  return axes_of_kind(placement, AxisPlacement::partial) == 0 && as_plain(placement, shape, mesh);
}

bool may_arrive_in(const Placement& placement, InputKind kind, const Shape& shape, const Mesh& mesh) {
  return may_end_in(placement, shape, mesh) &&
         std::ranges::all_of(placement, [kind](const AxisPlacement& entry) {
           return entry.is_replicate() || kind == InputKind::parameter ||
                  kind == InputKind::optimizer_state ||
                  (kind == InputKind::input && entry.is_shard() && entry.sub_dim.dim == 0);
         });
}

}  // namespace dtplan
