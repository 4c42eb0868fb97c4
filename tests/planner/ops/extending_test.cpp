#include "planner/io/documents.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/io/plans/plan_json.h"
#include "planner/ops/example_call.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"
#include "planner/plan/verify.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/passes.h"
#include "runtime/check/gradient_check.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/check/strategy_proof.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

/// The example rules, with one piece of their text replaced.
CustomRules example_rules(const std::string& from = "ops", const std::string& to = "ops") {
  std::string text = io::read_text(source_path("examples/custom/rules.json"));
  CustomRules rules;
  io::add_rules(io::Field(io::parse_json(text.replace(text.find(from), from.size(), to)))["ops"], rules);
  return rules;
}

Model custom_model(const CustomRules& rules) {
  return io::open_document(source_path("examples/custom/graph.json"), {{}, rules}).model();
}

runtime::StrategyProof proof_of(const CustomRules& rules, const std::string& name) {
  return runtime::prove_strategies(
      example_call(rules.registry, *rules.registry->definitions(name).at(0)).value(),
      {Mesh::parse("x=2,y=3")}, {}, INT32_MAX);
}

RunReport gradient_check(Model model, const std::string& mesh, uint64_t seed) {
  model.graph = in_float64(model.graph, model.rules.registry);
  add_backward_pass(model);
  // Through the plan's file, which has to carry the rules and the derived ops.
  const Plan plan = io::plan_from_json(
      io::Field(io::parse_json(io::plan_to_json(plan_on(model, mesh, "random", seed).plan, "", 1))));
  const std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, seed);
  RunReport report = runtime::prove(verify(plan), inputs, {}, seed);
  runtime::check_gradients(lower(plan), inputs, seed, report);
  return report;
}

}  // namespace

TEST_CASE("a derived backward pass gives the exported one's gradients") {
  for (const std::string name : {"llama-train", "gpt2-train"}) {
    const std::string stem = source_path("examples/tiny/" + name).string();
    Model model = example_model("tiny/" + name + ".pt2");
    const size_t exported_nodes = model.graph.nodes.size();
    model.graph.has_recorded_backward = false;
    add_backward_pass(model);
    CHECK(model.graph.tensors[model.graph.outputs.back().tensor].producer >=
          static_cast<int>(exported_nodes));
    const auto [plan, program] = plan_on(model, "dp=2,tp=3", "fsdp+tp");
    const auto inputs = runtime::gather_inputs(plan, io::read_safetensors(stem + ".inputs.safetensors"),
                                               io::Pt2Archive(stem + ".pt2").weights(), 0);
    CHECK(runtime::prove(program, inputs, io::read_safetensors(stem + ".expected.safetensors"), 0).failures ==
          kNoFailures);
  }
}

TEST_CASE("derived gradients agree with finite differences") {
  const std::vector<std::string> ops = {
      R"("op": "scaled_dot_product_attention", "inputs": {"query": "x", "key": "w", "value": "x"}, "attrs": {"is_causal": true, "dropout_p": 0.2})",
      R"("op": "conv1d", "inputs": {"input": "x", "weight": "w"}, "attrs": {"padding": [2]})",
      R"("op": "layer_norm", "inputs": {"input": "x", "weight": "w"}, "attrs": {"normalized_shape": [4, 6, 6]})",
      R"("op": "dropout", "inputs": {"input": "x"}, "attrs": {"p": 0.5, "train": true})",
      R"("op": "max_pool2d", "inputs": {"self": "x"}, "attrs": {"kernel_size": [2]})",
      R"("op": "cumprod", "inputs": {"self": "x"}, "attrs": {"dim": 1})",
      R"("op": "logcumsumexp", "inputs": {"self": "x"}, "attrs": {"dim": 2})",
      R"("op": "prod", "inputs": {"self": "x"}, "attrs": {"dim": 0})",
      R"("op": "linalg_vector_norm", "inputs": {"self": "x"}, "attrs": {"ord": 3, "dim": [1]})",
      R"("op": "slice", "inputs": {"self": "x"}, "attrs": {"dim": 1, "start": 1, "step": 2})",
      R"("op": "mish", "inputs": {"self": "x"})",
      R"("op": "atan2", "inputs": {"self": "x", "other": "w"})",
      R"("op": "mul_", "inputs": {"self": "x", "other": "w"})",
  };
  uint64_t seed = 0;
  for (const std::string& op : ops) {
    CAPTURE(op);
    const Model model = model_from(
        R"({"inputs": [{"name": "p", "shape": [4, 6, 6], "dtype": "float32"}, {"name": "w", "shape": [4, 6, 6], "dtype": "float32"}],
      "ops": [{"op": "clone", "inputs": {"self": "p"}, "outputs": ["x"]}, {)" +
        op + R"(, "outputs": ["y"]},
              {"op": "sin", "inputs": {"self": "y"}, "outputs": ["z"]}, {"op": "sum", "inputs": {"self": "z"}, "outputs": ["loss"]}], "outputs": ["loss"]})");
    CHECK(gradient_check(model, "x=2,y=2", ++seed).failures == kNoFailures);
  }
  Model logits = example_model("tiny/llama-forward.pt2");
  CHECK_THROWS_WITH(add_backward_pass(logits), says("not a scalar loss"));
}

