#pragma once

#include <vector>

#include "planner/models/model.h"

namespace dtplan {

/// A graph's inputs, nodes and outputs as vertices of one kind, numbered in that order, with hashes that
/// depend neither on tensors' names nor on the order of independent ops.
struct Outline {
  struct Edge {
    int vertex;
    int slot;  ///< Of the end that reads.
  };
  /// Of a vertex, of all that leads to it, and of all that follows from it.
  struct Hashes {
    uint64_t own = 0, past = 0, future = 0;
  };
  struct Vertex {
    Hashes form;   ///< Operators and their wiring alone.
    Hashes exact;  ///< With types, arguments and pins.
    uint64_t name = 0;
    uint64_t module = 0;  ///< 0 if it has none.
    uint64_t path = 0;    ///< Likewise; only an input has one.
    bool is_input = false;
    std::vector<Edge> operands{}, readers{};
  };

  /// `pinned` is the graph's model, or null to leave pins out.
  Outline(const Graph& graph, const Model* pinned);

  std::vector<Vertex> vertices;
};

}  // namespace dtplan
