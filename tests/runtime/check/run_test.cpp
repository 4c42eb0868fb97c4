

#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/plan/verify.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/cpu/ranks.h"
#include "runtime/host/elements.h"
#include "runtime/host/scatter.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

/// y = relu(x @ w + b), with the contraction split: a partial sum meets a bias, then a curve.
PlannedProgram row_parallel_layer() {
  return plan_on(model_from(R"j({
    "inputs": [{"name": "x", "shape": [4, 6000], "dtype": "float32", "placement": ["S(1)"]},
               {"name": "w", "shape": [6000, 5], "dtype": "float32", "placement": ["S(0)"]},
               {"name": "b", "shape": [5], "dtype": "float32", "placement": ["R"]}],
    "ops": [{"op": "addmm", "inputs": {"self": "b", "mat1": "x", "mat2": "w"}, "outputs": ["h"]},
            {"op": "relu", "inputs": {"self": "h"}, "outputs": ["y"]}],
    "outputs": [{"name": "y", "placement": ["R"]}]})j"),
                 "tp=3");
}

}  // namespace

TEST_CASE("real models give PyTorch's loss and gradients on every mesh and layout") {
  const std::string name = GENERATE("llama-train", "gpt2-train", "llama-forward", "bert-forward");
  const std::string stem = source_path("examples/tiny/" + name).string();
  const Model model = example_model("tiny/" + name + ".pt2");
  const NamedArrays weights = io::Pt2Archive(stem + ".pt2").weights();
  const NamedArrays given = io::read_safetensors(stem + ".inputs.safetensors");
  const NamedArrays expected = io::read_safetensors(stem + ".expected.safetensors");
  REQUIRE(expected.size() == model.graph.outputs.size());
  uint64_t seed = 0;
  for (const std::string mesh : {"dp=2,tp=2", "dp=3", "dp=2,tp=3"}) {
    for (const std::string strategy : {"auto", "fsdp", "fsdp+tp", "tp", "random", "random"}) {
      CAPTURE(name, mesh, strategy, seed);
      const auto [plan, program] = plan_on(model, mesh, strategy, ++seed);
      const RunReport report =
          runtime::prove(program, runtime::gather_inputs(plan, given, weights, 0), expected, 0);
      CHECK(report.failures == kNoFailures);
      CHECK((strategy == "auto" || plan.summary.collectives > 0));
    }
  }
}

TEST_CASE("random plans of random graphs verify and run") {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const std::string mesh =
        dice.among(std::vector<std::string>{"x=2", "x=5", "x=2,y=2", "x=3,y=2", "x=2,y=1,z=2"});
    CAPTURE(seed, mesh);
    const PlannedProgram planned = plan_on(random_model(dice, dice.between(1, 9)), mesh, "random", seed);
    CHECK_NOTHROW(verify(planned.plan));
    CHECK(run(planned).failures == kNoFailures);
  }
}

TEST_CASE("a run fails when a collective is dropped") {
  PlannedProgram planned = row_parallel_layer();
  REQUIRE(collectives_of(planned) == "all_reduce:tp");
  REQUIRE(run(planned).ok());
  // Each rank now takes its own part of the sum for the whole.
  std::get<Instruction::Redistribution>(planned.program.commands[1].action).move = {MoveKind::local, 1};
  const RunReport report = run(planned);
  REQUIRE(report.failures.size() == 3);
  CHECK_THAT(report.failures[0], says("the first tensor that differs is 'h' in [R]"));
  CHECK_THAT(report.failures[1], says("output 'y' differs from the unsharded run"));
  CHECK_THAT(report.failures[2], says("moved 0 bytes, but was priced at 320"));
}

TEST_CASE("a run fails when a rule is broken") {
  PlannedProgram planned = row_parallel_layer();
  ShardedBody broken = *planned.program.commands[0].sharded;
  for (ShardedBody::Entry& entry : broken.values) entry.filled_axes = 0;  // Every rank adds the bias.
  planned.program.commands[0].sharded = std::make_shared<const ShardedBody>(broken);
  const RunReport report = run(planned);
  REQUIRE_FALSE(report.ok());
  CHECK_THAT(report.failures[0], says("the first tensor that differs is 'h' in [P(sum)], at step 0"));
}

TEST_CASE("a run fails when the expected values differ") {
  const auto [plan, program] = row_parallel_layer();
  const std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, 0);
  const Array right = runtime::prove(program, inputs, {}, 0).outputs.at("y");
  std::vector<double> numbers = runtime::numbers_of<double>(right);
  numbers[7] += 0.1;
  const RunReport report =
      runtime::prove(program, inputs, {{"y", runtime::array_of(right.type, numbers)}}, 0);
  REQUIRE(report.failures.size() == 1);
  CHECK_THAT(report.failures[0], says("output 'y' differs from the expected values: element [1, 2]"));
  CHECK_THROWS_WITH(runtime::prove(program, inputs, {{"z", right}}, 0), says("not an output of the graph"));
}

TEST_CASE("one rank's error ends the others") {
  const auto [plan, program] = plan_on(model_from(R"j({
    "inputs": [{"name": "table", "shape": [4, 2], "dtype": "float32"}, {"name": "ids", "shape": [2], "dtype": "int64", "placement": ["S(0)"]}],
    "ops": [{"op": "embedding", "inputs": {"weight": "table", "indices": "ids"}, "outputs": ["y"]}],
    "outputs": [{"name": "y", "placement": ["R"]}]})j"),
                                       "x=2", "ddp");
  std::vector<Array> inputs = runtime::gather_inputs(plan, {}, {}, 0);
  inputs[1] = runtime::array_of<int64_t>(inputs[1].type, {0, 4});
  CHECK_THROWS_WITH(runtime::cpu::run_on_threads(program, inputs, 0),
                    says("index 4 is out of range for a dim of size 4"));
}

TEST_CASE("a partial input is scattered in unequal parts of both signs") {
  const Array whole = runtime::array_of<double>({{1}, DType::float32}, {3});
  std::vector<double> parts;
  for (int rank = 0; rank < 2; ++rank) {
    parts.push_back(runtime::numbers_of<double>(
        runtime::scatter_shard(whole, {AxisPlacement::pending({})}, Mesh::parse("x=2"), rank))[0]);
  }
  CHECK(parts[0] + parts[1] == 3);
  CHECK(parts[0] * parts[1] < 0);
}
