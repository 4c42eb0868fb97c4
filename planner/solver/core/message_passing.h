#pragma once

#include <span>
#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// Sequential tree-reweighted message passing (Kolmogorov's TRW-S): block coordinate ascent on the dual of
/// the model's linear relaxation. Edge (u, v) hands each of its nodes a message, and a node's belief is its
/// costs plus its messages:
///
///     to_v(j) = min over i of edge(i, j) - to_u(i)
///     bound   = sum over nodes of min belief + sum over edges of min (edge - to_u - to_v)
///
/// That bounds the least energy whatever the messages are, so they may be extrapolated with Nesterov's
/// momentum, which saves about nine sweeps in ten.
class MessagePassing {
 public:
  /// An edge, as one of its nodes sees it.
  struct Port {
    const Table* from_other;
    int mine, theirs;  ///< Offsets of the two messages.
    int other;
    double weight;
  };

  /// `model` must outlive this; its tables' cells may change. The messages start at zero.
  explicit MessagePassing(const PairwiseModel& model);

  /// One pass forwards and one back. Returns the bound.
  double sweep();
  /// Call it when the costs have changed.
  void restart() { run_length_ = 0; }
  /// After a sweep: picks each node's state in turn, given the earlier picks and the later nodes' messages.
  Choice decode() const;
  /// After a sweep: a choice in which `node` has state s costs at least belief_base() + beliefs(node)[s].
  const double* beliefs(int node) const { return &beliefs_[nodes_[node].belief]; }
  double belief_base() const { return belief_base_; }

  std::span<const Port> ports(int node) const {
    return between(nodes_[node].earlier, nodes_[node + 1].earlier);
  }
  /// The cost that one copy of `edge` has handed to its node u, and then, after padding, to v.
  std::span<double> messages(int edge) {
    return std::span(messages_).subspan(message_start_[edge],
                                        message_start_[edge + 1] - message_start_[edge]);
  }
  Cells& all_messages() { return messages_; }
  /// The effort of a sweep, in the units of Goal::work.
  double sweep_work() const { return sweep_work_; }

 private:
  struct Node {
    int earlier, later;  ///< Where its ports to earlier nodes start, and those to later ones.
    int belief;
    double share;  ///< Of its belief, for each edge that leads on.
  };
  struct Sweeper;
  std::span<const Port> between(int first, int last) const {
    return std::span(ports_).subspan(first, last - first);
  }

  const PairwiseModel& model_;
  std::vector<Node> nodes_;  ///< With one more at the end.
  std::vector<Port> ports_;
  std::vector<int> message_start_;
  Cells messages_, previous_, beliefs_;
  int run_length_ = 0;  ///< Sweeps since the bound last fell.
  double last_bound_ = 0, belief_base_ = 0, sweep_work_ = 0;
};

}  // namespace dtplan::solver
