#include <fmt/format.h>

#include "planner/io/problems/iopddl_reader.h"
#include "planner/io/problems/problem_export.h"
#include "planner/solver/solve.h"
#include "tests/support/catch.h"
#include "tests/support/problems.h"

using namespace dtplan;
using namespace dtplan::solver;
using namespace dtplan::test;

namespace {

constexpr Wide kForbidden = IntegerProblem::kForbidden;

std::string decimal(Wide value) { return fmt::format("{}", value); }

IntegerProblem read(const std::string& text) {
  const ScratchFolder folder;
  return io::read_iopddl(folder.write("problem.json", text));
}

std::string error_of(const std::string& text) {
  try {
    read(text);
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

std::string with_costs(const std::string& costs, const std::string& rest = "") {
  return R"({"problem": {"nodes": {"intervals": [[0, 1]], "usages": [[1, 2]], "costs": [)" + costs + "]}" +
         rest + "}}";
}

/// `forbidden_in_8` eighths of the costs are forbidden.
IntegerProblem random_integer_problem(Dice& dice, int forbidden_in_8, Wide base) {
  IntegerProblem problem;
  const auto list = [&](int size, int forbidden, Wide least) {
    std::vector<int64_t> packed;
    for (int i = 0; i < size; ++i)
      packed.push_back(problem.lists.pack(
          least + dice.below(50) + (dice.below(8) < forbidden ? kForbidden * dice.between(1, 12) : 0)));
    return problem.lists.add(packed);
  };
  for (int nodes = dice.between(1, 7); nodes > 0; --nodes) {
    const int strategies = dice.between(1, 4);
    const int begin = dice.between(-2, 3);
    problem.nodes.push_back(
        {list(strategies, forbidden_in_8 / 2, base), list(strategies, 0, 0), begin, begin + dice.below(4)});
  }
  for (int edges = dice.below(14); edges > 0; --edges) {
    const int u = dice.below(count(problem.nodes));
    const int v = dice.below(count(problem.nodes));
    problem.edges.push_back(
        {u, v, list(problem.strategies(u) * problem.strategies(v), forbidden_in_8, base)});
  }
  if (dice.below(5) > 0) problem.usage_limit = dice.between(10, 100);
  return problem;
}

}  // namespace

TEST_CASE("small contest problems get brute force's answer, to the last digit") {
  int past_64_bits = 0;
  for (int seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Wide base = dice.among(std::array<Wide, 5>{0, 0, -30, Wide{1} << 62, kForbidden * 100});
    const IntegerProblem problem = random_integer_problem(dice, dice.among(std::array{0, 1, 4, 7}), base);
    Problem shape;
    for (int node = 0; node < count(problem.nodes); ++node) shape.add_node(problem.strategies(node));
    std::optional<Wide> best;
    Wide least_peak = kForbidden;
    for_each_choice(shape, [&](const Choice& choice) {
      least_peak = std::min(least_peak, problem.peak(choice));
      if (problem.peak(choice) <= problem.usage_limit.value_or(kForbidden))
        best = std::min(best.value_or(problem.cost(choice)), problem.cost(choice));
    });
    const IntegerSolution solution = solve(problem, {});
    REQUIRE(solution.fits == best.has_value());
    if (!best) {
      CHECK(decimal(solution.peak) == decimal(least_peak));
      continue;
    }
    CHECK(decimal(solution.cost) == decimal(*best));
    CHECK(decimal(solution.lower_bound) == decimal(*best));
    past_64_bits += *best > UINT64_MAX ? 1 : 0;
  }
  CHECK(past_64_bits > 50);
}

TEST_CASE("a search that is stopped at once still fits, and its bound holds") {
  const std::atomic<bool> stop = true;
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const IntegerProblem problem = random_integer_problem(dice, 2, 0);
    const IntegerSolution best = solve(problem, {});
    const IntegerSolution stopped = solve(problem, {1, std::nullopt, &stop});
    CHECK(stopped.fits == best.fits);
    if (best.fits) CHECK(stopped.lower_bound <= best.cost);
  }
}

TEST_CASE("an exported problem has the optimum of the planner's") {
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Problem problem = random_problem(dice, dice.between(1, 6), 4, dice.below(10));
    problem.usages.push_back({problem.usages[0].bytes, 1, 4});
    const double limit = seed % 10 == 0 ? kUnlimited : dice.between(80, 250);
    const double best = least_cost(every_outcome(problem), limit);
    IntegerProblem exported = read(io::iopddl_text(problem, limit));
    // A forbidden strategy elsewhere keeps the solver from turning the further nodes back into usages.
    const int odd_one = exported.lists.add(std::array<int64_t, 2>{0, IntegerProblem::kForbidden});
    if (seed % 2 == 1) exported.nodes.push_back({odd_one, odd_one, 0, 0});
    IntegerSolution solution = solve(exported, {});
    REQUIRE((solution.fits && solution.cost < kForbidden) == (best != kUnlimited));
    if (best == kUnlimited) continue;
    CHECK(static_cast<double>(solution.cost) == best);
    solution.choice.resize(problem.node_count());
    CHECK(problem.cost(solution.choice) == best);
    CHECK(std::ranges::max(problem.profile(solution.choice)) <= limit);
  }
}

