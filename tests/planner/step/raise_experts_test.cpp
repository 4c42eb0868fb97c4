#include "planner/cost/cost_model.h"
#include "planner/plan/verify.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/expert_ops.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/host/elements.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"
#include "tests/support/listings.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

PlannedProgram plan_mixture(const std::string& mesh, const std::string& strategy, RecipeOptions recipes = {},
                            uint64_t seed = 0) {
  PlanOptions options;
  options.strategy = strategy;
  options.recipes = std::move(recipes);
  options.seed = seed;
  return make_plan(mixture(), Mesh::parse(mesh), options);
}

}  // namespace

TEST_CASE("a sort and its grouped matmuls are raised to ragged ops") {
  check_listing("tests/planner/step/listings/mixture.txt",
                listing(make_step(mixture(), {.expert_imbalance = 1})->graph()));
}

TEST_CASE("a mixture stays as written if anything depends on the order of its rows") {
  const auto [before, after] = GENERATE(table<std::string, std::string>({
      {R"("op": "silu",)", R"("op": "cumsum", "attrs": {"dim": 0},)"},
      {R"("op": "silu",)", R"("op": "softmax", "attrs": {"dim": 0},)"},
      {R"("op": "silu",)", R"("op": "roll", "attrs": {"shifts": [1], "dims": [0]},)"},
      {R"("op": "silu",)", R"("op": "tril",)"},
      {R"("other": 2)", R"("other": 3)"},
      {R"("max": 7)", R"("max": 15)"},
      {R"("indices": ["inverse"])", R"("indices": ["order"])"},
      {R"("outputs": ["loss"]
})",
       R"("outputs": ["loss", "answers"]})"},
  }));
  CAPTURE(after);
  CHECK(make_step(mixture(before, after))->routed == nullptr);
}

TEST_CASE("raised experts give the sorted graph's values under any plan and recipe") {
  for (int seed = 0; seed < 24; ++seed) {
    Dice dice(seed);
    const std::string mesh = dice.among(std::array{"a=4", "a=3", "a=2,b=2", "dp=3,ep=2", "dp=2,ep=2,tp=2"});
    const std::string strategy =
        dice.among(std::array{"random", "random", "auto", "fsdp+ep", "zero1+tp+ep", "tp"});
    const RecipeOptions recipes{dice.among(std::array{Optimizer::none, Optimizer::sgd}), true,
                                dice.below(2) == 0, dice.between(1, 2),
                                dice.among(std::array{Recompute::none, Recompute::full})};
    CAPTURE(seed, mesh, strategy);
    const PlannedProgram planned = plan_mixture(mesh, strategy, recipes, seed);
    REQUIRE(planned.plan.recipe().expert_imbalance);
    CHECK_NOTHROW(verify(planned.plan));
    CHECK(run(planned).failures == kNoFailures);
  }
}

TEST_CASE("with +ep a rank holds its own experts, and the other axes shard them as the strategy does") {
  const Plan plan = plan_mixture("dp=2,ep=4", "fsdp+ep").plan;
  for (const int input : {3, 4, 5}) CHECK(plan.input_text(input) == PlacementText{"S(1)", "S(0)"});
  CHECK(plan_mixture("ep=4,dp=2", "ddp+ep").plan.input_text(3) == PlacementText{"S(0)", "R"});
  CHECK_THROWS_WITH(plan_on(three_layers(), "dp=2", "fsdp+ep"), says("leave out +ep"));
}

TEST_CASE("ragged tensors are priced by their routed rows") {
  const Mesh mesh = Mesh::parse("ep=64");
  constexpr int64_t kTokens = 1 << 18, kExperts = 256, kWidth = 7168;
  const TensorType type{{kTokens * kExperts, kWidth}, DType::bfloat16, {kExperts, 8, 1.5F}};
  const Placement by_tokens = *canonical({AxisPlacement::sharded(SubDim::whole(type.shape, 0))}, mesh);
  const Placement by_experts = *canonical({AxisPlacement::sharded({0, kExperts, 1})}, mesh);
  const int64_t even = kTokens / 64 * 8 * kWidth * 2;
  CHECK(local_bytes(type, by_tokens, mesh) == even);
  CHECK(local_bytes(type, by_experts, mesh) == even * 3 / 2);

  // A token's 8 experts are on 5.3 of the 8 nodes.
  const CostModel costs(mesh, default_cluster());
  const Move exchange{MoveKind::all_to_all, 1};
  const auto time = [&](const CostModel& model) {
    return static_cast<double>(model.move_time(exchange, even, even));
  };
  CHECK(time(costs.moving(type)) / time(costs) == Approx(5.3 / 8).epsilon(0.03));
}

