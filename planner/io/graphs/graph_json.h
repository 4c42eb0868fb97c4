#pragma once

#include <functional>
#include <vector>

#include "planner/io/text/json.h"
#include "planner/ir/attribute.h"
#include "planner/models/model.h"

/// The format dtplan.graph/1.
namespace dtplan::io {

/// The graph's own rules are added over `rules`.
Model model_from_json(const Field& document, const CustomRules& rules = {});

/// Indented to stand at `depth` in another document.
std::string model_to_json(const Model& model, int depth, int threads);

/// From an object's "shape" and "dtype".
TensorType type_from_json(const Field& field);
/// {"name", "shape", "dtype"}
Json to_json(const Tensor& tensor);

/// Adds the operators in a list of rules, as under "ops" in a dtplan.rules/1 file or "rules" in a graph.
void add_rules(const Field& list, CustomRules& rules);

/// The arguments under an op's "inputs" and "attrs". `slot_of` gives the index for a tensor's name.
std::vector<Argument> arguments_of(const Field& op, const std::function<int(const Field&)>& slot_of);

/// Those under "attrs" alone.
std::vector<Argument> attributes_of(const Field& owner);

}  // namespace dtplan::io
