#include "planner/solver/iopddl/integer_problem.h"

#include <array>
#include <cmath>
#include <utility>

#include "planner/solver/solve.h"

namespace dtplan::solver {
namespace {

constexpr Wide kForbidden = IntegerProblem::kForbidden;
constexpr double kLargestExact = 0x1p53;

/// The problem in doubles. Each table loses its least entry, and each 10^18 in what is left shrinks to just
/// more than all the ordinary costs together. That keeps the order of the choices, and keeps small costs from
/// being rounded away beside large ones.
class Narrowing {
 public:
  explicit Narrowing(const IntegerProblem& exact) : exact_(exact) {
    Wide ordinary = 0;
    const auto measure = [&](int list) {
      const Range& range = range_of(list);
      offset_ += range.least.forbidden * kForbidden + range.least.ordinary;
      ordinary += range.max_ordinary - range.least.ordinary;
    };
    for (const IntegerProblem::Node& node : exact.nodes) measure(node.costs);
    for (const IntegerProblem::Edge& edge : exact.edges) measure(edge.costs);
    if (offset_ >= 0 &&
        offset_ < static_cast<Wide>(kLargestExact) / 8) {  // So that a gap is a share of the true cost.
      problem.constant = static_cast<double>(offset_);
      ordinary += std::exchange(offset_, 0);
    }
    while (unit_ <= ordinary) unit_ *= 2;
    unit_ = std::min(unit_, kForbidden);
    // Ordinary costs that are themselves near 10^18 leave no line between them and the forbidden ones.
    problem.prohibitive = ordinary < unit_ ? static_cast<double>(unit_) : std::numeric_limits<double>::max();

    for (int node = 0; node < count(exact.nodes); ++node) {
      problem.add_node(exact.strategies(node));
      problem.costs.push_back({Term::kUnary, node, cost_table(exact.nodes[node].costs, 1)});
    }
    for (const IntegerProblem::Edge& edge : exact.edges)
      problem.costs.push_back({edge.u, edge.v, cost_table(edge.costs, exact.strategies(edge.u))});
    if (exact.usage_limit) add_usages(*exact.usage_limit);
  }

  /// A bound on the exact costs, from one on the narrowed costs.
  Wide widen(double bound) const {
    // Sums of whole doubles are exact only up to 2^53.
    if (bound >= kLargestExact) bound *= 1 - 1e-15 * static_cast<double>(problem.costs.size() + 1);
    const auto whole = static_cast<Wide>(std::ceil(std::clamp(bound, 0.0, 1e37)));
    return offset_ + whole / unit_ * kForbidden + whole % unit_;
  }

  Problem problem;
  double limit = kUnlimited;

 private:
  /// A cost as the nearest multiple of 10^18, and the rest.
  struct Parts {
    Wide forbidden, ordinary;
  };
  static Parts split(Wide value) {
    constexpr Wide kHalf = kForbidden / 2;
    const Wide raised = value + kHalf;
    // The common cases need no 128-bit division.
    Wide times = raised >= 0 && raised < 2 * kForbidden ? Wide{raised >= kForbidden} : raised / kForbidden;
    if (raised < times * kForbidden) --times;
    return {times, value - times * kForbidden};
  }

  struct Range {
    Parts least;
    Wide max_ordinary;
  };
  const Range& range_of(int list) {
    return memoized(ranges_, list, [&] {
      const Parts first = split(exact_.lists.at(list, 0));
      Range range{first, first.ordinary};
      for (size_t i = 1; i < exact_.lists.size(list); ++i) {
        const auto [forbidden, ordinary] = split(exact_.lists.at(list, i));
        range = {{std::min(range.least.forbidden, forbidden), std::min(range.least.ordinary, ordinary)},
                 std::max(range.max_ordinary, ordinary)};
      }
      return range;
    });
  }

  int cost_table(int list, int rows) {
    return memoized(cost_tables_, {list, rows}, [&] {
      const Parts least = range_of(list).least;
      const int columns = static_cast<int>(exact_.lists.size(list) / rows);
      return problem.add_table(Table::filled(rows, columns, [&](int i, int j) {
        const auto [forbidden, ordinary] = split(exact_.lists.at(list, static_cast<size_t>(i) * columns + j));
        const Wide cost = (forbidden - least.forbidden) * unit_ + ordinary - least.ordinary;
        return cost <= INT64_MAX ? static_cast<double>(static_cast<int64_t>(cost))
                                 : static_cast<double>(cost);
      }));
    });
  }

