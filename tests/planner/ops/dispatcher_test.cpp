#include <cmath>
#include <numeric>

#include "app/output/plan_results.h"
#include "planner/base/text.h"
#include "planner/io/plans/plan_json.h"
#include "planner/plan/verify.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/host/elements.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

using Numbers = std::vector<double>;

/// A graph of one float32 input x, which is 0, 1, 2, ... when it is run.
Model graph_of(const std::string& shape, const std::string& placement, const std::string& ops,
               const std::string& outputs) {
  return model_from(fmt::format(
      R"({{"inputs": [{{"name": "x", "shape": {}, "dtype": "float32", "placement": "{}"}}], "ops": [{}], "outputs": [{}]}})",
      shape, placement, ops, outputs));
}

/// Runs the plan as it reads back from its file.
std::map<std::string, Numbers> outputs_of(const PlannedProgram& planned, uint64_t seed = 0) {
  const Plan plan = io::plan_from_json(io::Field(io::parse_json(io::plan_to_json(planned.plan, "", 1))));
  const TensorType& type = plan.graph().tensors[0].type;
  Numbers counting(element_count(type.shape));
  std::iota(counting.begin(), counting.end(), 0);
  const RunReport report = runtime::prove(verify(plan), {runtime::array_of(type, counting)}, {}, seed);
  CAPTURE(report.failures);
  CHECK(report.ok());
  std::map<std::string, Numbers> outputs;
  for (const auto& [name, array] : report.outputs) outputs[name] = runtime::numbers_of<double>(array);
  return outputs;
}

PlannedProgram plan_explicitly(const Model& model) {
  PlanOptions options;
  options.is_explicit = true;
  return make_plan(model, Mesh::parse("x=2"), options);
}

}  // namespace

TEST_CASE("a write through a view is seen by the base and by other views") {
  const Model model = graph_of("[2, 3]", "S(1)", R"(
    {"op": "t", "inputs": {"self": "x"}, "outputs": ["xt"]},
    {"op": "clone", "inputs": {"self": "x"}, "outputs": ["before"]},
    {"op": "reshape", "inputs": {"self": "xt"}, "attrs": {"shape": [6]}, "outputs": ["copied"]},
    {"op": "view", "inputs": {"self": "x"}, "attrs": {"size": [6]}, "outputs": ["flat"]},
    {"op": "select", "inputs": {"self": "xt"}, "attrs": {"dim": 0, "index": 1}, "outputs": ["column"]},
    {"op": "add_", "inputs": {"self": "column"}, "attrs": {"other": 10}, "outputs": ["once"]},
    {"op": "neg_", "inputs": {"self": "once"}, "outputs": ["twice"]},
    {"op": "diagonal", "inputs": {"self": "x"}, "attrs": {"offset": 2}, "outputs": ["corner"]},
    {"op": "zero_", "inputs": {"self": "corner"}, "outputs": ["zeroed"]})",
                               R"("x", "flat", "column", "before", "copied")");
  for (const char* strategy : {"auto", "random", "eager"}) {
    const PlannedProgram planned = plan_on(model, "x=2", strategy);
    auto outputs = outputs_of(planned);
    CHECK(outputs["x"] == Numbers{0, -11, 0, 3, -14, 5});
    CHECK(outputs["flat"] == outputs["x"]);
    CHECK(outputs["column"] == Numbers{-11, -14});
    CHECK(outputs["before"] == Numbers{0, 1, 2, 3, 4, 5});
    CHECK(outputs["copied"] == Numbers{0, 3, 1, 4, 2, 5});
    CHECK(planned.plan.output_text(0) == PlacementText{"S(1)"});
  }
}

TEST_CASE("an in-place or out= result keeps its target's placement") {
  for (
      const char* op :
      {R"({"op": "clamp_", "inputs": {"self": "x"}, "attrs": {"min": 2}, "outputs": ["y"]})",
       R"({"op": "clamp.out", "inputs": {"self": "x", "out": "x"}, "attrs": {"min": 2}, "outputs": ["y"]})"}) {
    const PlannedProgram planned = plan_on(graph_of("[4]", "P(sum)", op, R"("y")"), "x=2");
    CHECK(planned.plan.output_text(0) == PlacementText{"P(sum)"});
    CHECK(outputs_of(planned)["y"] == Numbers{2, 2, 2, 3});
  }
  CHECK_THROWS_WITH(
      graph_of("[1]", "R",
               R"({"op": "expand", "inputs": {"self": "x"}, "attrs": {"size": [3]}, "outputs": ["e"]},
    {"op": "neg_", "inputs": {"self": "e"}, "outputs": ["y"]})",
               R"("y")"),
      says("writes to an expanded tensor"));
}

