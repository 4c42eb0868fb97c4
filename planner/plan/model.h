#pragma once

#include <map>
#include <optional>
#include <string>

#include "planner/ir/graph.h"
#include "planner/sharding/placement_text.h"

namespace dtplan {

/// A graph, with what its user has decided about its sharding.
struct Model {
  Graph graph;
  std::optional<Mesh> mesh{};
  /// An input arrives in its pin. Any other tensor is brought into its pin before anything reads it.
  std::map<TensorId, PlacementText> tensor_pins{};
  std::map<int, PlacementText> output_pins{};  ///< By index into the graph's outputs.
  /// The symbolic sizes of an export that took its example's values.
  std::map<std::string, int64_t> assumed_dims{};

  /// Applies 'GLOB=S(0),R' to every tensor whose name or dotted path matches, in place of earlier pins.
  void pin(std::string_view assignment);
};

/// A model's pins, checked against a mesh.
struct Pins {
  Pins(const Model& model, const Mesh& mesh);

  std::map<TensorId, Placement> tensors;
  std::map<int, Placement> outputs;
};

/// Whether the planner may give an unpinned input this placement: a parameter any with no partial, a batch
/// input R or S(0), and a buffer or a constant only R.
bool may_arrive_in(const Placement& placement, InputKind kind, const Shape& shape, const Mesh& mesh);
/// Whether an unpinned output may be left in this placement: any of R and S(d).
bool may_end_in(const Placement& placement, const Shape& shape, const Mesh& mesh);

}  // namespace dtplan
