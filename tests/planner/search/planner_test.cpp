
#include "planner/base/text.h"
#include "planner/plan/verify.h"
#include "planner/search/presets/presets.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

const Model& llama() {
  static const Model model = example_model("llama3-8b-train.json.gz");
  return model;
}

Plan plan_within(const Model& model, const std::string& mesh, int64_t limit,
                 const std::string& strategy = "auto", int threads = 2) {
  return make_plan(model, Mesh::parse(mesh), {default_cluster(), limit, strategy, 0, threads}).plan;
}

/// The stored placement of the first input whose path matches.
std::string stored(const Plan& plan, const std::string& glob) {
  for (int input = 0; input < count(plan.inputs); ++input) {
    if (glob_matches(glob, plan.graph().label(plan.graph().inputs[input])))
      return join(plan.input_text(input), ",");
  }
  return "no such input";
}

}  // namespace

TEST_CASE("Llama-3 8B plans within 1% of its bound, and no hand-written layout beats it by more than a tie") {
  const std::string mesh = GENERATE("dp=64", "dp=8,tp=8", "a=4,b=2,c=8");
  const int64_t limit = GENERATE(int64_t{80'000'000'000}, int64_t{66} << 30);
  const Plan plan = plan_within(llama(), mesh, limit);
  CHECK(plan.summary.fallback_ops == 0);
  CHECK(plan.summary.peak_memory_bytes <= limit);
  CHECK(plan.summary.objective <= plan.summary.lower_bound + plan.summary.lower_bound / 100);
  CHECK_NOTHROW(verify(plan));
  int fitting = 0;
  for (const Preset& preset : presets()) {
    const std::string layout(preset.name);
    CAPTURE(layout);
    try {
      const Nanoseconds rival = plan_within(llama(), mesh, limit, layout).summary.step_time;
      CHECK(static_cast<double>(plan.summary.step_time) <= (1 + kStepTie) * static_cast<double>(rival));
      ++fitting;
    } catch (const OutOfMemory& refusal) {
      CHECK(refusal.least_bytes() > limit);
    }
  }
  CHECK(fitting >= 2);
}

TEST_CASE("a plan does not depend on the number of threads") {
  const int64_t limit = int64_t{68} << 30;
  const std::string mesh = GENERATE("dp=8,tp=8", "a=4,b=2,c=8");
  const Plan one = plan_within(llama(), mesh, limit, "auto", 1);
  const Plan three = plan_within(llama(), mesh, limit, "auto", 3);
  CHECK(one.summary == three.summary);
  CHECK((one.inputs == three.inputs));
}

TEST_CASE("when nothing fits, the memory that is named does") {
  const Model model = example_model("tiny/llama-train.pt2");
  const std::string mesh = GENERATE("dp=2,tp=2", "a=2,b=2,c=2");
  const int64_t least = least_memory_in([&] { plan_within(model, mesh, 1000); });
  CHECK(plan_within(model, mesh, least).summary.peak_memory_bytes <= least);
  CHECK_THROWS_AS(plan_within(model, mesh, least * 9 / 10), Rejection);
}

TEST_CASE("hand-written layouts are recognised from structure") {
  const Plan both = plan_on(llama(), "dp=8,tp=8", "fsdp+tp").plan;
  for (const char* column :
       {"*q_proj*", "*k_proj*", "*v_proj*", "*gate_proj*", "*up_proj*", "*lm_head*", "*embed_tokens*"})
    CHECK(stored(both, column) == "S(1),S(0)");
  for (const char* row : {"*o_proj*", "*down_proj*"}) CHECK(stored(both, row) == "S(0),S(1)");
  CHECK(stored(both, "*input_layernorm*") == "S(0),R");
  CHECK(stored(both, "input_ids") == "S(0),R");

  const Model gpt2 = example_model("tiny/gpt2-train.pt2");  // Its weights are [in, out].
  const Plan tp = plan_on(gpt2, "tp=2,dp=3", "tp").plan;
  CHECK(stored(tp, "*c_fc.weight") == "S(1),R");
  CHECK(stored(tp, "*c_fc.bias") == "S(0),R");
  CHECK(stored(tp, "*attn.c_proj.weight") == "S(0),R");
  CHECK(stored(tp, "*attn.c_proj.bias") == "R,R");
  CHECK(stored(plan_on(gpt2, "a=2,b=3", "hsdp").plan, "*c_fc.weight") == "R,S(0)");
}

TEST_CASE("DDP and FSDP move the textbook bytes") {
  double parameter_bytes = 0;
  for (const GraphInput& input : llama().graph.inputs) {
    if (input.kind == InputKind::parameter)
      parameter_bytes += static_cast<double>(llama().graph.tensors[input.tensor].type.bytes());
  }
  const auto passes = [&](const std::string& layout) {
    return static_cast<double>(plan_on(llama(), "dp=64", layout).plan.summary.comm_bytes) /
           (parameter_bytes * 63 / 64);
  };
  CHECK(passes("ddp") == Approx(2).epsilon(0.001));
  CHECK(passes("fsdp") == Approx(3).epsilon(0.03));  // The embedding is not gathered for the backward pass.
}

TEST_CASE("pins hold, and a gradient ends in its parameter's placement") {
  Model model = example_model("tiny/llama-train.pt2");
  model.pin("*q_proj.weight=Shard(dim=1),S(0)");
  model.pin("mm_1=P(sum),S(1)");
  const PlannedProgram planned = plan_on(model, "dp=2,tp=3");
  CHECK(stored(planned.plan, "*1.self_attn.q_proj.weight") == "S(1),S(0)");
  int gradients = 0;
  for (size_t index = 0; index < model.graph.outputs.size(); ++index) {
    const int parameter = model.graph.outputs[index].gradient_of;
    gradients += parameter != kNone && planned.plan.outputs[index] == planned.plan.inputs[parameter] ? 1 : 0;
  }
  CHECK(gradients == count(model.graph.outputs) - 1);
  CHECK_NOTHROW(verify(planned.plan));
  CHECK(run(planned).ok());
  CHECK_THROWS_WITH(model.pin("q_proj=R,R"), says("'q_proj' matches no tensor"));
}

TEST_CASE("a tensor that several ops need in one placement is moved once") {
  const Model model = model_from(R"j({
    "inputs": [{"name": "x", "shape": [4096, 4096], "dtype": "float32", "placement": ["P(sum)"]}],
    "ops": [{"op": "sin", "inputs": {"self": "x"}, "outputs": ["a"]}, {"op": "t", "inputs": {"self": "x"}, "outputs": ["xt"]},
            {"op": "cos", "inputs": {"self": "xt"}, "outputs": ["b"]}],
    "outputs": ["a", "b"]})j");
  CHECK(collectives_of(plan_on(model, "x=4")) == "reduce_scatter:x");
}

TEST_CASE("memory is the peak of live bytes, with views sharing storage") {
  const Model model = model_from(R"({
    "inputs": [{"name": "x", "shape": [10, 10], "dtype": "float32"}, {"name": "unused", "shape": [999], "dtype": "float32"}],
    "ops": [{"op": "sin", "inputs": {"self": "x"}, "outputs": ["a"]}, {"op": "t", "inputs": {"self": "a"}, "outputs": ["b"]},
            {"op": "cos", "inputs": {"self": "b"}, "outputs": ["c"]}, {"op": "sum", "inputs": {"self": "c"}, "outputs": ["d"]}],
    "outputs": ["d"]})");
  CHECK(plan_on(model, "x=1").plan.summary.peak_memory_bytes == 3 * 400);
}

