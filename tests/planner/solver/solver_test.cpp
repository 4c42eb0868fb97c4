#include "planner/solver/branch_and_bound/improvement.h"
#include "planner/solver/branch_and_bound/normal_form.h"
#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/branch_and_bound/relaxation.h"
#include "planner/solver/core/min_plus.h"
#include "planner/solver/solve.h"
#include "tests/support/catch.h"
#include "tests/support/problems.h"

using namespace dtplan;
using namespace dtplan::solver;
using namespace dtplan::test;

namespace {

void check_against_brute_force(const Problem& problem) {
  const auto outcomes = every_outcome(problem);
  const double least_peak = test::least_peak(outcomes);
  const double free_peak = std::ranges::min(outcomes).second;
  for (const double limit :
       {kUnlimited, free_peak - 1, std::floor((least_peak + free_peak) / 2), least_peak, least_peak - 1}) {
    CAPTURE(limit);
    const double best = least_cost(outcomes, limit);
    const Solution solution = solve(problem, {limit});
    REQUIRE(solution.fits == (best != kUnlimited));
    CHECK(solution.peak == std::ranges::max(problem.profile(solution.choice)));
    if (!solution.fits) {
      CHECK(solution.peak == least_peak);
      continue;
    }
    CHECK(solution.peak <= limit);
    CHECK(problem.cost(solution.choice) == best);
    CHECK(solution.lower_bound == best);
  }
}

/// Copies of one dense block, each tied to the next, with memory that is live from its block on.
Problem stack_of_blocks(Dice& dice, int blocks) {
  constexpr int kNodes = 5;
  constexpr int kStates = 12;
  Problem problem;
  problem.time_steps = blocks;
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
  Cluster slow = default_cluster();  // So that even a tiny op is worth sharding.
  slow.gpu.memory_gb_per_s = 0.01;
  int checked = 0;
  PlanOptions options{slow};
  options.on_problem = [&](const Problem& problem, double /*limit*/) {
    double choices = 1;
    for (const int states : problem.state_counts) choices *= states;
    if (choices > 3e4) return;
    check_against_brute_force(problem);
    ++checked;
  };
  for (int seed = 0; seed < 1000 && checked < 40; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    make_plan(random_model(dice, dice.between(2, 5)), mesh, options);
  }
  CHECK(checked == 40);
}

TEST_CASE("the presolve keeps the optimum, and prices its choices as the whole problem does") {
  int shrunk = 0;
  for (int seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Problem problem = random_problem(dice, dice.between(2, 7), 4, dice.below(10));
    prohibit_some_pairs(dice, problem);
    const double limit = dice.between(80, 250);
    const double best = least_cost(every_outcome(problem), limit);
    double work = 0;
    const auto presolved =
        presolve(problem, Substitution::keeping(problem.all_states()), limit, kUnlimited, {}, work);
    const double smaller_best = presolved ? least_cost(every_outcome(presolved->problem), limit) : kUnlimited;
    REQUIRE(std::min(smaller_best, problem.prohibitive) == std::min(best, problem.prohibitive));
    if (!presolved) continue;
    const Problem& smaller = presolved->problem;
    shrunk += smaller.node_count() > 0 && smaller.node_count() < problem.node_count() ? 1 : 0;
    const Choice choice = random_states(dice, smaller);
    const Choice whole = presolved->expand(choice);
    CHECK(std::min(smaller.cost(choice), problem.prohibitive) ==
          std::min(problem.cost(whole), problem.prohibitive));
    CHECK((std::ranges::max(smaller.profile(choice)) <= limit) ==
          (std::ranges::max(problem.profile(whole)) <= limit));
    CHECK(presolved->project(whole) == choice);
  }
  CHECK(shrunk > 30);
}

TEST_CASE("at any prices, no choice that fits costs less than the bound of any of its states") {
  for (int seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Problem whole = random_problem(dice, 7, 4, 18);
    const double limit = dice.between(150, 300);
    const Problem problem = substitute(whole, Substitution::keeping(whole.all_states()), limit);
    Relaxation relaxation(problem, limit, seed);
    for (int round = 0; round < 3; ++round) {
      relaxation.set_multipliers({{dice.below(problem.time_steps)}, {dice.below(20) / 10.0}});
      relaxation.descend(kUnlimited, round == 0 ? 100 : 0.001, {});
      double closest = kUnlimited;
      for_each_choice(problem, [&](const Choice& choice) {
        if (std::ranges::max(problem.profile(choice)) > limit) return;
        double bound = relaxation.bound();
        for (int node = 0; node < problem.node_count(); ++node)
          bound = std::max(bound, relaxation.bound_with(node, choice[node]));
        closest = std::min(closest, problem.cost(choice) - bound);
      });
      CHECK(closest >= -1e-6);
    }
  }
}

TEST_CASE("whenever branch and bound is stopped, the optimum lies between its bound and its cost") {
  int left_open = 0;
  for (int seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Problem whole = random_problem(dice, 10, 4, 40);
    const auto outcomes = every_outcome(whole);
    const double limit = std::floor((std::ranges::min(outcomes).second + least_peak(outcomes)) / 2);
    const double best = least_cost(outcomes, limit);
    const Problem problem = substitute(whole, Substitution::keeping(whole.all_states()), limit);
    const Standing end =
        improve(problem, limit, {std::nullopt, 1e6, 0, {}}, {0, kUnlimited}, {}, [&](const Standing& now) {
          CHECK(now.bound <= best);
          CHECK(now.cost >= best);
          left_open += now.bound < best ? 1 : 0;
        });
    CHECK(end.cost == best);
    CHECK(end.bound == best);
  }
  CHECK(left_open > 40);
}

TEST_CASE("a hard problem gets the same answer on any number of threads") {
  Dice dice(3);
  const Problem problem = random_problem(dice, 150, 6, 500);
  SolveOptions options{0.9 * solve(problem, {}).peak};
  options.goal.work = 0;
  const Solution quick = solve(problem, options);
  options.goal.work = 3e8;
  const Solution deep = solve(problem, options);
  REQUIRE(deep.fits);
  CHECK(deep.cost < quick.cost);
  CHECK(deep.lower_bound < deep.cost);
  options.effort.threads = 5;
  const Solution threaded = solve(problem, options);
  CHECK(threaded.choice == deep.choice);
  CHECK(threaded.lower_bound == deep.lower_bound);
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
