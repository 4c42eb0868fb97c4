#include <algorithm>

#include "planner/plan/memory_profile.h"
#include "planner/plan/timeline.h"
#include "planner/plan/verify.h"
#include "planner/search/planner.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/structure.h"
#include "planner/step/training_step.h"
#include "runtime/check/inputs.h"
#include "runtime/host/elements.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

PlannedProgram plan_with(const Model& model, const std::string& mesh, const RecipeOptions& recipes,
                         const std::string& strategy = "auto", std::optional<int64_t> limit = {},
                         uint64_t seed = 0) {
  PlanOptions options{default_cluster(), limit, strategy, seed};
  options.recipes = recipes;
  return make_plan(model, Mesh::parse(mesh), options);
}

int64_t part(const PlannedProgram& planned, MemoryKind kind) {
  return planned.plan.summary.memory[static_cast<size_t>(kind)];
}

/// Three layers with dropout, and a loss with a term that is of the weights alone.
Model small_network(const std::string& dtype, const std::string& dropout) {
  std::string inputs = fmt::format(R"({{"name": "h0", "shape": [12, 6], "dtype": "{}"}})", dtype);
  std::string ops;
  for (int layer = 0; layer < 3; ++layer) {
    inputs += fmt::format(R"(, {{"name": "w{}", "shape": [6, 6], "dtype": "{}", "kind": "parameter"}})",
                          layer, dtype);
    ops += fmt::format(R"({{"op": "mm", "inputs": {{"self": "h{0}", "mat2": "w{0}"}}, "outputs": ["m{0}"]}},
      {{"op": "tanh", "inputs": {{"self": "m{0}"}}, "outputs": ["t{0}"]}},
      {{"op": "dropout", "inputs": {{"input": "t{0}"}}, "attrs": {{"p": {2}, "train": true}}, "outputs": ["h{1}"]}},)",
                       layer, layer + 1, dropout);
  }
  Model model = model_from(fmt::format(R"({{"inputs": [{}], "ops": [{}
      {{"op": "mean", "inputs": {{"self": "h3"}}, "outputs": ["fit"]}},
      {{"op": "sum", "inputs": {{"self": "w2"}}, "outputs": ["penalty"]}},
      {{"op": "add", "inputs": {{"self": "fit", "other": "penalty"}}, "outputs": ["loss"]}}], "outputs": ["loss"]}})",
                                       inputs, ops));
  add_backward_pass(model);
  return model;
}

}  // namespace

TEST_CASE("any recipe under any strategy gives the plain step's values, in the memory that was planned") {
  const std::vector<Model> models = {example_model("tiny/llama-train.pt2"),
                                     example_model("tiny/gpt2-train.pt2"), small_network("float32", "0.25"),
                                     small_network("bfloat16", "0")};
  const std::vector<std::string> strategies = {"auto",    "random", "zero1", "zero2",
                                               "fsdp+tp", "hsdp",   "eager"};
  Dice dice(1);
  for (int trial = 0; trial < 28; ++trial) {
    const RecipeOptions recipes{static_cast<Optimizer>(dice.below(3)), dice.below(2) == 0, dice.below(2) == 0,
                                dice.between(1, 2), static_cast<Recompute>(dice.below(4))};
    CAPTURE(trial);
    const PlannedProgram planned = plan_with(models[trial % 4], dice.below(2) == 0 ? "a=2,b=2" : "a=3",
                                             recipes, strategies[trial % 7], {}, trial);
    CHECK(verify(planned.plan).summary.step_time == planned.plan.summary.step_time);
    const RunReport report = run(planned);
    CAPTURE(report.failures);
    CHECK(report.ok());
    CHECK(report.peak_bytes == planned.plan.summary.peak_memory_bytes);
  }
}