TEST_CASE("numbers are read exactly, however they are written") {
  struct Row {
    std::string text, value;
  };
  const Row row = GENERATE(values<Row>({{"0", "0"},
                                        {"12345678", "12345678"},
                                        {"1234567890123456", "1234567890123456"},
                                        {"9223372036854775808", "9223372036854775808"},
                                        {"123456789012345678901234567890", "123456789012345678901234567890"},
                                        {"-7", "-7"},
                                        {"1024.0", "1024"},
                                        {"1e+18", "1000000000000000000"},
                                        {"2.5E3", "2500"},
                                        {"100e-2", "1"},
                                        {"/* a note */ 5 // and\n", "5"}}));
  CAPTURE(row.text);
  const IntegerProblem problem = read(with_costs("[1, " + row.text + ",]"));
  CHECK(decimal(problem.cost({1})) == row.value);
}

TEST_CASE("a number that lies across two reads is whole") {
  for (int padding = (1 << 18) - 180; padding < (1 << 18) - 60; padding += 7) {
    const IntegerProblem problem =
        read(std::string(padding, ' ') + with_costs("[1234567890123456789, 9876543210.0]"));
    CHECK(decimal(problem.cost({0})) == "1234567890123456789");
    CHECK(decimal(problem.cost({1})) == "9876543210");
  }
}

TEST_CASE("a bad problem is refused with its place and cause") {
  struct Row {
    std::string text, message;
  };
  const Row row = GENERATE(values<Row>({
      {"", "expected an object, but the text ends"},
      {"{}", "not an IOPDDL problem"},
      {"{\n\n  \"problem\": [", "line 3, column 14: expected an object, not '['"},
      {with_costs("[1, 2]").substr(0, 70), "the text ends"},
      {with_costs("[1, 2]") + "]", "expected the end of the text"},
      {with_costs("[1, 2.5]"), "2.5 is not a whole number"},
      {with_costs("[1, 1e40]"), "more than 30 digits"},
      {with_costs("[1, \"2\"]"), "expected a whole number, not '\"'"},
      {with_costs("[1 2]"), "expected ',' or ']'"},
      {with_costs("[]"), "problem.nodes.costs[0] is empty"},
      {with_costs("[1]"), "problem.nodes.usages[0] has 2 entries, but the node has 1 costs"},
      {with_costs("[1, 2], [3]"), "1 intervals, 2 costs and 1 usages"},
      {with_costs("[1, 2]", R"(, "usage_limt": 5)"), "did you mean 'usage_limit'"},
      {with_costs("[1, 2]", R"(, "usage_limit": 5, "usage_limit": 6)"), "given twice"},
      {with_costs("[1, 2]", R"(, "usage_limit": -5)"), "usage_limit is negative"},
      {with_costs("[1, 2]", R"(, "edges": {"nodes": [[0, 1]], "costs": [[0]]})"), "nodes[0] names node 1"},
      {with_costs("[1, 2]", R"(, "edges": {"nodes": [[0, 0]], "costs": [[0]]})"), "need 2 x 2"},
      {with_costs("[1, 2]", R"(, "edges": {"nodes": [[0, 0, 0]], "costs": [[0]]})"),
       "an edge joins two nodes"},
      {with_costs("[1, 2]", R"(, "name": )" + std::string(300, '[')), "nested more than 256"},
  }));
  const std::string error = error_of(row.text);
  CAPTURE(row.text, error);
  CHECK(error.find("problem.json: ") != std::string::npos);
  CHECK(error.find(row.message) != std::string::npos);
}
