#pragma once

#include <limits>
#include <optional>

#include "planner/search/column_generation/folded_graph.h"
#include "planner/solver/core/effort.h"

namespace dtplan::column_generation {

/// A lower bound on the relaxed cost of every plan, raised by TRW-S (see solver::MessagePassing) on the
/// folded graph. Unlike that class it has no tables: a message is a shortest-path search, which may come out
/// lower than the table's would but never higher, so the bound holds.
class DualBound {
 public:
  /// `margin` is how many links from an irregularity nodes stay unfolded; see like_nodes(). The first and
  /// last layers must absorb the error of the shared messages, so a wider margin gives a tighter bound, at
  /// more work.
  DualBound(const Formulation& formulation, const solver::Multipliers& multipliers, int margin);

  const RelaxedGraph& relaxed() const { return relaxed_; }
  const FoldedGraph& folded() const { return folded_; }

  /// Takes over the messages of a bound on the same formulation at other multipliers, or with another margin.
  void start_from(const DualBound& other);
  /// One pass along the flow of data and one against it. Returns the bound; nothing if time ran out.
  std::optional<double> sweep(const solver::Effort& effort);
  /// Roughly the arcs that one sweep follows.
  int64_t work() const;

  /// For each state at a port, what the graph beyond it was last found to cost.
  const std::vector<double>& received(int port) const { return received_[port]; }
  /// For each state of a folded node, an estimate of what it adds to the least cost.
  const std::vector<double>& regrets(int node) const { return regrets_[node]; }

 private:
  /// Brings `port`'s message up to date, if it is not kNone, once node `after` has had its turn.
  struct Task {
    int node, port, after;
  };
  /// Whether its edge sets the other end too, and so takes part in the passes.
  bool is_mutual(const FoldedGraph::Port& port) const { return folded_.sets(port.edge, 1 - port.side); }
  bool receives(const FoldedGraph::Port& port, bool is_forward) const;
  std::vector<Task> tasks_of_pass(bool is_forward) const;
  bool pass(bool is_forward, const solver::Effort& effort);
  void extrapolate();
  void update(int port);
  void add_up(int node, std::vector<double>& totals) const;
  void visit(int node, bool is_forward);
  /// What `edge` would send to its end `side` now.
  std::vector<double> fresh_message(int edge, int side) const;
  void update_followers(int threads);
  double evaluate(int threads) const;

  RelaxedGraph relaxed_;
  FoldedGraph folded_;
  std::vector<std::vector<double>> messages_, received_, previous_, regrets_;
  double typical_cost_;
  double max_passed_ = 0;
  int sweeps_ = 0;
  int rises_ = 0;  ///< Of the bound, since it last fell.
  double latest_ = -std::numeric_limits<double>::infinity();
};

}  // namespace dtplan::column_generation
