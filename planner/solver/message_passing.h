#pragma once

#include <span>
#include <vector>

#include "planner/solver/pairwise_model.h"

namespace dtplan::solver {

/// Sequential tree-reweighted message passing (Kolmogorov's TRW-S). It climbs the dual of the model's linear
/// relaxation, so whatever the messages are, each sweep gives a lower bound on the least energy.
class MessagePassing {
 public:
  /// `model` must outlive this. The messages start at zero.
  explicit MessagePassing(const PairwiseModel& model);

  /// One pass forwards and one back. Returns the bound.
  double sweep();
  /// After a sweep: picks each node's state in turn, given the earlier picks and the later nodes' messages.
  Choice decode() const;
  /// After a sweep: for each state of `node`, how much it adds to the bound, up to a constant.
  const double* beliefs(int node) const { return &beliefs_[belief_start_[node]]; }

  /// The cost that one copy of `edge` has handed to its node u, and then, after padding, to v.
  std::span<double> messages(int edge) {
    return std::span(messages_).subspan(message_start_[edge],
                                        message_start_[edge + 1] - message_start_[edge]);
  }
  std::vector<double>& all_messages() { return messages_; }

 private:
  /// An edge, as one of its nodes sees it.
  struct Port {
    const Table* from_other;
    size_t mine, theirs;  ///< Offsets of the two messages.
    int other;
    double weight;
  };
  /// Collects from `incoming`, shares the belief among `outgoing`, and returns the least of what the node
  /// keeps.
  double visit(int node, const std::vector<Port>& incoming, const std::vector<Port>& outgoing);

  const PairwiseModel& model_;
  std::vector<std::vector<Port>> earlier_, later_;
  std::vector<size_t> message_start_, belief_start_;
  std::vector<double> messages_, beliefs_, negated_;
};

}  // namespace dtplan::solver