TEST_CASE("custom operators plan, run and train") {
  const CustomRules rules = example_rules();
  for (const char* name : {"my.linear", "my.scale", "my.cube"}) {
    CHECK(proof_of(rules, name).counterexample.empty());
    CHECK(proof_of(rules, name).strategies >= 9);
  }
  CHECK(plan_on(custom_model(rules), "dp=2,tp=3").plan.summary.fallback_ops == 0);
  for (int seed = 0; seed < 5; ++seed)
    CHECK(gradient_check(custom_model(rules), "dp=2,tp=3", seed).failures == kNoFailures);
}

TEST_CASE("a wrong rule gets a counterexample, and a wrong backward body fails the gradient check") {
  CHECK_THAT(proof_of(example_rules(R"("linear": ["x", "w"])", R"("linear": [["x", "w"]])"), "my.linear")
                 .counterexample,
             says("x [R, P(sum)], w [R, P(sum)]"));
  CHECK_THAT(proof_of(example_rules(R"("flops")", R"("reduce": "max", "flops")"), "my.linear").counterexample,
             says("The inputs were x = float64"));
  const RunReport report =
      gradient_check(custom_model(example_rules(R"("other": 3)", R"("other": 2)")), "dp=2,tp=3", 0);
  REQUIRE(report.failures.size() == 1);
  CHECK_THAT(report.failures[0], says("the gradient of 'w'"));
}

TEST_CASE("the in-place and out= forms of a custom operator use its backward body") {
  const auto failures_with = [](const std::string& call, const std::string& slope) {
    const Model model = model_from(R"({"rules": [{"name": "my.twice", "inputs": ["x"], "rule": "...->...",
      "forward": {"ops": [{"op": "mul", "inputs": {"self": "x"}, "attrs": {"other": 2}, "outputs": ["y"]}], "outputs": ["y"]},
      "backward": {"ops": [{"op": "mul", "inputs": {"self": "grad_y"}, "attrs": {"other": )" +
                                   slope + R"(}, "outputs": ["grad_x"]}],
                   "outputs": ["grad_x"]}}],
      "inputs": [{"name": "w", "shape": [4, 6], "dtype": "float32", "kind": "parameter"}],
      "ops": [{"op": "sin", "inputs": {"self": "w"}, "outputs": ["h"]},
              {"op": "cos", "inputs": {"self": "w"}, "outputs": ["room"]},
              {"outputs": ["y"], )" +
                                   call + R"(},
              {"op": "sum", "inputs": {"self": "y"}, "outputs": ["loss"]}],
      "outputs": ["loss"]})");
    return gradient_check(model, "x=2", 0).failures.size();
  };
  for (const char* call : {R"("op": "my.twice_", "inputs": {"x": "h"})",
                           R"("op": "my.twice", "inputs": {"out": "room", "x": "h"})"}) {
    CAPTURE(call);
    CHECK(failures_with(call, "2") == 0);
    CHECK(failures_with(call, "3") == 1);
  }
}

TEST_CASE("a built-in rule can be overridden, and a run then shows whether it is right") {
  const auto plan_with = [](const std::string& rule) {
    return plan_on(model_from(R"({"rules": [{"name": "aten._softmax", )" + rule + R"j(}],
      "inputs": [{"name": "x", "shape": [4, 6], "dtype": "float32", "placement": ["S(1)"]}],
      "ops": [{"op": "_softmax", "inputs": {"self": "x"}, "attrs": {"dim": 1}, "outputs": ["y"]}], "outputs": ["y"]})j"),
                   "x=2");
  };
  CHECK(run(plan_with(R"("rule": "ab->ab", "whole": "b")")).ok());
  const PlannedProgram wrong = plan_with(R"("rule": "ab->ab")");
  CHECK(wrong.plan.summary.collectives == 0);
  CHECK_FALSE(run(wrong).ok());
}

TEST_CASE("an operator can be registered from C++") {
  const auto registry = std::make_shared<Registry>(Registry::built_in());
  registry->define("my::l2_normalize(Tensor self, int dim=-1, float eps=1e-12)", [](const Call& c) {
    const Value x = c["self"];
    return x / sqrt(sum(x * x, {c.integer("dim")}, KeepDims::yes) + c["eps"]);
  });
  const runtime::StrategyProof proof = proof_of({registry}, "my.l2_normalize");
  CHECK(proof.counterexample.empty());
  CHECK(proof.strategies == 9);
}
