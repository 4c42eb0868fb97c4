#include <algorithm>

#include "planner/passes/backward.h"
#include "runtime/comparison.h"
#include "runtime/cpu/elements.h"
#include "runtime/cpu/ranks.h"
#include "runtime/gradient_check.h"
#include "runtime/inputs.h"
#include "runtime/proof.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::runtime;
using namespace dtplan::test;

namespace {

/// The op that each routed all-to-all is in, and its axes.
std::vector<std::string> routes_of(const PlannedProgram& planned) {
  const auto& [plan, program] = planned;
  std::vector<std::string> routes;
  for (int index = 0; index < count(program.commands); ++index) {
    for (const Program::Collective& collective : program.commands[index].collectives) {
      if (!collective.is_routed) continue;
      routes.push_back(
          plan.graph().nodes[plan.instructions[index].as<Instruction::Op>()->node].operation->name);
      for (const std::string& axis : plan.mesh.names(collective.move.axes)) routes.back() += " " + axis;
    }
  }
  return routes;
}

RunReport run_on(const PlannedProgram& planned, bool symmetric, const NamedArrays& given = {}) {
  const std::vector<Array> inputs = gather_inputs(planned.plan, given, {}, 0);
  const auto run = [&](const Observer& observer) {
    return cpu::run_on_threads(planned.plan, planned.program, inputs, 0, observer, {.symmetric = symmetric});
  };
  return prove(planned.plan, planned.program, inputs, {}, 0, {run});
}

/// A layer and its loss, whose tokens and bins are pinned where they are given.
Model layer(int groups, int tokens, int experts, int capacity, const std::string& placement, int width = 3,
            int choices = 2) {
  const std::string pin = placement.empty() ? "" : R"(, "placement": )" + placement;
  return model_from(fmt::format(R"json({{"format": "dtplan.graph/1",
    "inputs": [{{"name": "x", "shape": [{0}, {1}, {5}], "dtype": "float64", "kind": "parameter" {4}}},
               {{"name": "chosen", "shape": [{0}, {1}, {6}], "dtype": "int64" {4}}},
               {{"name": "shares", "shape": [{0}, {1}, {6}], "dtype": "float64", "kind": "parameter" {4}}},
               {{"name": "w", "shape": [{2}, {5}, {5}], "dtype": "float64", "kind": "parameter"}}],
    "ops": [{{"op": "moe.dispatch", "inputs": {{"self": "x", "indices": "chosen"}},
             "attrs": {{"num_experts": {2}, "capacity": {3}}}, "outputs": ["rows", "load"]}},
            {{"op": "matmul", "inputs": {{"self": "rows", "other": "w"}}, "outputs": ["hidden"]}},
            {{"op": "tanh", "inputs": {{"self": "hidden"}}, "outputs": ["answers"]}},
            {{"op": "moe.combine", "inputs": {{"self": "answers", "indices": "chosen", "weights": "shares"}},
             "outputs": ["y"]}},
            {{"op": "mean", "inputs": {{"self": "y"}}, "outputs": ["loss"]}}],
    "outputs": [{{"name": "loss"}}, {{"name": "y" {4}}}, {{"name": "rows" {4}}}]}})json",
                                groups, tokens, experts, capacity, pin, width, choices));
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
  const std::vector<int64_t> load = cpu::numbers_of<int64_t>(report.outputs.at("load"));
  CHECK(load[0] > 3 * load[6]);
  CHECK(load[6] > 0);
  CHECK(load[7] == 0);
  CHECK(report.bytes_moved == Approx(planned.plan.summary.comm_bytes).epsilon(0.05));
}

TEST_CASE("routing is not chosen where it costs more than it saves") {
  CHECK(routes_of(plan_on(layer(1, 8, 4, 4, ""), "ep=4")).empty());
}

TEST_CASE("routed tokens and their gradients are the unsharded ones, on either transport") {
  struct Row {
    std::string why, mesh, placement;
    int groups, tokens, choices, experts, capacity;
  };
  const Row row = GENERATE(values<Row>({
      {"an expert a rank", "ep=4", R"j(["S(1)"])j", 1, 64, 2, 4, 64},
      {"several, and tokens are dropped", "ep=2", R"j(["S(1)"])j", 1, 256, 1, 8, 32},
      {"within each data-parallel group", "dp=2,ep=3", R"j(["S(0)", "S(1)"])j", 3, 96, 1, 6, 20},
      {"over two axes", "a=2,b=2", R"j(["S(1)", "S(1)"])j", 2, 128, 2, 8, 40},
      {"more bins than the kernels take", "ep=2", R"j(["S(1)"])j", 66, 32, 1, 8, 5},
  }));
  CAPTURE(row.why);
  Model model = layer(row.groups, row.tokens, row.experts, row.capacity, row.placement, 24, row.choices);
  model.graph = with_backward_pass(model.graph, model.rules.registry);
  // A slow network makes routing pay at these sizes.
  PlanOptions options;
  for (NetworkLevel& level : options.cluster.levels) level.gb_per_s = 1e-2;
  const PlannedProgram planned = make_plan(model, Mesh::parse(row.mesh), options);
  CAPTURE(routes_of(planned));
  CHECK(count(routes_of(planned)) >= 4);
  for (const bool symmetric : {false, true}) {
    RunReport report = run_on(planned, symmetric);
    if (symmetric) check_gradients(planned.plan, gather_inputs(planned.plan, {}, {}, 0), 0, report);
    CAPTURE(symmetric, report.failures);
    CHECK(report.ok());
  }
}

TEST_CASE("random plans of a layer are right, with uneven and empty shares of the experts") {
  int routed = 0;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const int experts = dice.between(2, 8);
    Model model = layer(dice.between(1, 3), experts * dice.between(1, 3), experts, dice.between(0, 6), "");
    model.graph = with_backward_pass(model.graph, model.rules.registry);
    const PlannedProgram planned = plan_on(
        model, dice.among(std::vector<std::string>{"x=3", "x=5", "x=2,y=2", "x=3,y=2"}), "random", seed);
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
  const NamedArrays given = {{"x", cpu::array_of({{2, 4, 3}, DType::float32}, std::vector<double>(24, 1))},
                             {"splits", cpu::array_of({{2, 2}, DType::int64}, splits)}};
  CHECK_THROWS_WITH(
      run_on(plan_on(exchange_of("symmetric.all_to_all_vdev", "in_splits"), "x=2"), true, given),
      says("symmetric.all_to_all_vdev") && says("out of range"));
  CHECK_THROWS_WITH(exchange_of("symmetric.all_to_all_vdev_2d_offset", "in_splits_offsets"),
                    says("the splits must be int64[2, 2, 2]"));
  const NamedArrays chosen = {{"chosen", cpu::array_of<int64_t>({{1, 2, 2}, DType::int64}, {0, 1, 2, 0})}};
  CHECK_THROWS_WITH(run_on(plan_on(layer(1, 2, 2, 2, ""), "x=2"), false, chosen),
                    says("moe.dispatch") && says("index 2 is out of range for a dim of size 2"));
}
