#include "planner/solver/branch_and_bound/improvement.h"

#include <cmath>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/solver/branch_and_bound/neighbourhoods.h"
#include "planner/solver/branch_and_bound/relaxation.h"
#include "planner/solver/branch_and_bound/tree_search.h"

namespace dtplan::solver {
namespace {

/// A Lagrangian heuristic for a first choice that fits: raises the multiplier of every overflow, by
/// geometrically growing steps, until none is left. It ignores the bound, so it needs far fewer rounds than
/// cutting planes. `problem` is in normal form, and `start` is by original time steps.
Finding escalate_multipliers(const Problem& problem, double limit, const Multipliers& start, uint64_t seed,
                             const Effort& effort) {
  // Steps grow by 30% a round, so by then memory outweighs any cost. Faster growth would overshoot, to a
  // choice that fits but is slow. The precision is coarse because the bound is not used.
  constexpr int kMaxRounds = 48;
  constexpr double kPrecision = 0.15;
  Multipliers multipliers = start.from_original(problem);
  Relaxation relaxation(problem, limit, seed);
  double step = multipliers.total() > 0 ? 0.05 : 0.5;
  double first_multiplier = 0;
  for (int round = 0; round < kMaxRounds && !effort.is_out_of_time(); ++round, step *= 1.3) {
    relaxation.set_multipliers(multipliers);
    relaxation.descend(problem.prohibitive, kPrecision, effort);
    const std::vector<double> profile = problem.profile(relaxation.best());
    const std::vector<int> peaks = overflows(profile, limit);
    logging::debug("escalating: multipliers adding to {:.4g} leave {} overflows", multipliers.total(),
                   peaks.size());
    if (peaks.empty()) return {relaxation.best(), false, relaxation.work()};
    // With no multipliers to go by, the room at the worst overflow is worth all the cost that depends on the
    // choice.
    if (multipliers.total() == 0)
      first_multiplier = std::max(relaxation.bound() - problem.constant, 1.0) /
                         std::max(limit - problem.reserved[peaks[0]], 1.0);
    const double rise = step * std::max(multipliers.total(), first_multiplier);
    // The worst overflow gets as much as all the others together.
    for (int rank = 0; rank < count(peaks); ++rank)
      multipliers.add(peaks[rank], rank == 0 ? rise : rise / (count(peaks) - 1));
  }
  return {std::nullopt, false, relaxation.work()};
}

/// Each task holds its own presolved copy of the problem, the tables transposed, and messages.
int threads_that_fit(const Problem& problem) {
  // For all tasks together. Past it threads are given up, so that a large problem stays within a laptop's
  // memory.
  constexpr double kBytes = 1.2e9;
  double cells = 1e6;
  for (const Table& table : problem.tables) cells += 3.0 * table.rows() * table.stride();
  for (const Term& term : problem.costs) cells += 4.0 * problem.tables[term.table].stride();
  return std::max(1, static_cast<int>(kBytes / sizeof(double) / cells));
}

/// Works in batches. A batch's tasks all start from the same standing and are read back in order, so the
/// number of threads changes nothing.
class Improver {
 public:
  Improver(const Problem& problem, double limit, Standing start, const Goal& goal, const Effort& effort,
           const std::function<void(const Standing&)>& on_progress)
      : problem_(problem),
        limit_(limit),
        goal_(goal),
        effort_(effort),
        on_progress_(on_progress),
        best_(std::move(start)),
        tree_(problem, best_.multipliers, best_.bound),
        neighbourhoods_(problem) {}

  Standing run() {
    for (bool is_first = true; !is_done(); is_first = false) {
      std::vector<Task> tasks = is_first ? first_tasks() : next_tasks();
      if (tasks.empty()) break;
      parallel_for(count(tasks), threads_, [&](int index) { perform(tasks[index], is_first); });
      const Standing before = best_;
      for (Task& task : tasks) read_back(task, before);
      best_.bound = std::max(best_.bound, std::min(tree_.bound(), best_.cost));
      if (is_first && tasks[0].branch && !tasks[0].bounded.children.empty())
        best_.multipliers = tasks[0].bounded.children[0].multipliers;
      report();
    }
    logging::debug("end: cost {:.0f}, bound {:.0f}, work {:.3g}", best_.cost, best_.bound, work());
    return std::move(best_);
  }

 private:
  /// With neither a branch nor a kind, it escalates multipliers.
  struct Task {
    uint64_t seed;
    std::optional<Branch> branch{};
    std::optional<Neighbourhoods::Kind> kind{};
    Bounded bounded{};
    Finding finding{};
  };

  double work() const { return tree_work_ + local_work_; }
  bool is_done() const {
    return best_.bound >= best_.cost ||
           (best_.choice && best_.cost - best_.bound <= goal_.gap * best_.cost) || work() >= goal_.work ||
           effort_.is_out_of_time();
  }
  /// From 0 when searches of neighbourhoods are finding gains, towards 1 as they stop.
  double staleness() const { return 1 - (local_work_at_gain_ + kMinBudget) / (local_work_ + kMinBudget); }

  std::vector<Task> first_tasks() {
    std::vector<Task> tasks;
    if (std::optional<Branch> root = tree_.take(best_.cost))
      tasks.push_back({random_.next(), std::move(root)});
    if (!best_.choice || best_.cost > 2 * best_.bound) tasks.push_back({random_.next()});
    return tasks;
  }

