#pragma once

#include <optional>

#include "planner/problem/solving.h"
#include "planner/search/planner.h"

namespace dtplan {

/// Plans one step, whose recipe is settled. The solver minimises a sum in which background moves count for
/// part of their time. Of the plans that it finds, freely and within each hand-written layout, the one with
/// the shortest simulated step wins.
class StepPlanner {
 public:
  /// `blank` is from blank_plan(). `options` must outlive this; their recipes are not looked at.
  StepPlanner(Plan blank, const PlanOptions& options);
  StepPlanner(const StepPlanner&) = delete;
  StepPlanner& operator=(const StepPlanner&) = delete;

  /// No plan computes for less.
  Nanoseconds least_compute() const { return least_compute_; }
  /// Finds the plan with the least objective.
  void search(const solver::SolveOptions& options);
  /// Then looks for one that the simulation finds faster.
  void refine(const solver::SolveOptions& options);

  /// The rest are for after the search.
  bool fits() const { return best_.has_value(); }
  const Summary& summary() const { return best_->program.summary; }
  /// Its choices are not the best plan's until finish().
  const Plan& plan() const { return plan_; }
  /// The limit, less the state of an optimizer that is outside the step.
  std::optional<int64_t> memory_limit() const { return best_->memory_limit; }
  const Recipe& recipe() const { return plan_.recipe; }
  /// Whether more memory might give a faster plan.
  bool is_short_of_memory() const { return is_short_of_memory_; }
  /// Of the hand-written layouts that came near the best plan.
  const std::vector<Summary>& rivals() const { return rivals_; }
  int64_t least_memory() const { return static_cast<int64_t>(found_.solution.peak); }

  /// Spends what is left of a time limit, and shows the problem to its observer. Throws if nothing fits.
  PlannedProgram finish(const solver::SolveOptions& options);

  const Formulation& formulation() const { return formulation_; }
  /// In place of search() and finish(): the plan of a solution that was found elsewhere.
  PlannedProgram adopt(solver::Solution solution);

 private:
  struct Candidate {
    std::vector<Placement> inputs, outputs;
    std::vector<Instruction> instructions;
    Program program;
    std::optional<int64_t> memory_limit;

    Nanoseconds time() const { return program.summary.step_time; }
  };

  bool is_free() const { return plan_.strategy == "auto"; }
  bool is_searched() const { return plan_.strategy != "eager" && plan_.strategy != "random"; }
  double background_weight() const;
  ShortlistSolution solve(const Shortlists* allowed, const solver::SolveOptions& options) const;
  Candidate realise(const solver::Solution& solution);
  Candidate with_room(Candidate best, const solver::Solution& first, const Shortlists* allowed,
                      solver::SolveOptions options);
  void narrow_gap(solver::SolveOptions options);
  void try_layouts(solver::SolveOptions options);
  [[noreturn]] void reject() const;
  PlannedProgram take_best();

  Plan plan_;
  const PlanOptions& options_;
  Pins pins_;
  CostModel costs_;
  SearchSpace space_;
  Formulation formulation_;
  Nanoseconds least_compute_ = 0;
  Shortlists allowed_;       ///< By the strategy; empty for "auto".
  ShortlistSolution found_;  ///< Its bound is for all that the strategy allows.
  std::optional<Candidate> best_;
  std::vector<Summary> rivals_;
  bool is_short_of_memory_ = true;
};

}  // namespace dtplan