TEST_CASE("the updates are those of SGD and AdamW") {
  const Model model = small_network("float64", "0");
  const PlannedProgram plain = plan_with(model, "a=1", {});
  const std::string gradient_name =
      std::ranges::find(model.graph.outputs, 1, &GraphOutput::gradient_of)->name;
  const double gradient = runtime::numbers_of<double>(run(plain).outputs.at(gradient_name))[0];
  for (const Optimizer optimizer : {Optimizer::sgd, Optimizer::adamw}) {
    const PlannedProgram planned = plan_with(model, "a=2", {optimizer, true, false, 3}, "fsdp");
    const std::vector<Array> inputs = runtime::gather_inputs(planned.plan, {}, {}, 1);
    const auto input = [&](const std::string& name) {
      const Graph& graph = planned.plan.graph();
      return runtime::numbers_of<double>(
          inputs[std::ranges::find(graph.inputs, graph.find(name), &GraphInput::tensor) -
                 graph.inputs.begin()])[0];
    };
    double wanted = input("w0") - 1e-3 * gradient;
    if (optimizer == Optimizer::adamw) {
      const double step = input("optimizer@step");
      const double first = (0.9 * input("w0@exp_avg") + 0.1 * gradient) / (1 - std::pow(0.9, step));
      const double second =
          (0.999 * input("w0@exp_avg_sq") + 0.001 * gradient * gradient) / (1 - std::pow(0.999, step));
      wanted = input("w0") * (1 - 1e-5) - 1e-3 * first / (std::sqrt(second) + 1e-8);
    }
    CHECK(runtime::numbers_of<double>(run(planned).outputs.at("w0@updated"))[0] ==
          Approx(wanted).epsilon(1e-12));
  }
}

TEST_CASE("an op that mixes samples is refused by name, and auto leaves its batch whole") {
  Model model = model_from(R"({"inputs": [{"name": "x", "shape": [8, 4], "dtype": "float32"},
      {"name": "w", "shape": [4, 4], "dtype": "float32", "kind": "parameter"}],
    "ops": [{"op": "mm", "inputs": {"self": "x", "mat2": "w"}, "outputs": ["h"]},
            {"op": "_softmax", "inputs": {"self": "h"}, "attrs": {"dim": 0, "half_to_float": false}, "outputs": ["p"]},
            {"op": "sum", "inputs": {"self": "p"}, "outputs": ["loss"]}], "outputs": ["loss"]})");
  add_backward_pass(model);
  CHECK_THROWS_WITH(make_step(model, {Optimizer::none, true, false, 2}),
                    says("'p' = aten._softmax.default mixes"));
  CHECK_THROWS_WITH(make_step(model, {Optimizer::none, true, false, 3}),
                    says("does not divide the batch of 8"));
  CHECK_THROWS_WITH(plan_with(model, "a=2", {Optimizer::none, true, false, {}, {}}, "auto", 10),
                    says("least memory"));
}

TEST_CASE("Llama-3 8B has the textbook memory at each ZeRO stage and each level of recomputation") {
  Model model = example_model("llama3-8b-train.json.gz");
  mark_phases(model.graph);
  CHECK(find_blocks(model.graph).count == 32);
  constexpr double kParameters = 8.03e9;
  struct Row {
    std::string strategy;
    double weights, gradients, state;
  };
  for (const Row& row : {Row{"ddp", 2, 4, 12},
                         {"zero1", 2, 4, 12.0 / 8},
                         {"zero2", 2, 4.0 / 8, 12.0 / 8},
                         {"fsdp", 2.0 / 8, 4.0 / 8, 12.0 / 8}}) {
    CAPTURE(row.strategy);
    const PlannedProgram planned = plan_with(model, "dp=8", {Optimizer::adamw, true, false, 8}, row.strategy);
    const auto per_parameter = [&](MemoryKind kind) {
      return static_cast<double>(part(planned, kind)) / kParameters;
    };
    CHECK(per_parameter(MemoryKind::parameters) == Approx(row.weights).epsilon(0.01));
    CHECK(per_parameter(MemoryKind::gradients) == Approx(row.gradients).epsilon(0.01));
    CHECK(per_parameter(MemoryKind::optimizer_state) == Approx(row.state).epsilon(0.01));
  }

  Summary less = plan_with(model, "dp=64", {}, "fsdp").plan.summary;
  const Nanoseconds plain = less.compute;
  for (const Recompute level : {Recompute::pointwise, Recompute::selective, Recompute::full}) {
    const Summary more =
        plan_with(model, "dp=64", {Optimizer::none, true, false, 1, level}, "fsdp").plan.summary;
    CHECK(more.peak_memory_bytes < less.peak_memory_bytes);
    CHECK(more.compute > less.compute);
    less = more;
  }
  CHECK(static_cast<double>(less.compute) / static_cast<double>(plain) == Approx(1.25).margin(0.08));
}

