#pragma once

#include <optional>

#include "planner/plan/overlap/overlap.h"
#include "planner/problem/layer_runs.h"
#include "planner/search/critical_path.h"
#include "planner/search/planner.h"
#include "planner/search/tie_breaking.h"

namespace dtplan {

/// Plans one training step, whose recipe is settled. The solver minimises an additive objective,
///
///     ops' times + foreground reshards + background_weight * background reshards
///
/// which only approximates overlap. So the plans that it finds are overlapped and simulated. Where they leave
/// moves of weights exposed, it also plans each preset, sizes the buckets, makes room to prefetch, and solves
/// again at the prices of the critical path. Of those that tie with the shortest step, the one that treats
/// its layers most alike wins, and then the one with the least memory.
///
/// Any of its searches may be cancelled, which loses none of the plans found before.
class StepPlanner {
 public:
  /// `options` must outlive this; their recipes are not looked at.
  StepPlanner(StepPtr step, const Mesh& mesh, const PlanOptions& options, AxisGroups groups = {});
  StepPlanner(const StepPlanner&) = delete;
  StepPlanner& operator=(const StepPlanner&) = delete;

  /// No plan computes for less.
  Nanoseconds least_compute() const { return least_compute_; }
  /// About how long search() takes, in units of some 5 microseconds that are the same on every machine.
  int64_t work() const;
  /// Finds the plan with the least objective. One that is slower than `to_beat` is not made to fit the GPU.
  /// The memory limit of `options` is not looked at, here or below.
  void search(solver::SolveOptions options, std::optional<Nanoseconds> to_beat = {});
  /// After search(): looks for a plan that the simulation finds faster.
  void refine(solver::SolveOptions options);
  /// After refine(): looks for a more uniform and leaner plan that ties with the fastest.
  void break_ties(const solver::Effort& effort);
  /// From now on a plan must also tie with this step of another recipe.
  void must_tie_with(Nanoseconds step) { rival_step_ = step; }
  /// Spends what is left of a time limit.
  void improve(solver::SolveOptions options);

  /// The rest are for after the search.
  bool fits() const { return !ties_.empty(); }
  /// Whether search() gave up on it for `to_beat`.
  bool is_beaten() const { return is_beaten_; }
  const Summary& summary() const { return ties_.front().program.summary; }
  /// The shortest step that it has seen.
  Nanoseconds fastest() const { return quickest().time(); }
  /// The step, mesh and cluster that it plans for, with no placements.
  const ShardedStep& setting() const { return setting_; }
  bool is_narrowed() const { return space_.is_narrowed(); }
  std::optional<int64_t> memory_limit() const { return ties_.front().memory_limit; }
  const Recipe& recipe() const { return setting_.recipe(); }
  /// Whether more memory might give a faster plan.
  bool is_short_of_memory() const { return is_short_of_memory_; }
  /// The share of the fastest step that better overlap might save.
  double exposed() const { return quickest().critical.exposed; }
  /// What the solver proved, and the limit within which it did.
  const ShortlistSolution& found() const { return found_; }
  double searched_limit() const { return searched_limit_; }
  /// Of the plan with the least objective, if one was found. It need not fit.
  const std::optional<Summary>& first_summary() const { return first_summary_; }
  /// The preferred plan.
  const Program& program() const { return ties_.front().program; }
  /// For tensors, where nothing fits.
  int64_t least_memory() const { return least_memory_; }
  /// On the objective of any plan within `limit`.
  double lower_bound(std::optional<int64_t> limit) const;

  /// Shows the problem to its observer. Throws if nothing fits.
  PlannedProgram finish();

  const Formulation& formulation() const { return formulation_; }
  /// In place of search() and finish(): the plan of a solution that was found elsewhere.
  PlannedProgram adopt(solver::Solution solution);

