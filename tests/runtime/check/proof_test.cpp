#include "runtime/check/proof.h"

#include "planner/base/text.h"
#include "planner/step/passes/backward.h"
#include "runtime/check/gradient_check.h"
#include "runtime/check/inputs.h"
#include "runtime/host/elements.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

// Right plans pass the proof and the gradient check, and slightly wrong ones do not.
using namespace dtplan;
using namespace dtplan::test;

namespace {

PlannedProgram training_step(const std::string& graph, const std::string& mesh, const RecipeOptions& recipes,
                             uint64_t seed) {
  Model model = model_from(graph);
  add_backward_pass(model);
  PlanOptions options;
  options.strategy = "random";
  options.seed = seed;
  options.recipes = recipes;
  return make_plan(model, Mesh::parse(mesh), options);
}

/// Softmax ignores a shift of its row, so the gradient of `shift` is zero: a sum of large terms that cancel.
std::string shifted_softmax(const std::string& dtype) {
  return fmt::format(R"j({{
    "inputs": [{{"name": "x", "shape": [12, 9], "dtype": "{0}"}},
               {{"name": "w", "shape": [7, 9], "dtype": "{0}", "kind": "parameter"}},
               {{"name": "shift", "shape": [12, 1], "dtype": "{0}", "kind": "parameter"}}],
    "ops": [{{"op": "linear", "inputs": {{"input": "x", "weight": "w"}}, "outputs": ["h"]}},
            {{"op": "add", "inputs": {{"self": "h", "other": "shift"}}, "outputs": ["s"]}},
            {{"op": "softmax", "inputs": {{"self": "s"}}, "attrs": {{"dim": 1}}, "outputs": ["p"]}},
            {{"op": "mul", "inputs": {{"self": "p", "other": "h"}}, "outputs": ["q"]}},
            {{"op": "mul", "inputs": {{"self": "q"}}, "attrs": {{"other": 1000}}, "outputs": ["r"]}},
            {{"op": "sum", "inputs": {{"self": "r"}}, "outputs": ["loss"]}}],
    "outputs": [{{"name": "loss"}}]}})j",
                     dtype);
}

/// `middle` makes 'd' of 'h'.
std::string layer_with(const std::string& middle) {
  return R"j({
    "inputs": [{"name": "x", "shape": [4, 3], "dtype": "float64"},
               {"name": "w", "shape": [3, 3], "dtype": "float64", "kind": "parameter"}],
    "ops": [{"op": "linear", "inputs": {"input": "x", "weight": "w"}, "outputs": ["a"]},
            {"op": "tanh", "inputs": {"self": "a"}, "outputs": ["b"]},
            {"op": "sin", "inputs": {"self": "b"}, "outputs": ["h"]}, )j" +
         middle + R"j(,
            {"op": "mul", "inputs": {"self": "d", "other": "a"}, "outputs": ["e"]},
            {"op": "sum", "inputs": {"self": "e"}, "outputs": ["loss"]}],
    "outputs": [{"name": "loss"}]})j";
}

Array changed(const Array& array, double factor, double offset) {
  std::vector<double> numbers = runtime::numbers_of<double>(array);
  for (double& number : numbers) number = number * factor + offset;
  return runtime::array_of(array.type, numbers);
}

/// The proof of a plan whose ranks all get one output wrong.
RunReport prove_with_fault(const PlannedProgram& planned, int output, double factor, double offset) {
  const std::vector<Array> inputs = runtime::gather_inputs(planned.plan, {}, {}, 0);
  const auto launch = [&](const runtime::Observer&) {
    runtime::cpu::MeshRun run = runtime::cpu::run_on_threads(planned.program, inputs, 0);
    for (runtime::RankResult& rank : run.ranks)
      rank.outputs[output] = changed(rank.outputs[output], factor, offset);
    return run;
  };
  return runtime::prove(planned.program, inputs, {}, 0, {launch, false});
}

}  // namespace

TEST_CASE("a gradient that is truly zero passes, also through an optimizer") {
  const std::string dtype = GENERATE("float32", "bfloat16");
  for (const Optimizer optimizer : {Optimizer::none, Optimizer::adamw}) {
    for (uint64_t seed = 0; seed < 8; ++seed) {
      CAPTURE(dtype, optimizer, seed);
      CHECK(run(training_step(shifted_softmax(dtype), "a=3", {optimizer}, seed)).failures == kNoFailures);
    }
  }
}

TEST_CASE("rounding noise excuses no more than itself") {
  // The outputs are the loss and the gradients of w and shift, whose terms are about 100.
  const PlannedProgram single = training_step(shifted_softmax("float32"), "a=3", {}, 1);
  CHECK(prove_with_fault(single, 1, 1, 0).ok());
  CHECK_THAT(join(prove_with_fault(single, 1, 1.001, 0).failures, ""),
             says("differs from the unsharded run"));
  CHECK_THAT(join(prove_with_fault(single, 2, 1, 0.01).failures, ""), says("differs from the unsharded run"));
}