TEST_CASE("weight norm counts a dim below -1 from the end") {
  const auto normalized = [](int dim) {
    const std::string op =
        R"({"op": "_weight_norm", "inputs": {"v": "x"}, "outputs": ["y"], "attrs": {"g": 1, "dim": )" +
        std::to_string(dim) + "}}";
    return outputs_of(plan_on(graph_of("[2, 3]", "R", op, R"("y")"), "x=1"))["y"];
  };
  CHECK(normalized(-2) == normalized(0));
  CHECK(normalized(-1) != normalized(1));
}

TEST_CASE("a number in a tensor's place is neither written to nor viewed") {
  const auto on_number = [](const std::string& op, const std::string& more = "") {
    return graph_of("[1]", "R",
                    R"({"outputs": ["y"], "op": ")" + op + R"(", "attrs": {"self": 0.5)" + more + "}}",
                    R"("y")");
  };
  CHECK_THROWS_WITH(on_number("bernoulli_"), says("an argument that it writes to is a number"));
  CHECK_THROWS_WITH(on_number("linalg_eigh"), says("none of its arguments is a tensor"));
  const Model viewed = on_number("view.dtype", R"(, "dtype": "int64")");
  CHECK_FALSE(viewed.graph.nodes[0].operation->aliases_input);
}

TEST_CASE("dims of size 1 may be pinned to shards") {
  const Model model = graph_of(
      "[1, 1, 2]", "S(0),S(1)",
      R"({"op": "select", "inputs": {"self": "x"}, "attrs": {"dim": 2, "index": 1}, "outputs": ["y"]})",
      R"("y")");
  for (int seed = 0; seed < 20; ++seed)
    CHECK(outputs_of(plan_on(model, "x=2,y=2", "random", seed))["y"] == Numbers{1});
}

TEST_CASE("random ops give the same values on every mesh for one seed") {
  const std::string ops = R"(
    {"op": "randn_like", "inputs": {"self": "x"}, "outputs": ["normal"]},
    {"op": "rand", "attrs": {"size": [50, 40]}, "outputs": ["uniform"]},
    {"op": "native_dropout", "inputs": {"input": "x"}, "attrs": {"p": 0.25, "train": true}, "outputs": ["dropped", "kept"]})";
  const auto drawn = [&](const std::string& mesh, const std::string& placement, uint64_t seed) {
    return outputs_of(
        plan_on(graph_of("[50, 40]", placement, ops, R"("normal", "uniform", "kept")"), mesh, "random", 5),
        seed);
  };
  const auto single = drawn("x=1", "R", 7);
  CHECK((drawn("x=3", "S(1)", 7) == single));
  CHECK((drawn("x=2,y=4", "S(0),S(0)", 7) == single));
  CHECK((drawn("x=1", "R", 8) != single));
  const auto moment = [&](const std::string& name, int power) {
    double total = 0;
    for (const double number : single.at(name)) total += std::pow(number, power);
    return total / 2000;
  };
  CHECK(moment("normal", 1) == Approx(0).margin(0.1));
  CHECK(moment("normal", 2) == Approx(1).margin(0.1));
  CHECK(moment("uniform", 1) == Approx(0.5).margin(0.03));
  CHECK(moment("kept", 1) == Approx(0.75).margin(0.03));
}

TEST_CASE("a question about a sharded tensor has one answer on all ranks") {
  const PlannedProgram planned = plan_on(graph_of("[6]", "S(0)", R"(
    {"op": "clamp", "inputs": {"self": "x"}, "attrs": {"max": 4}, "outputs": ["near"]},
    {"op": "equal", "inputs": {"self": "x", "other": "near"}, "outputs": ["same"]},
    {"op": "is_same_size", "inputs": {"self": "x", "other": "near"}, "outputs": ["alike"]},
    {"op": "sum", "inputs": {"self": "x"}, "outputs": ["total"]},
    {"op": "_local_scalar_dense", "inputs": {"self": "total"}, "outputs": ["item"]},
    {"op": "reciprocal", "inputs": {"self": "x"}, "outputs": ["grad"]},
    {"op": "zeros", "attrs": {"size": [1]}, "outputs": ["flag"]},
    {"op": "_amp_foreach_non_finite_check_and_unscale_", "inputs": {"self": ["grad", "near"], "found_inf": "flag", "inv_scale": "item"}, "outputs": []})",
                                                  R"("same", "alike", "item", "flag", "near")"),
                                         "x=3");
  auto outputs = outputs_of(planned);
  CHECK(outputs["same"] == Numbers{0});
  CHECK(outputs["alike"] == Numbers{1});
  CHECK(outputs["item"] == Numbers{15});
  CHECK(outputs["flag"] == Numbers{1});
  CHECK(outputs["near"] == Numbers{0, 15, 30, 45, 60, 60});
}