 private:
  /// A solution, lowered and simulated.
  struct Candidate {
    solver::Solution solution;
    Program program;
    std::optional<int64_t> memory_limit;
    Likeness likeness;
    OverlapStyle style;
    CriticalShares critical{};
    int64_t plain_bytes = 0;  ///< Its tensors before anything was prefetched.
    bool is_settled = false;  ///< Ties near it have been broken.
    bool is_tuned = false;    ///< Other styles have been tried.

    Nanoseconds time() const { return program.summary.step_time; }
    bool fits() const { return program.summary.tensor_bytes() <= memory_limit.value_or(INT64_MAX); }
  };

  const Candidate& quickest() const { return *std::ranges::min_element(ties_, {}, &Candidate::time); }
  bool may_overlap() const { return !options_.is_explicit && options_.strategy != "eager"; }
  /// Whether a better overlap of this plan might beat the fastest, and there is work to spare for trying.
  bool is_worth_work(const Candidate& candidate) const;
  bool is_free() const { return options_.strategy == "auto"; }
  bool is_searched() const { return options_.strategy != "eager" && options_.strategy != "random"; }
  double background_weight() const;
  /// What the objective stands for: the time that a pipeline's ranks are busy, added up.
  double busy_time(const Summary& summary) const;
  /// Solves within `allowed`, or over all states if that is null.
  ShortlistSolution solve(const Shortlists* allowed, const solver::SolveOptions& options,
                          bool proves = false);
  /// Lowers, overlaps and simulates a solution, and checks that the lowering agrees with the solver's
  /// figures.
  Candidate realise(const solver::Solution& solution);
  /// The same for a solution under other prices. Nothing if it does not fit, or has been seen.
  std::optional<Candidate> realise_other(solver::Solution solution);
  Candidate tuned(Candidate candidate);
  void correct_memory(solver::SolveOptions& options, std::optional<Candidate>& first);
  void note_peak(const solver::Solution& solution);
  /// Adds a candidate to `ties_` if it fits, and drops those that no longer tie.
  void offer(Candidate candidate);
  std::optional<Candidate> made_to_fit(Candidate candidate, const Shortlists& lists,
                                       solver::SolveOptions options);
  void make_fit(Candidate candidate, const solver::SolveOptions& options);
  bool break_ties_near(const Candidate& centre, Nanoseconds fastest, const solver::Effort& effort);
  void add_headroom(const Candidate& tight, const Shortlists& lists, solver::SolveOptions options);
  /// Those that give the objective's own prices.
  CriticalShares usual_shares() const;
  void avoid_pairs(solver::SolveOptions options);
  void favour_rings(solver::SolveOptions options);
  void follow_critical_path(solver::SolveOptions options);
  /// The states in which to solve again.
  Shortlists near_states() const;
  void narrow_gap(solver::SolveOptions options);
  void try_presets(solver::SolveOptions options);
  [[noreturn]] void reject();
  PlannedProgram take_best();

  ShardedStep setting_;
  const PlanOptions& options_;
  Pins pins_;
  CostModel costs_;
  SearchSpace space_;
  Formulation formulation_;
  LayerRuns runs_{formulation_};
  Nanoseconds least_compute_ = 0;
  Shortlists allowed_;        ///< By the strategy; empty for "auto".
  std::vector<int> leaders_;  ///< See like_layers().
  double searched_limit_ = solver::kUnlimited;
  ShortlistSolution found_;      ///< Within that limit. Its bound is for all that the strategy allows.
  std::vector<Candidate> ties_;  ///< The plans that fit and tie with the fastest, the preferred one first.
  std::optional<Summary> first_summary_;
  HashMap<solver::Choice, CriticalShares> seen_;
  /// What refining may still spend, in commands that it lowers or schedules. It is about half a second's.
  int64_t spare_work_ = 500'000;
  Nanoseconds rival_step_ = INT64_MAX;
  int64_t least_memory_ = INT64_MAX;
  bool is_short_of_memory_ = true;
  bool is_beaten_ = false;
};

}  // namespace dtplan