TEST_CASE("FSDP's collectives run behind compute, and the small ones in buckets") {
  const auto [plan, program] = plan_with(example_model("llama3-8b-train.json.gz"), "dp=64", {}, "fsdp");
  CHECK(static_cast<double>(plan.summary.exposed_comm()) <
        (plan.cluster.gpu.overlap_slowdown + 0.1) * static_cast<double>(plan.summary.comm));
  CHECK(std::ranges::count(program.commands, true, &Program::Command::joins_bucket) >= 3 * 64);
  // No lane does two things at once, and nothing starts before its operands are made.
  std::array<Nanoseconds, kLanes> free_at{};
  std::vector<Nanoseconds> made_at(program.values.size());
  int faults = 0;
  for (const Timeline::Span& span : simulate(program).spans) {
    faults += span.start < std::exchange(free_at[static_cast<int>(span.lane)], span.end) ? 1 : 0;
    for (const int value : program.commands[span.command].reads)
      faults += value != kNone && span.start < made_at[value] ? 1 : 0;
    for (const int value : program.commands[span.command].writes) made_at[value] = span.end;
  }
  CHECK(faults == 0);
}

TEST_CASE("less memory makes the search recompute or accumulate, and the least that it names is enough") {
  const Model model = example_model("tiny/llama-train.pt2");
  const RecipeOptions open{Optimizer::adamw, true, false, {}, {}};
  const Plan roomy = plan_with(model, "a=2", open).plan;
  CHECK(roomy.recipe() == Recipe{Optimizer::adamw});
  const int64_t least = least_memory_in([&] { plan_with(model, "a=2", open, "auto", 1000); });
  const PlannedProgram lean = plan_with(model, "a=2", open, "auto", least);
  CHECK(lean.plan.summary.peak_memory_bytes <= least);
  CHECK(lean.plan.recipe() != roomy.recipe());
  CHECK(run(lean).ok());
  CHECK_THROWS_AS(plan_with(model, "a=2", {Optimizer::adamw}, "auto", least), Rejection);
}

TEST_CASE("a step with nothing to recompute is planned once, however tight its memory") {
  Model model = model_from(R"({"inputs": [{"name": "x", "shape": [512, 64], "dtype": "float32"},
      {"name": "w", "shape": [64, 64], "dtype": "float32", "kind": "parameter"}],
    "ops": [{"op": "mm", "inputs": {"self": "x", "mat2": "w"}, "outputs": ["h"]},
            {"op": "tanh", "inputs": {"self": "h"}, "outputs": ["t"]},
            {"op": "sum", "inputs": {"self": "t"}, "outputs": ["loss"]}], "outputs": ["loss"]})");
  add_backward_pass(model);
  const RecipeOptions any_level{Optimizer::adamw, true, false, 1, std::nullopt};
  PlanOptions options{default_cluster(),
                      least_memory_in([&] { plan_with(model, "a=2", any_level, "auto", 1000); })};
  options.recipes = any_level;
  int plans = 0;
  options.on_progress = [&](const std::string& doing) { plans += doing.starts_with("planning ") ? 1 : 0; };
  CHECK(make_plan(model, Mesh::parse("a=2"), options).plan.recipe() == Recipe{Optimizer::adamw});
  CHECK(plans == 1);
}
