#pragma once

#include <vector>

#include "planner/plan/program.h"
#include "planner/problem/solving.h"
#include "planner/search/planner.h"

/// Among plans that are about as fast, the search for those that treat like layers alike and need less
/// memory.
namespace dtplan {

/// How far a plan treats like layers alike. The first is the best.
enum class Likeness : uint8_t { in_all, in_storage, none };

/// The likeness of a choice, given the classes that like_layers() finds.
Likeness likeness_of(const solver::Choice& choice, const std::vector<int>& leaders,
                     const Formulation& formulation);

/// What a byte of device memory is worth, in nanoseconds, between plans that tie with this one.
double value_of_memory(const Summary& summary);

/// The trade between time and memory near one plan.
///
/// Like layers are tied by merging their nodes, which leaves a problem the size of one layer. A few
/// Lagrangian solves at high multipliers suggest leaner states. Over those and the plan's own, a
/// bisection on the memory limit then finds the leanest choice within the budget. NCCL's buffers are a fixed
/// charge for each communicator, which no table can hold. So the bisection is made twice, once with a toll on
/// the moves of each communicator that the plan hardly uses, as in slope scaling.
class TradeOff {
 public:
  struct Point {
    solver::Solution solution;
    int64_t nccl;  ///< An estimate, from its moves.
  };

  /// The arguments must outlive this. `plan` is the solution of `program`, and `lists` hold its states.
  TradeOff(const Formulation& formulation, const PlanOptions& options, const solver::Solution& plan,
           const Program& program, Shortlists lists, const std::vector<int>& leaders,
           const solver::Effort& effort);

  struct Frontier {
    std::vector<Point> points;  ///< All fit. Those within the budget come first, the most wanted first.
    double budget;              ///< The most that a choice may cost, and still tie.
  };
  /// `allowance` is the time that the plan may lose. Layers that need not be alike keep to so many `runs`; 0
  /// sets each free.
  Frontier frontier(Likeness likeness, double allowance, int runs);

 private:
  class Search;

  const Formulation& formulation_;
  const PlanOptions& options_;
  const solver::Solution& plan_;
  const Program& program_;
  Shortlists lists_;
  const std::vector<int>& leaders_;
  solver::Effort effort_;
  solver::Problem whole_;
  size_t untolled_costs_;  ///< The tolls come after them.
};

}  // namespace dtplan