  void add_usages(Wide usage_limit) {
    std::vector<int64_t> starts;
    for (const IntegerProblem::Node& node : exact_.nodes) starts.push_back(node.begin);
    std::ranges::sort(starts);
    starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
    const auto time_step = [&](int64_t time) {
      return static_cast<int>(std::ranges::lower_bound(starts, time) - starts.begin());
    };
    problem.time_steps = std::max(1, count(starts));
    // Any usage past the limit is as bad as any other.
    const Wide ceiling = std::max<Wide>(usage_limit + 1, Wide{1} << 40);
    HashMap<int, int> tables;
    Choice largest;
    for (int index = 0; index < count(exact_.nodes); ++index) {
      const IntegerProblem::Node& node = exact_.nodes[index];
      const int table = memoized(tables, node.usages, [&] {
        return problem.add_table(Table::filled(1, exact_.strategies(index), [&](int, int state) {
          return std::min(exact_.lists.at(node.usages, state), ceiling);
        }));
      });
      const double* bytes = problem.tables[table].row(0);
      largest.push_back(static_cast<int>(std::max_element(bytes, bytes + exact_.strategies(index)) - bytes));
      if (node.begin < node.end)
        problem.usages.push_back({{Term::kUnary, index, table}, time_step(node.begin), time_step(node.end)});
    }
    if (exact_.peak(largest) <= usage_limit) return;
    if (problem.peak(largest) >= kLargestExact)
      throw InputError("the usages can add up to more than 2^53, the limit; give them in a larger unit");
    limit = static_cast<double>(usage_limit);
  }

  const IntegerProblem& exact_;
  Wide offset_ = 0;
  Wide unit_ = 1;
  HashMap<int, Range> ranges_;
  HashMap<std::array<int, 2>, int> cost_tables_;
};

}  // namespace

Wide IntegerProblem::cost(const Choice& choice) const {
  Wide total = 0;
  for (int node = 0; node < count(nodes); ++node) total += lists.at(nodes[node].costs, choice[node]);
  for (const Edge& edge : edges)
    total += lists.at(edge.costs, static_cast<size_t>(choice[edge.u]) * strategies(edge.v) + choice[edge.v]);
  return total;
}

Wide IntegerProblem::peak(const Choice& choice) const {
  std::vector<std::pair<int64_t, Wide>> changes;
  for (int index = 0; index < count(nodes); ++index) {
    const Node& node = nodes[index];
    if (node.begin >= node.end) continue;
    changes.emplace_back(node.begin, lists.at(node.usages, choice[index]));
    changes.emplace_back(node.end, -changes.back().second);
  }
  std::ranges::sort(changes);  // At one time, what is freed comes first.
  Wide in_use = 0;
  Wide most = 0;
  for (const auto& change : changes) most = std::max(most, in_use += change.second);
  return most;
}

IntegerSolution solve(const IntegerProblem& problem, const Effort& effort, double gap,
                      const std::function<void(std::optional<Wide>, Wide)>& on_progress) {
  const Narrowing narrowing(problem);
  SolveOptions options{narrowing.limit, effort};
  // About six seconds of one core.
  constexpr double kWorkWithoutDeadline = 6e9;
  options.goal = {gap, effort.deadline ? kUnlimited : kWorkWithoutDeadline};
  if (on_progress) {
    options.on_progress = [&](const Solution& best) {
      on_progress(best.fits ? std::optional(narrowing.widen(best.cost)) : std::nullopt,
                  narrowing.widen(best.lower_bound));
    };
  }
  Solution found = solve(narrowing.problem, options);
  IntegerSolution solution{std::move(found.choice)};
  solution.cost = problem.cost(solution.choice);
  solution.peak = problem.peak(solution.choice);
  solution.fits = !problem.usage_limit || solution.peak <= *problem.usage_limit;
  solution.lower_bound = narrowing.widen(found.lower_bound);
  if (solution.fits) solution.lower_bound = std::min(solution.lower_bound, solution.cost);
  return solution;
}

}  // namespace dtplan::solver