TEST_CASE("an unknown operator with known results is replicated") {
  const std::string graph =
      R"j({"inputs": [{"name": "x", "shape": [8], "dtype": "float32", "placement": ["S(0)"]}],
    "ops": [{"op": "mine.magic", "inputs": {"x": "x"}, "outputs": [%]}], "outputs": ["y"]})j";
  const auto with_result = [&](const std::string& result) {
    return model_from(std::string(graph).replace(graph.find('%'), 1, result));
  };
  const PlannedProgram planned =
      plan_on(with_result(R"({"name": "y", "shape": [3], "dtype": "float32"})"), "x=2");
  CHECK(planned.plan.summary.fallback_ops == 1);
  CHECK(collectives_of(planned) == "all_gather:x");
  CHECK_THROWS_WITH(with_result(R"("y")"), says("ops[0] (mine.magic): unknown operator"));
}

TEST_CASE("a mesh of three axes is searched whole, and any plan on it runs") {
  const std::string strategy = GENERATE("auto", "random", "eager", "fsdp+tp");
  const PlannedProgram planned = plan_on(example_model("tiny/llama-train.pt2"), "a=2,b=3,c=2", strategy, 3);
  CHECK_FALSE(planned.plan.is_narrowed);
  CHECK(run(planned).ok());
}
