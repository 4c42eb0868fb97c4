#include "planner/plan/overlap/overlap.h"

#include "planner/problem/solving.h"
#include "planner/search/searches.h"
#include "planner/search/step_planner.h"
#include "tests/support/catch.h"
#include "tests/support/listings.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

/// Each collective stands where its result is needed.
Program in_order(const std::string& strategy, const Recipe& recipe) {
  const PlanOptions options;
  const StepPlanner planner(make_step(three_layers(), recipe), Mesh::parse("dp=4"), options);
  const Formulation& formulation = planner.formulation();
  const solver::Solution solution = solve_within(formulation, states_for(formulation, strategy, 0), {});
  return lower(read_back(formulation, solution.choice, planner.setting()));
}

Program overlapped(const Program& program, std::optional<int64_t> memory_limit = {}) {
  return overlap_communication(program, CostModel(program.mesh, program.cluster), memory_limit)
      .value_or(program);
}

}  // namespace

TEST_CASE("weights are gathered ahead, and gradients are reduced behind compute") {
  const auto [name, strategy, recipe] = GENERATE(table<std::string, std::string, Recipe>({
      {"fsdp", "fsdp", Recipe{}},
      {"ddp", "ddp", Recipe{}},
      {"zero1_microbatches", "zero1", Recipe{.optimizer = Optimizer::adamw, .microbatches = 2}},
  }));
  const Program before = in_order(strategy, recipe);
  const Program after = overlapped(before);
  check_listing("tests/planner/plan/listings/" + name + ".txt",
                "# before\n" + listing(before) + "\n# after\n" + listing(after));
  CHECK(after.summary.step_time < before.summary.step_time);
}

TEST_CASE("overlap keeps to the memory limit") {
  const Program before = in_order("fsdp", {});
  const int64_t peak = before.summary.peak_memory_bytes;
  REQUIRE(overlapped(before).summary.peak_memory_bytes > peak);
  CHECK(overlapped(before, peak).summary.peak_memory_bytes <= peak);
}
