#include "planner/plan/formulation.h"
#include "planner/solver/min_plus.h"
#include "planner/solver/solve.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::solver;
using dtplan::test::Dice;

namespace {

Table random_table(Dice& dice, int rows, int columns, int bound) {
  return Table::filled(rows, columns, [&](int, int) { return dice.below(bound); });
}

Problem random_problem(Dice& dice, int nodes, int most_states, int edges) {
  Problem problem;
  problem.moments = 6;
  for (int node = 0; node < nodes; ++node) problem.add_node(dice.between(1, most_states));
  const auto term = [&](int row, int column) {
    const int rows = row == Term::kUnary ? 1 : problem.state_counts[row];
    return Term{row, column, problem.add_table(random_table(dice, rows, problem.state_counts[column], 100))};
  };
  for (int node = 0; node < nodes; ++node) {
    problem.costs.push_back(term(Term::kUnary, node));
    const int begin = dice.below(problem.moments);
    problem.usages.push_back({term(dice.below(3) == 0 ? dice.below(nodes) : Term::kUnary, node), begin,
                              dice.between(begin, problem.moments)});
  }
  for (int edge = 0; edge < edges; ++edge) {
    const int row = dice.below(nodes);
    problem.costs.push_back(term(row, dice.below(nodes)));
  }
  return problem;
}

/// The cost and the peak of every choice.
std::vector<std::pair<double, double>> every_outcome(const Problem& problem) {
  std::vector<std::pair<double, double>> outcomes;
  Choice choice(problem.node_count());
  for (int node = 0; node < problem.node_count();) {
    outcomes.emplace_back(problem.cost(choice), std::ranges::max(problem.profile(choice)));
    for (node = 0; node < problem.node_count() && ++choice[node] == problem.state_counts[node]; ++node)
      choice[node] = 0;
  }
  return outcomes;
}

void check_against_brute_force(const Problem& problem) {
  const auto outcomes = every_outcome(problem);
  const double least_peak = std::ranges::min(outcomes, {}, &std::pair<double, double>::second).second;
  const double free_peak = std::ranges::min(outcomes).second;
  for (const double limit :
       {kUnlimited, free_peak - 1, std::floor((least_peak + free_peak) / 2), least_peak, least_peak - 1}) {
    CAPTURE(limit);
    double best = kUnlimited;
    for (const auto& [cost, peak] : outcomes) best = peak <= limit ? std::min(best, cost) : best;
    const Solution solution = solve(problem, {limit});
    REQUIRE(solution.fits == (best != kUnlimited));
    CHECK(solution.peak == std::ranges::max(problem.profile(solution.choice)));
    if (!solution.fits) {
      CHECK(solution.peak == least_peak);
      continue;
    }
    CHECK(solution.peak <= limit);
    CHECK(problem.cost(solution.choice) == best);
    CHECK(solution.lower_bound <= best);
  }
}

/// Copies of one dense block, each tied to the next, with memory that is live from its block on.
Problem stack_of_blocks(Dice& dice, int blocks) {
  constexpr int kNodes = 5;
  constexpr int kStates = 12;
  Problem problem;
  problem.moments = blocks;
  std::vector<int> tables;
  for (int table = 0; table < 2 * kNodes; ++table) {
    const int weight = dice.between(5, 40);
    tables.push_back(problem.add_table(random_table(dice, 1, kStates, 100)));
    tables.push_back(problem.add_table(
        Table::filled(kStates, kStates, [&](int i, int j) { return weight * std::abs(i - j); })));
  }
  for (int node = 0; node < blocks * kNodes; ++node) {
    const int kind = 4 * (node % kNodes);
    problem.add_node(kStates);
    problem.costs.push_back({Term::kUnary, node, tables[kind]});
    problem.usages.push_back({{Term::kUnary, node, tables[kind + 2]}, node / kNodes, blocks});
    for (int back = 1; back <= std::min(node, 3); ++back)
      problem.costs.push_back({node - back, node, tables[kind + 1 + 2 * (back % 2)]});
  }
  return problem;
}

}  // namespace

TEST_CASE("every min-plus kernel gives the plain loop's answer") {
  Dice dice(1);
  for (int columns = 1; columns < 75; ++columns) {
    const Table table = random_table(dice, dice.between(1, 9), columns, 1000);
    const Table weights = random_table(dice, 1, table.rows(), 1000);
    std::vector<double> wanted(columns, kUnlimited);
    for (int i = 0; i < table.rows(); ++i) {
      for (int j = 0; j < columns; ++j) wanted[j] = std::min(wanted[j], weights(0, i) + table(i, j));
    }
    for (const MinPlusKernel& kernel : min_plus_kernels()) {
      std::vector<double> got(table.stride());
      kernel.run(weights.row(0), table, got.data());
      got.resize(columns);
      CHECK(got == wanted);
    }
  }
}

TEST_CASE("on small random problems the answer is brute force's") {
  for (int seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const int nodes = dice.between(1, 8);
    check_against_brute_force(random_problem(dice, nodes, 4, dice.below(3 * nodes)));
  }
}

TEST_CASE("on small random graphs the answer is brute force's") {
  const Mesh mesh = Mesh::parse("x=2");
  Cluster slow = cluster_presets().front();  // So that even a tiny op is worth sharding.
  slow.gpu.memory_gb_per_s = 0.01;
  const CostModel costs(mesh, slow);
  int checked = 0;
  for (int seed = 0; checked < 40; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Model model = test::random_model(dice, dice.between(2, 5));
    const Pins pins(model, mesh);
    SearchSpace space(model.graph, pins, costs, 1);
    const Formulation formulation(space);
    double choices = 1;
    for (const int states : formulation.problem().state_counts) choices *= states;
    if (choices > 3e4) continue;
    check_against_brute_force(formulation.problem());
    ++checked;
  }
}

TEST_CASE("on a problem too large to enumerate, the bound is close and no known choice is below it") {
  for (int seed = 0; seed < 5; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    // Many blocks, since the bound does not count the one seam between two kinds of block.
    const Problem problem = stack_of_blocks(dice, 200);
    const Solution free = solve(problem, {});
    CHECK(free.cost <= 1.001 * free.lower_bound);
    const Solution smallest = solve(problem, {0});
    REQUIRE_FALSE(smallest.fits);
    const double limit = (free.peak + smallest.peak) / 2;
    const Solution tight = solve(problem, {limit});
    REQUIRE(tight.fits);
    CHECK(tight.peak <= limit);
    CHECK(tight.lower_bound >= free.lower_bound - 1e-6 * free.cost);
    CHECK(tight.cost <= 1.05 * tight.lower_bound);
    for (int state = 0; state < problem.state_counts[0]; ++state) {
      const Choice uniform(problem.node_count(), state);
      if (std::ranges::max(problem.profile(uniform)) <= limit)
        CHECK(problem.cost(uniform) >= tight.lower_bound);
    }
    CHECK(solve(problem, {limit, {3}}).choice == tight.choice);
  }
}