TEST_CASE("a deep 16-bit model is held to its dtype's tolerance, though its noise comes near that") {
  std::string inputs = R"({"name": "h0", "shape": [32, 32], "dtype": "bfloat16"})";
  std::string ops;
  constexpr int kLayers = 4;
  for (int layer = 1; layer <= kLayers; ++layer) {
    inputs += fmt::format(
        R"(, {{"name": "w{}", "shape": [32, 32], "dtype": "bfloat16", "kind": "parameter"}})", layer);
    ops += fmt::format(
        R"({{"op": "linear", "inputs": {{"input": "h{0}", "weight": "w{1}"}}, "outputs": ["a{1}"]}},
                          {{"op": "tanh", "inputs": {{"self": "a{1}"}}, "outputs": ["h{1}"]}},)",
        layer - 1, layer);
  }
  const PlannedProgram planned =
      training_step(fmt::format(R"({{"inputs": [{}], "outputs": [{{"name": "loss"}}],
                       "ops": [{} {{"op": "sum", "inputs": {{"self": "h{}"}}, "outputs": ["loss"]}}]}})",
                                inputs, ops, kLayers),
                    "a=2", {}, 1);
  for (int gradient = 1; gradient <= kLayers; ++gradient) {
    CHECK(prove_with_fault(planned, gradient, 1, 0).ok());
    CHECK_FALSE(prove_with_fault(planned, gradient, 1.1, 0).ok());
  }
}

TEST_CASE("a comparison that rounding could turn is not taken for noise") {
  // The two sums are equal, but would not be if either were rounded otherwise.
  const PlannedProgram planned = plan_on(model_from(R"j({
    "inputs": [{"name": "x", "shape": [6, 50], "dtype": "float32"}],
    "ops": [{"op": "sum.dim_IntList", "inputs": {"self": "x"}, "attrs": {"dim": [1]}, "outputs": ["a"]},
            {"op": "sum.dim_IntList", "inputs": {"self": "x"}, "attrs": {"dim": [-1]}, "outputs": ["b"]},
            {"op": "eq.Tensor", "inputs": {"self": "a", "other": "b"}, "outputs": ["same"]},
            {"op": "mul", "inputs": {"self": "a", "other": "same"}, "outputs": ["y"]}],
    "outputs": [{"name": "y"}]})j"),
                                         "x=2", "ddp");
  CHECK(prove_with_fault(planned, 0, 1, 0).ok());
  CHECK_FALSE(prove_with_fault(planned, 0, 1.001, 0).ok());
}

TEST_CASE("micro-batches repeat their own draws in a gradient that depends on no sample") {
  const std::string dropout =
      GENERATE(R"("dropout", "outputs": ["d"])", R"("native_dropout", "outputs": ["d", "m"])");
  const auto [plan, program] = training_step(R"j({
    "inputs": [{"name": "x", "shape": [4, 3], "dtype": "float64"},
               {"name": "w", "shape": [3, 3], "dtype": "float64", "kind": "parameter"},
               {"name": "b", "shape": [3], "dtype": "float64", "kind": "parameter"}],
    "ops": [{"op": "dropout", "inputs": {"input": "x"}, "attrs": {"p": 0.25, "train": true}, "outputs": ["n"]},
            {"op": "linear", "inputs": {"input": "n", "weight": "w", "bias": "b"}, "outputs": ["h"]},
            {"inputs": {"input": "h"}, "attrs": {"p": 0.5, "train": true}, "op": )j" +
                                                 dropout + R"j(},
            {"op": "sum", "inputs": {"self": "d"}, "outputs": ["loss"]}],
    "outputs": [{"name": "loss"}]})j",
                                             "a=2", {Optimizer::none, true, false, 2}, 1);
  const std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, 5);
  RunReport report = runtime::prove(program, inputs, {}, 5);
  runtime::check_gradients(lower(plan), inputs, 5, report);
  CHECK(report.failures == kNoFailures);
  CHECK(report.checked_gradients == 2);
}

TEST_CASE("a write under no_grad, which finite differences cannot follow, is named") {
  Model model = model_from(layer_with(R"({"op": "clone", "inputs": {"self": "h"}, "outputs": ["c"]},
      {"op": "mul_.Scalar", "inputs": {"self": "c"}, "attrs": {"other": 3}, "outputs": ["d"]})"));
  for (Node& node : model.graph.nodes) {
    if (!node.operation->writes.empty()) node.autograd = Autograd::no_grad;
  }
  add_backward_pass(model);
  const auto [plan, program] = plan_on(model, "a=2");
  const std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, 0);
  RunReport report = runtime::prove(program, inputs, {}, 0);
  CHECK_THROWS_WITH(runtime::check_gradients(lower(plan), inputs, 0, report),
                    says("aten.mul_.Scalar, a write under no_grad"));
}

TEST_CASE("gradients agree with finite differences under every recipe, and wrong ones do not") {
  const std::string middle = GENERATE(
      R"({"op": "dropout", "inputs": {"input": "h"}, "attrs": {"p": 0.5, "train": true}, "outputs": ["d"]})",
      R"({"op": "detach", "inputs": {"self": "h"}, "outputs": ["d"]})");
  for (const RecipeOptions& recipes :
       std::vector<RecipeOptions>{{},
                                  {Optimizer::none, true, true},
                                  {Optimizer::none, true, false, 2},
                                  {Optimizer::none, true, true, 2, Recompute::full},
                                  {Optimizer::adamw, true, true, 2}}) {
    CAPTURE(middle, recipes.optimizer, recipes.is_fused, *recipes.microbatches);
    const auto [plan, program] = training_step(layer_with(middle), "a=2", recipes, 3);
    const std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, 5);
    RunReport report = runtime::prove(program, inputs, {}, 5);
    runtime::check_gradients(lower(plan), inputs, 5, report);
    CHECK(report.failures == kNoFailures);
    CHECK(report.checked_gradients == 1);
    if (recipes.optimizer != Optimizer::none) continue;
    Array& gradient = report.outputs.at(plan.graph().outputs[1].name);
    gradient = changed(gradient, 1.001, 0);
    runtime::check_gradients(lower(plan), inputs, 5, report);
    CHECK_THAT(join(report.failures, ""), says("the gradient of 'w' gives a slope of"));
  }
}