TEST_CASE("a grouped matmul reads only the experts that have rows") {
  const CostModel costs(Mesh::parse("a=1"), default_cluster());
  const auto time = [&](int64_t tokens) {
    Body body =
        experts::matmul({{tokens * 128, 4096}, DType::bfloat16}, {{128, 4096, 4096}, DType::bfloat16}, false)
            ->body;
    for (Equation& equation : body.equations) {
      if (equation.type.shape.front() != 128 || equation.type.rank() == 2) equation.type.ragged = {128, 2};
    }
    return static_cast<double>(
        costs.op_cost(body, {std::vector<ShardedBody::Entry>(body.equations.size(), {Placement(1)})})
            .compute);
  };
  // 4 tokens reach 8 experts, and 1,024 all 128. Reading their weights is what takes the time.
  CHECK(time(1024) / time(4) == Approx(16).epsilon(0.3));
}

TEST_CASE("an axis named ep splits the experts whatever the strategy, and only routed rows travel") {
  const PlannedProgram planned = plan_mixture("ep=4", GENERATE("auto", "fsdp", "random"));
  int matmuls = 0;
  for (const Program::Command& command : planned.program.commands) {
    const auto* op = command.as<Instruction::Op>();
    if (op == nullptr || !planned.plan.graph().nodes[op->node].is(OpKind::expert_matmul)) continue;
    ++matmuls;
    CHECK(planned.plan.text(planned.plan.graph().nodes[op->node].inputs[1], op->strategy.inputs[1]) ==
          PlacementText{"S(0)"});
  }
  CHECK(matmuls == 4);
  // Padded, each exchange of rows would move four times its price.
  const PlannedProgram exchanging = plan_mixture("ep=4", "ddp");
  REQUIRE_THAT(collectives_of(exchanging), says("all_to_all"));
  CHECK(run(exchanging).bytes_moved == Approx(exchanging.plan.summary.comm_bytes).epsilon(0.15));
}

TEST_CASE("a micro-batch's own load-balancing loss is divided by its own tokens") {
  const auto loss_of = [](const std::string& other_divisor) {
    Model model = model_from(R"({"inputs": [{"name": "x", "shape": [2, 2, 2], "dtype": "float32"},
      {"name": "mask", "shape": [2, 2, 1], "dtype": "float32"},
      {"name": "w", "shape": [2], "dtype": "float32", "kind": "parameter"}],
    "ops": [{"op": "mul", "inputs": {"self": "x", "other": "w"}, "outputs": ["scores"]},
            {"op": "ge", "inputs": {"self": "scores"}, "attrs": {"other": 2}, "outputs": ["chosen"]},
            {"op": "mul", "inputs": {"self": "chosen", "other": "mask"}, "outputs": ["real"]},
            {"op": "sum", "inputs": {"self": "real"}, "attrs": {"dim": [0, 1]}, "outputs": ["counts"]},
            {"op": "sum", "inputs": {"self": "scores"}, "attrs": {"dim": [0, 1]}, "outputs": ["mass"]},
            {"op": "sum", "inputs": {"self": "mask"}, "outputs": ["tokens"]},
            {"op": "sum", "inputs": {"self": "mask"}, "outputs": ["labels"]},
            {"op": "div", "inputs": {"self": "counts", "other": "tokens"}, "outputs": ["shares"]},
            {"op": "div", "inputs": {"self": "mass", "other": "tokens"}, "outputs": ["means"]},
            {"op": "dot", "inputs": {"self": "shares", "tensor": "means"}, "outputs": ["balance"]},
            {"op": "sum", "inputs": {"self": "scores"}, "outputs": ["total"]},
            {"op": "div", "inputs": {"self": "total", "other": ")" +
                             other_divisor + R"("}, "outputs": ["main"]},
            {"op": "add", "inputs": {"self": "main", "other": "balance"}, "outputs": ["loss"]}], "outputs": ["loss"]})");
    add_backward_pass(model);
    const NamedArrays inputs = {
        {"x", runtime::array_of({{2, 2, 2}}, std::vector<double>{3, 1, 3, 1, 0, 2, 0, 2})},
        {"mask", runtime::array_of({{2, 2, 1}}, std::vector<double>{1, 1, 1, 0})},
        {"w", runtime::array_of({{2}}, std::vector<double>{1, 1})}};
    PlanOptions options;
    options.recipes = {.microbatches = 2, .balances_microbatches = true};
    const Program program = make_plan(model, Mesh::parse("a=1"), options).program;
    return runtime::numbers_of<double>(
        runtime::prove(program, runtime::gather_inputs(program, inputs, {}, 0), {}, 0).outputs.at("loss"))[0];
  };
  // 12 over 3 labels, and the mean of [1, 0] times [3, 1] and of [0, 1] times [0, 4].
  CHECK(loss_of("labels") == Approx(4 + 3.5));
  CHECK_THROWS_WITH(loss_of("tokens"), says("that nothing else uses"));
}