TEST_CASE("ranks outside a tensor's submesh take no part") {
  const std::string ops = R"({"op": "sum", "inputs": {"self": "x"}, "outputs": ["total"]},
    {"op": "add", "inputs": {"self": "x", "other": "total"}, "outputs": ["y"]})";
  const Model model = graph_of("[5]", "At(1),S(0)", ops, R"("y")");
  const PlannedProgram planned = plan_on(model, "pp=3,tp=2");
  CHECK(planned.plan.output_text(0)[0] == "At(1)");
  CHECK(collectives_of(planned).find("pp") == std::string::npos);
  CHECK(outputs_of(planned)["y"] == Numbers{10, 11, 12, 13, 14});

  const Model handed_on = graph_of("[5]", "At(1),S(0)", ops, R"j({"name": "y", "placement": "At(2),R"})j");
  CHECK_THAT(collectives_of(plan_on(handed_on, "pp=3,tp=2")), says("broadcast:pp"));
  for (int seed = 0; seed < 30; ++seed)
    CHECK(outputs_of(plan_on(handed_on, "pp=3,tp=2", "random", seed))["y"] == Numbers{10, 11, 12, 13, 14});
}

TEST_CASE("when moves are explicit, only a redistribute op communicates") {
  const std::string sum = R"({"op": "sum", "inputs": {"self": "x"}, "outputs": ["total"]})";
  CHECK_THROWS_WITH(
      plan_explicitly(graph_of("[4]", "S(0)",
                               sum + R"(, {"op": "sqrt", "inputs": {"self": "total"}, "outputs": ["y"]})",
                               R"("y")")),
      says("'y' = aten.sqrt.default needs 'total' in [R], but it is in [P(sum)]"));
  const PlannedProgram asked = plan_explicitly(graph_of("[4]", "S(0)", sum + R"(,
    {"op": "redistribute", "inputs": {"self": "total"}, "attrs": {"placement": ["R"]}, "outputs": ["whole"]},
    {"op": "square", "inputs": {"self": "whole"}, "outputs": ["y"]})",
                                                        R"("y", "total")"));
  CHECK(collectives_of(asked) == "all_reduce:x");
  CHECK(outputs_of(asked)["y"] == Numbers{36});
}

TEST_CASE("eager picks op by op, and the search does no worse") {
  // The cheapest next step gathers the small operand, which leaves a large result in the wrong placement.
  const Model model = model_from(
      R"j({"inputs": [{"name": "a", "shape": [16384, 64], "dtype": "float32", "placement": ["S(0)"]},
      {"name": "b", "shape": [64, 8192], "dtype": "float32", "placement": ["S(1)"]}],
    "ops": [{"op": "mm", "inputs": {"self": "a", "mat2": "b"}, "outputs": ["c"]}], "outputs": [{"name": "c", "placement": ["S(1)"]}]})j");
  const PlannedProgram eager = plan_on(model, "x=4", "eager");
  CHECK(collectives_of(eager) == "all_gather:x all_to_all:x");
  CHECK(collectives_of(plan_on(model, "x=4")) == "all_gather:x");
  const std::string trace = app::trace_text(eager.program);
  CHECK_THAT(trace, says("    all_gather over x: b [S(1)] [64, 2048] -> b [R] [64, 8192]"));
  CHECK_THAT(trace, says("aten.mm.default(a [S(0)] [4096, 64], b [R] [64, 8192]) -> c [S(0)] [4096, 8192]"));
}

TEST_CASE("ops over a sharded dim exchange a little, where DTensor gathers it all") {
  for (const char* op : {R"("op": "_log_softmax", "attrs": {"dim": 1}, "outputs": ["y"])",
                         R"("op": "var", "attrs": {"dim": [1]}, "outputs": ["y"])",
                         R"("op": "layer_norm", "attrs": {"normalized_shape": [49152]}, "outputs": ["y"])",
                         R"("op": "topk", "attrs": {"k": 4}, "outputs": ["y", "at"])",
                         R"("op": "cumsum", "attrs": {"dim": 1}, "outputs": ["y"])",
                         R"("op": "argmax", "attrs": {"dim": 1}, "outputs": ["y"])"}) {
    CAPTURE(op);
    const char* argument = std::string(op).find("layer_norm") == std::string::npos ? "self" : "input";
    const Plan plan =
        plan_on(graph_of("[4096, 49152]", "S(1)",
                         fmt::format(R"({{{}, "inputs": {{"{}": "x"}}}})", op, argument), R"("y")"),
                "x=8")
            .plan;
    CHECK(plan.summary.comm_bytes < plan.graph().tensors[0].type.bytes() / 10);
    CHECK(std::ranges::none_of(plan.instructions, [](const Instruction& step) {
      return step.as<Instruction::Redistribution>() != nullptr &&
             step.as<Instruction::Redistribution>()->tensor == 0;
    }));
  }
}
