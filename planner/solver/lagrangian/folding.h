#pragma once

#include <deque>
#include <vector>

#include "planner/solver/core/message_passing.h"

namespace dtplan::solver {

/// A model in which nodes with like tables and like surroundings are one weighted node, so that a stack of
/// equal layers is one layer. Its choices are choices of the whole model. Its bound holds only for plans that
/// treat the layers alike, but its messages start the whole model close to a bound that holds for all.
class Folding {
 public:
  /// `whole` must outlive this.
  explicit Folding(const PairwiseModel& whole);

  const PairwiseModel& model() const { return folded_; }

  Choice project(const Choice& choice) const;
  Choice lift(const Choice& folded_choice) const;
  /// Sets each folded message to the mean of those that it stands for.
  void project(MessagePassing& whole, MessagePassing& folded) const;
  void lift(MessagePassing& folded, MessagePassing& whole) const;

 private:
  static constexpr int kInsideNode = -1;  ///< An edge between two nodes that were folded into one.

  PairwiseModel folded_;
  std::vector<int> node_class_, edge_class_;
  std::deque<Table> merged_costs_;
};

}  // namespace dtplan::solver
