#pragma once

#include <array>
#include <span>
#include <vector>

#include "planner/problem/formulation.h"
#include "planner/solver/core/multipliers.h"

namespace dtplan::column_generation {

/// The Lagrangian relaxation of a formulation: each byte costs the multipliers of the time steps that it
/// spans, and there is no limit. A link's costs are never tabulated; send() finds them as shortest paths in
/// the tensor's MoveGraph.
class RelaxedGraph {
 public:
  struct Link {
    std::array<int, 2> ends;  ///< The source's node and the target's.
    int kind;                 ///< Links of one kind cost the same.
  };

  /// `formulation` must outlive this.
  RelaxedGraph(const Formulation& formulation, const solver::Multipliers& multipliers);

  int node_count() const { return count(cost_ids_); }
  /// Equal for nodes whose states cost the same.
  int costs_id(int node) const { return cost_ids_[node]; }
  const std::vector<double>& costs(int node) const { return costs_[cost_ids_[node]]; }
  /// What one heavy node costs: the scale on which rival plans differ from place to place.
  double typical_cost() const;
  /// Rises along the flow of data.
  int64_t position(int node) const;

  const std::vector<Link>& links() const { return links_; }
  /// The size of the whole tensor that a link carries.
  double bytes(int kind) const;
  /// Roughly the arcs that one send() follows.
  int64_t work(int kind) const;
  /// For each state at end `side`, the least over the other end's states of the link's cost less `offers`.
  /// It may be lower than that, but never higher.
  void send(int kind, int side, std::span<const double> offers, std::span<double> least) const;

 private:
  struct Kind {
    const Access* access;
    std::array<const std::vector<int>*, 2> states;
    double weight;
    MoveGraph::Tolls tolls;  ///< This and the next are over the weight, so they add to plain times.
    double copy_multiplier;
    bool is_direct;
  };
  void relax_nodes(const solver::Multipliers& multipliers);
  void relax_links(const solver::Multipliers& multipliers);

  const Formulation& formulation_;
  std::vector<int> cost_ids_;
  std::vector<std::vector<double>> costs_;
  std::vector<Link> links_;
  std::vector<Kind> kinds_;
};

}  // namespace dtplan::column_generation
