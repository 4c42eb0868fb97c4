#pragma once

#include <map>
#include <optional>
#include <string>

#include "planner/ir/graph.h"
#include "planner/ops/registry/registry.h"
#include "planner/sharding/placement_text.h"

namespace dtplan {

/// The operators that a graph may use.
struct CustomRules {
  std::shared_ptr<const Registry> registry = Registry::built_in();
  std::vector<std::string> sources{};  ///< The JSON of those that came from files, for a plan to carry.
};

/// A graph, with its pins: the placements that its user has fixed, and that the search may not change.
struct Model {
  Graph graph;
  std::optional<Mesh> mesh{};
  /// An input arrives in its pin. Any other tensor is brought into its pin before anything reads it.
  std::map<TensorId, PlacementText> tensor_pins{};
  std::map<int, PlacementText> output_pins{};  ///< By index into the graph's outputs.
  /// The symbolic sizes of an export that took its example's values.
  std::map<std::string, int64_t> assumed_dims{};
  CustomRules rules{};

  /// Applies 'GLOB=S(0),R' to every tensor whose name or dotted path matches, in place of earlier pins.
  void pin(std::string_view assignment);
  /// The pin that an output ends in: its own, or else its tensor's, unless it ends where an input is. May be
  /// null.
  const PlacementText* output_pin(int output) const;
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
/// Whether an unpinned output may be left in this placement: any with no partial, and no shard of part of a
/// dim.
bool may_end_in(const Placement& placement, const Shape& shape, const Mesh& mesh);

}  // namespace dtplan
