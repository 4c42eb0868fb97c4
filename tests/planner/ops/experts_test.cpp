#include "tests/support/experts.h"

#include "runtime/check/gradient_check.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/cpu/ranks.h"
#include "runtime/host/elements.h"
#include "tests/support/catch.h"

using namespace dtplan;
using namespace dtplan::runtime;
using namespace dtplan::test;

namespace {

RunReport run_on(const PlannedProgram& planned, bool symmetric, const NamedArrays& given = {}) {
  const std::vector<Array> inputs = gather_inputs(planned.plan, given, {}, 0);
  const auto run = [&](const Observer& observer) {
    return cpu::run_on_threads(planned.program, inputs, 0, observer, {.symmetric = symmetric});
  };
  return prove(planned.program, inputs, {}, 0, {run});
}

Model exchange_of(const std::string& op, const std::string& splits) {
  return model_from(fmt::format(R"json({{"format": "dtplan.graph/1",
    "inputs": [{{"name": "x", "shape": [2, 4, 3], "dtype": "float32", "placement": ["S(0)"]}},
               {{"name": "splits", "shape": [2, 2], "dtype": "int64", "placement": ["S(0)"]}}],
    "ops": [{{"op": "{}", "inputs": {{"input": "x", "{}": "splits"}}, "attrs": {{"out_rows": 5}}, "outputs": ["y", "table"]}}],
    "outputs": [{{"name": "y", "placement": ["S(0)"]}}]}})json",
                                op, splits));
}

}  // namespace

TEST_CASE("the planner gives the example's experts to ranks, and routes the tokens to them") {
  const PlannedProgram planned = plan_on(example_model("moe.json"), "ep=4");
  CHECK(routes_of(planned) == std::vector<std::string>{"moe.dispatch.default ep", "moe.combine.default ep"});
  const RunReport report = run_on(planned, true);
  CAPTURE(report.failures);
  CHECK(report.ok());
  const std::vector<int64_t> load = numbers_of<int64_t>(report.outputs.at("load"));
  CHECK(load[0] > 3 * load[6]);
  CHECK(load[6] > 0);
  CHECK(load[7] == 0);
  CHECK(report.bytes_moved == Approx(planned.plan.summary.comm_bytes).epsilon(0.05));
}

TEST_CASE("routing is not chosen where it costs more than it saves") {
  CHECK(routes_of(plan_on(expert_layer(1, 8, 4, 4, ""), "ep=4")).empty());
}

TEST_CASE("routed tokens and their gradients are the unsharded ones, on either transport") {
  const RoutedLayer row = GENERATE(from_range(routed_layers()));
  const PlannedProgram planned = row.plan();
  CAPTURE(row.why, routes_of(planned));
  CHECK(count(routes_of(planned)) >= 4);
  for (const bool symmetric : {false, true}) {
    RunReport report = run_on(planned, symmetric);
    if (symmetric) check_gradients(planned.program, gather_inputs(planned.plan, {}, {}, 0), 0, report);
    CAPTURE(symmetric, report.failures);
    CHECK(report.ok());
  }
}

TEST_CASE("random plans of a layer are right, with uneven and empty shares of the experts") {
  int routed = 0;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const PlannedProgram planned = random_layer_plan(seed);
    const RunReport report = run_on(planned, seed % 2 == 0);
    CAPTURE(seed, report.failures);
    CHECK(report.ok());
    routed += count(routes_of(planned));
  }
  CHECK(routed > 30);
}

TEST_CASE("splits that do not fit, and experts that do not exist, are errors that name the op") {
  const auto splits = GENERATE(
      values<std::vector<int64_t>>({{3, 1, 3, 0}, {2, 3, 0, 0}, {1, -1, 0, 0}, {1, INT64_MAX, 0, 0}}));
  const NamedArrays given = {{"x", array_of({{2, 4, 3}, DType::float32}, std::vector<double>(24, 1))},
                             {"splits", array_of({{2, 2}, DType::int64}, splits)}};
  CHECK_THROWS_WITH(
      run_on(plan_on(exchange_of("symmetric.all_to_all_vdev", "in_splits"), "x=2"), true, given),
      says("symmetric.all_to_all_vdev") && says("out of range"));
  CHECK_THROWS_WITH(exchange_of("symmetric.all_to_all_vdev_2d_offset", "in_splits_offsets"),
                    says("the splits must be int64[2, 2, 2]"));
  const NamedArrays chosen = {{"chosen", array_of<int64_t>({{1, 2, 2}, DType::int64}, {0, 1, 2, 0})}};
  CHECK_THROWS_WITH(run_on(plan_on(expert_layer(1, 2, 2, 2, ""), "x=2"), false, chosen),
                    says("moe.dispatch") && says("index 2 is out of range for a dim of size 2"));
}