TEST_CASE("an axis with more ranks than there are experts is refused") {
  CHECK_THROWS_WITH(plan_mixture("ep=16", "auto"), says("too many to split 8 experts"));
  CHECK_THROWS_WITH(plan_mixture("dp=16", "fsdp+ep"), says("too many to split 8 experts"));
}

TEST_CASE("a load-balancing loss is the whole batch's, unless it is asked to be each micro-batch's") {
  // Two samples of two tokens, whose logits are their inputs.
  Model model = model_from(R"({"inputs": [{"name": "x", "shape": [2, 2, 2], "dtype": "float32"},
      {"name": "w", "shape": [2], "dtype": "float32", "kind": "parameter"}],
    "ops": [{"op": "mul", "inputs": {"self": "x", "other": "w"}, "outputs": ["scores"]},
            {"op": "topk", "inputs": {"self": "scores"}, "attrs": {"k": 1}, "outputs": ["best", "chosen"]},
            {"op": "_to_copy", "inputs": {"self": "chosen"}, "attrs": {"dtype": "float32"}, "outputs": ["reals"]},
            {"op": "histc", "inputs": {"self": "reals"}, "attrs": {"bins": 2, "min": 0, "max": 2}, "outputs": ["counts"]},
            {"op": "sum", "inputs": {"self": "scores"}, "attrs": {"dim": [0, 1]}, "outputs": ["mass"]},
            {"op": "dot", "inputs": {"self": "counts", "tensor": "mass"}, "outputs": ["loss"]}], "outputs": ["loss"]})");
  add_backward_pass(model);
  const NamedArrays inputs = {
      {"x", runtime::array_of({{2, 2, 2}}, std::vector<double>{3, 1, 3, 1, 0, 2, 0, 2})},
      {"w", runtime::array_of({{2}}, std::vector<double>{1, 1})}};
  const auto results = [&](const RecipeOptions& recipes) {
    PlanOptions options;
    options.recipes = recipes;
    const Program program = make_plan(model, Mesh::parse("a=2"), options).program;
    const RunReport report = runtime::prove(program, runtime::gather_inputs(program, inputs, {}, 0), {}, 0);
    CHECK(report.failures == kNoFailures);
    return std::pair(runtime::numbers_of<double>(report.outputs.at("loss"))[0],
                     runtime::numbers_of<double>(report.outputs.at("grad_w")));
  };
  // Counts of [2, 2] times a mass of [6, 6]; then twice [2, 0] times [6, 2], plus twice [0, 2] times [0, 4].
  CHECK(results({.microbatches = std::nullopt}) == std::pair(24.0, std::vector{12.0, 12.0}));
  CHECK(results({.microbatches = 2, .balances_microbatches = true}) ==
        std::pair(40.0, std::vector{24.0, 16.0}));
  CHECK_THROWS_WITH(results({.microbatches = 2}), says("--balance-loss microbatch"));
}
