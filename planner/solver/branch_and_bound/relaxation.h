#pragma once

#include <deque>
#include <vector>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/message_passing.h"
#include "planner/solver/core/multipliers.h"
#include "planner/solver/core/random.h"

namespace dtplan::solver {

/// The scale against which gains in a bound are judged: its distance from `cutoff`, unless that is far off.
double gap_to_close(double bound, double cutoff, const Problem& problem);

/// The Lagrangian subproblem of a problem in normal form. TRW-S gives the bound; decoding, fusion moves and
/// dynamic programming on random forests give the choice. Only tables change with the multipliers, so the
/// messages and the best choice carry over from one set to the next.
class Relaxation {
 public:
  /// `problem` must outlive this.
  Relaxation(const Problem& problem, double limit, uint64_t seed);
  Relaxation(const Relaxation&) = delete;
  Relaxation& operator=(const Relaxation&) = delete;

  void set_multipliers(const Multipliers& multipliers);
  /// Takes what is better in `choice` into best().
  void offer(const Choice& choice);
  /// Works on the bound and the choice until they meet, the bound reaches `cutoff`, or a sweep gains less
  /// than `precision` of gap_to_close().
  void descend(double cutoff, double precision, const Effort& effort);

  /// The best choice known at these multipliers, and its Lagrangian value.
  const Choice& best() const { return best_; }
  double value() const { return value_; }
  /// No choice that fits costs less.
  double bound() const { return bound_; }
  /// No choice that fits, and gives `node` this state, costs less.
  double bound_with(int node, int state) const {
    return messages_.belief_base() + messages_.beliefs(node)[state] - rounding_;
  }
  int degree(int node) const { return count(messages_.ports(node)); }
  double work() const { return work_; }

 private:
  /// An edge that usages bear on.
  struct RelaxedEdge {
    int edge, table;  ///< The table is negative if the edge has no cost of its own.
    std::vector<int> usages;
    std::vector<double> multipliers;
    Table from_u, from_v;
  };
  const PairwiseModel& build_model();

  const Problem& problem_;
  double limit_;
  std::vector<Table> unaries_, transposes_;
  std::deque<RelaxedEdge> relaxed_edges_;
  PairwiseModel model_;
  MessagePassing messages_;
  Random random_;
  Choice best_;
  double value_ = 0, bound_ = 0, rounding_ = 0, work_ = 0;
};

}  // namespace dtplan::solver
