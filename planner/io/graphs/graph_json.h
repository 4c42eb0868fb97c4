#pragma once

#include "planner/io/text/json.h"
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

}  // namespace dtplan::io