  std::vector<Task> next_tasks() {
    const int width = effort_.deadline ? std::max(2, threads_) : 2;
    const double tree_share = best_.choice ? 0.2 + 0.7 * staleness() : 1;
    std::vector<Task> tasks;
    if (!best_.choice) tasks.push_back({random_.next()});
    if (tree_work_ <= tree_share * work() && !tree_.is_full()) {
      const int wanted = branch_work_ > 8 * kMinBudget ? width : 4 * width;
      while (count(tasks) < wanted && tree_.bound() < best_.cost)
        tasks.push_back({random_.next(), tree_.take(best_.cost)});
    }
    if (!best_.choice) return tree_.is_full() ? std::vector<Task>{} : std::move(tasks);
    // Searches of neighbourhoods fill the time that a thread would wait for the slowest branch.
    const double longest = tasks.empty() ? 0 : 1.3 * branch_work_;
    for (const auto kind : neighbourhoods_.next_kinds(width, longest, count(tasks) * branch_work_))
      tasks.push_back({random_.next(), std::nullopt, kind});
    return tasks;
  }

  void perform(Task& task, bool is_first) const {
    BoundingOptions options{limit_, best_.cost, task.seed, effort_, (goal_.work - work()) / 2};
    if (task.branch) {
      if (is_first && on_progress_) {
        options.on_progress = [&](const Bounded& so_far, double bound) {
          on_progress_(so_far.best ? Standing{so_far.best, so_far.best_cost, bound, best_.multipliers}
                                   : Standing{best_.choice, best_.cost, bound, best_.multipliers});
        };
      }
      task.bounded = bound_branch(problem_, *task.branch, options);
    } else if (task.kind) {
      Random random(task.seed);
      // The longer nothing is gained, the deeper each search goes.
      const double budget = std::max(kMinBudget, (local_work_ - local_work_at_gain_) / 50);
      task.finding = search_part(problem_, neighbourhoods_.draw(*task.kind, *best_.choice, random),
                                 best_.multipliers, budget, options);
    } else {
      task.finding = escalate_multipliers(problem_, limit_, best_.multipliers, task.seed, effort_);
    }
  }

  void offer(const Choice& choice) {
    const double cost = problem_.cost(choice);
    if (cost >= best_.cost || problem_.peak(choice) > limit_) return;
    // Tiny gains do not count, or they would starve the tree.
    if (best_.cost - cost > 1e-3 * (best_.cost - best_.bound)) local_work_at_gain_ = local_work_;
    best_.choice = choice;
    best_.cost = cost;
  }

  void read_back(Task& task, const Standing& before) {
    if (task.branch) {
      if (task.bounded.best) offer(*task.bounded.best);
      if (task.bounded.best) neighbourhoods_.remember(std::move(*task.bounded.best), random_);
      for (Branch& child : task.bounded.children) tree_.put(std::move(child));
      for (Choice& choice : task.bounded.near_misses) neighbourhoods_.remember(std::move(choice), random_);
      tree_work_ += task.bounded.work;
      branch_work_ = branch_work_ == 0 ? task.bounded.work : (3 * branch_work_ + task.bounded.work) / 4;
      return;
    }
    (task.kind ? local_work_ : tree_work_) += task.finding.work;
    const double gain = task.finding.choice ? before.cost - problem_.cost(*task.finding.choice) : 0;
    if (task.kind) neighbourhoods_.record(*task.kind, task.finding.is_complete, task.finding.work, gain);
    if (task.kind == Neighbourhoods::below_hubs) {
      for (Choice& choice : task.finding.near_misses) neighbourhoods_.remember(std::move(choice), random_);
    }
    if (!task.finding.choice) return;
    const Choice& found = *task.finding.choice;
    if (!task.kind || task.kind == Neighbourhoods::below_hubs) neighbourhoods_.remember(found, random_);
    if (task.kind && best_.cost < before.cost) {
      Choice both = *best_.choice;
      for (size_t node = 0; node < found.size(); ++node) {
        if (found[node] != (*before.choice)[node]) both[node] = found[node];
      }
      offer(both);
    }
    offer(found);
  }

  void report() {
    if (on_progress_) on_progress_(best_);
    if (work() < 1.5 * work_at_log_) return;
    work_at_log_ = work();
    logging::debug("cost {:.0f}, bound {:.0f}, {} open branches", best_.cost, best_.bound,
                   tree_.open_branches());
  }

  /// The least work for the search of one neighbourhood, about 20 ms: less would mostly go on its presolve.
  static constexpr double kMinBudget = 2e7;

  const Problem& problem_;
  double limit_;
  Goal goal_;
  const Effort& effort_;
  const std::function<void(const Standing&)>& on_progress_;
  Standing best_;
  TreeSearch tree_;
  Neighbourhoods neighbourhoods_;
  Random random_{1};
  int threads_ = std::min(effort_.threads, threads_that_fit(problem_));
  double tree_work_ = 0, local_work_ = 0, local_work_at_gain_ = 0, work_at_log_ = 0;
  double branch_work_ = 0;  ///< A running mean.
};

}  // namespace

Standing improve(const Problem& problem, double limit, Standing start, const Goal& goal, const Effort& effort,
                 const std::function<void(const Standing&)>& on_progress) {
  return Improver(problem, limit, std::move(start), goal, effort, on_progress).run();
}

}  // namespace dtplan::solver
