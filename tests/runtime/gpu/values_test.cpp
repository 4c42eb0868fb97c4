#include <cstdlib>
#include <sstream>

#include "planner/base/text.h"
#include "planner/io/documents.h"
#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/io/text/files.h"
#include "planner/step/passes/backward.h"
#include "runtime/check/inputs.h"
#include "runtime/host/elements.h"
#include "tests/runtime/gpu/support.h"
#include "tests/support/cases.h"
#include "tests/support/catch.h"

// These run on the double in CI, and on a GPU in scripts/gpu-check.
using namespace dtplan;
using namespace dtplan::test;

namespace {

std::string setting(const char* name, const std::string& otherwise) {
  const char* given = std::getenv(name);
  return given == nullptr ? otherwise : given;
}

Trial trial_of(const std::string& mesh, const std::string& op, const std::vector<std::string>& inputs,
               const std::string& attributes = "", int results = 1) {
  return {fmt::format("{}({}; {}) on {}", op, join(inputs, ", "), attributes, mesh),
          plan_on(one_op(op, inputs, attributes, results), mesh, "eager")};
}

/// Attention and its backward pass, on the forward's own results.
Trial attention_trial(const std::string& dtype, int key_heads, const std::string& mask, bool is_causal,
                      const std::string& split) {
  const auto tensor = [&](const char* name, int heads, bool is_key) {
    return fmt::format(R"j({{"name": "{}", "shape": [2, {}, 32, 16], "dtype": "{}", "placement": ["{}"]}})j",
                       name, heads, dtype, is_key && split == "S(2)" ? "R" : split);
  };
  const std::string operands = std::string(R"("query": "q", "key": "k", "value": "v")") +
                               (mask.empty() ? "" : R"(, "attn_mask": "m")");
  const std::string graph = fmt::format(
      R"({{"inputs": [{0}, {1}, {2}, {3}{4}],
      "ops": [{{"op": "{5}", "inputs": {{{6}}}, "attrs": {{{7}}}, "outputs": ["y", "lse"]}},
              {{"op": "{5}_backward", "inputs": {{{6}, "grad_out": "g", "out": "y", "logsumexp": "lse"}}, "attrs": {{{7}}},
                "outputs": ["dq", "dk", "dv"]}}],
      "outputs": [{{"name": "y"}}, {{"name": "lse"}}, {{"name": "dq"}}, {{"name": "dk"}}, {{"name": "dv"}}]}})",
      tensor("q", 4, false), tensor("k", key_heads, true), tensor("v", key_heads, true),
      tensor("g", 4, false),
      mask.empty() ? "" : fmt::format(R"(, {{"name": "m", "shape": [2, 1, 32, 32], "dtype": "{}"}})", mask),
      "_scaled_dot_product_flash_attention_for_cpu", operands,
      fmt::format(R"("dropout_p": 0, "is_causal": {})", is_causal));
  return {fmt::format("attention in {}, {} key heads, mask '{}', causal {}, {}", dtype, key_heads, mask,
                      is_causal, split),
          plan_on(model_from(graph), "x=2", "eager")};
}

/// An op on parameters of one shape, with the backward pass that --train derives.
Trial derived_trial(const std::string& op, const std::vector<std::string>& names, const std::string& shape,
                    const std::string& attributes) {
  std::vector<std::string> inputs, arguments;
  for (const std::string& name : names) {
    inputs.push_back(fmt::format(R"({{"name": "{}", "shape": {}, "dtype": "float16", "kind": "parameter"}})",
                                 name, shape));
    arguments.push_back(fmt::format(R"("{0}": "{0}")", name));
  }
  Model model = model_from(fmt::format(R"({{"inputs": [{}], "outputs": [{{"name": "loss"}}],
    "ops": [{{"op": "{}", "inputs": {{{}}}, "attrs": {{{}}}, "outputs": ["y"]}},
            {{"op": "exp", "inputs": {{"self": "y"}}, "outputs": ["z"]}}, {{"op": "sum", "inputs": {{"self": "z"}}, "outputs": ["loss"]}}]}})",
                                       join(inputs, ","), op, join(arguments, ","), attributes));
  add_backward_pass(model);
  return {"the derived backward of " + op, plan_on(model, "x=2", "eager")};
}

}  // namespace

TEST_CASE("every operator gives PyTorch's values on GPU ranks", "[cases]") {
  // Several processes can share a file, by taking different firsts.
  const int stride = std::stoi(setting("DTPLAN_CASE_STRIDE", std::to_string(default_case_stride())));
  const int first = std::stoi(setting("DTPLAN_CASE_FIRST", "0"));
  std::istringstream lines(
      io::read_text(setting("DTPLAN_CASES", source_path("tests/data/op_cases.jsonl.gz"))));
  std::vector<Trial> trials;
  int index = 0;
  for (std::string line; std::getline(lines, line); ++index) {
    if (index % stride != first) continue;
    Case entry = case_from(line);
    const std::string mesh = entry.model.mesh ? to_string(*entry.model.mesh)
                             : index % 5 == 0 ? "x=2,y=2"
                                              : "x=2";
    const char* strategy = entry.model.mesh ? "auto" : "random";
    trials.push_back({entry.id, plan_on(entry.model, mesh, strategy, index), entry.inputs, entry.expected});
  }
  REQUIRE_FALSE(trials.empty());
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
  fmt::print("{} cases\n", trials.size());
}

TEST_CASE("real models give PyTorch's loss and gradients on GPU ranks", "[models]") {
  std::vector<Trial> trials;
  for (const auto& [name, mesh, strategy] : {std::tuple("llama-train", "dp=2,tp=2", "fsdp+tp"),
                                             {"gpt2-train", "dp=2", "random"},
                                             {"bert-forward", "tp=3", "tp"}}) {
    const std::string stem = source_path("examples/tiny/").string() + name;
    trials.push_back({name, plan_on(example_model(fmt::format("tiny/{}.pt2", name)), mesh, strategy),
                      io::read_safetensors(stem + ".inputs.safetensors"),
                      io::read_safetensors(stem + ".expected.safetensors"),
                      io::Pt2Archive(stem + ".pt2").weights()});
  }
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
  CHECK(run_trial(driver_under_test(), trials[0]).gpu->host_steps == 0);
}

TEST_CASE("optimizers, recomputation, fusion and micro-batches run on GPU ranks", "[steps]") {
  // Its weights are bfloat16, so they have master copies, and its mask is drawn anew in each micro-batch.
  Model dropout = model_from(R"({"inputs": [{"name": "x", "shape": [12, 16], "dtype": "bfloat16"},
      {"name": "w", "shape": [24, 16], "dtype": "bfloat16", "kind": "parameter"}],
    "ops": [{"op": "linear", "inputs": {"input": "x", "weight": "w"}, "outputs": ["h"]},
            {"op": "native_dropout", "inputs": {"input": "h"}, "attrs": {"p": 0.5, "train": true}, "outputs": ["d", "m"]},
            {"op": "sum", "inputs": {"self": "d"}, "outputs": ["loss"]}],
    "outputs": [{"name": "loss"}]})");
  add_backward_pass(dropout);
  const Model llama = example_model("tiny/llama-train.pt2");
  const std::vector<Trial> trials = {
      step_trial(llama, "dp=2,tp=2", "fsdp+tp", {Optimizer::adamw, true, true, 2, Recompute::full}, 2),
      step_trial(llama, "dp=2", "ddp", {Optimizer::sgd, true, false, 2, Recompute::selective}),
      step_trial(dropout, "dp=2", "fsdp", {Optimizer::none, true, false, 3}),
      step_trial(dropout, "dp=2", "auto", {Optimizer::adamw, true, true, 2})};
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
}

TEST_CASE("random plans of random graphs run on GPU ranks", "[plans]") {
  std::vector<Trial> trials;
  for (int seed = 0; seed < 240 / default_case_stride(); ++seed) {
    Dice dice(seed);
    const std::string mesh =
        dice.among(std::vector<std::string>{"x=2", "x=5", "x=2,y=2", "x=3,y=2", "x=2,y=1,z=2"});
    trials.push_back({fmt::format("seed {}", seed),
                      plan_on(random_model(dice, dice.between(1, 9)), mesh, "random", seed)});
  }
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
}

TEST_CASE("kernels are right at the sizes where they change their method", "[sizes]") {
  std::vector<Trial> trials;
  const auto add = [&](const std::string& op, const std::vector<std::string>& inputs,
                       const std::string& attributes = "", int results = 1) {
    trials.push_back(trial_of("x=1", op, inputs, attributes, results));
  };
  // Rows for part of a warp, a warp, a block with and without a tail, and a loop.
  for (const char* input :
       {"float32[70,17]", "float16[5,768]", "bfloat16[3,4096]", "float32[3,1001]", "bfloat16[2,20000]"})
    add("_softmax", {std::string("self:") + input}, R"("dim": -1, "half_to_float": false)");
  add("_log_softmax", {"self:float32[3,40,24]"}, R"("dim": 1, "half_to_float": false)");
  add("native_layer_norm", {"input:bfloat16[9,520]", "weight:bfloat16[520]", "bias:bfloat16[520]"},
      R"("normalized_shape": [520], "eps": 1e-5)", 3);
  add("native_batch_norm", {"input:float32[9,2,64,60]"}, R"("training": true, "momentum": 0.1, "eps": 1e-5)",
      3);
  // Folds in stages, with and without a rest.
  for (const char* input : {"float32[70001]", "int32[40000]", "bfloat16[1027,24]", "float64[256,3]"})
    add("sum.dim_IntList", {std::string("self:") + input}, R"("dim": [0])");
  add("argmax", {"self:float32[2,33001]"}, R"("dim": 1)");
  add("cumsum", {"self:float32[3,5000]"}, R"("dim": 1)");
  add("sort", {"self:float16[3000,3]"}, R"("dim": 0, "descending": true)", 2);
  add("add", {"self:bfloat16[33,48]", "other:float32[48]"});
  add("mul", {"self:float8_e4m3fn[16,3]", "other:float8_e4m3fn[16,1]"});
  // Transposed in registers, and not.
  for (const char* input :
       {"bfloat16[3,136,72]", "float32[2,64,256]", "int64[1,6,10]", "uint8[1,16,24]", "float32[1,67,130]"})
    trials.push_back({input, plan_on(transposed_copy(input), "x=1")});
  add("embedding", {"weight:bfloat16[50,64]", "indices:int64[7,3]"});
  add("native_dropout", {"input:bfloat16[40,32]"}, R"("p": 0.25, "train": true)", 2);
  for (const std::string dtype : {"float16", "bfloat16", "float64", "int32"})
    add("bmm", {"self:" + dtype + "[3,17,40]", "mat2:" + dtype + "[3,40,24]"});
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
}

TEST_CASE("attention and convolution are right where a library runs them", "[libraries]") {
  std::vector<Trial> trials = {attention_trial("bfloat16", 2, "", true, "S(1)"),
                               attention_trial("float16", 4, "", true, "S(2)"),
                               attention_trial("float16", 4, "float16", false, "S(0)"),
                               attention_trial("bfloat16", 2, "bool", false, "S(0)")};
  // The first rows of the mask hide every key.
  Trial& masked = trials.emplace_back(attention_trial("float16", 4, "bool", false, "S(0)"));
  const std::vector<Array> seeded = runtime::gather_inputs(masked.planned.plan, {}, {}, 1);
  std::fill_n(seeded[4].data(), 64, std::byte{0});
  masked.inputs = {{"q", seeded[0]}, {"k", seeded[1]}, {"v", seeded[2]}, {"g", seeded[3]}, {"m", seeded[4]}};
  for (const std::string dtype : {"float32", "bfloat16"}) {
    const std::string geometry =
        R"("stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "transposed": false, "output_padding": [0, 0], "groups": 2)";
    const std::vector<std::string> inputs = {"input:" + dtype + "[4,8,9,7]@S(0)",
                                             "weight:" + dtype + "[16,4,3,3]@R"};
    trials.push_back(
        trial_of("x=2", "convolution", {inputs[0], inputs[1], "bias:" + dtype + "[16]@R"}, geometry));
    trials.push_back(trial_of("x=2", "convolution_backward",
                              {"grad_output:" + dtype + "[4,16,5,7]@S(0)", inputs[0], inputs[1]},
                              geometry + R"(, "bias_sizes": [16], "output_mask": [true, true, true])", 3));
  }
  trials.push_back(
      trial_of("x=2", "conv1d", {"input:float16[2,8,20]@R", "weight:float16[8,8,3]@S(0)"}, R"("stride": 2)"));
  trials.push_back(derived_trial("scaled_dot_product_attention", {"query", "key", "value"}, "[2, 2, 16, 16]",
                                 R"("is_causal": true)"));
  trials.push_back(derived_trial("conv2d", {"input", "weight"}, "[8, 8, 3, 3]", R"("padding": [1, 1])"));
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));

  if (driver_under_test().versions().find("no cuDNN") != std::string::npos) return;
  for (const Trial& trial : trials) {
    CAPTURE(trial.name);
    const std::unique_ptr<runtime::gpu::Device> device = driver_under_test().open(0);
    runtime::gpu::CommandBuffer recording;
    record(recording, *device, trial.planned.program, 1, nullptr, 0);
    for (const auto& [work, routine] : recording.routines)
      CHECK_FALSE(std::holds_alternative<runtime::gpu::Gemm>(work));
  }
}

TEST_CASE("rings are right on GPU ranks, with the library's attention on each piece", "[libraries]") {
  PlanOptions options{io::open_cluster(source_path("tests/data/slow.cluster.json"))};
  std::vector<Trial> trials;
  for (const char* rows : {"S(2)", "S(2,period=768,unit=384)"}) {
    const auto tensor = [&](const char* name) {
      return fmt::format(
          R"j({{"name": "{}", "shape": [1, 1, 1536, 8], "dtype": "float16", "placement": ["{}"]}})j", name,
          rows);
    };
    const std::string graph = fmt::format(
        R"j({{"inputs": [{0}, {1}, {2}, {3}],
        "ops": [{{"op": "{4}", "inputs": {{{5}}}, "attrs": {{{6}}}, "outputs": ["y", "lse"]}},
                {{"op": "{4}_backward", "inputs": {{{5}, "grad_out": "g", "out": "y", "logsumexp": "lse"}},
                  "attrs": {{{6}}}, "outputs": ["dq", "dk", "dv"]}}],
        "outputs": [{{"name": "dq"}}, {{"name": "dk", "placement": ["{7}"]}}, {{"name": "dv", "placement": ["{7}"]}}]}})j",
        tensor("q"), tensor("k"), tensor("v"), tensor("g"), "_scaled_dot_product_flash_attention_for_cpu",
        R"("query": "q", "key": "k", "value": "v")", R"("dropout_p": 0, "is_causal": true)", rows);
    trials.push_back({rows, make_plan(model_from(graph), Mesh::parse("x=2"), options)});
  }
  const size_t attentions = trials.size();
  options.recipes.microbatches = 2;
  Model mlp = model_from(
      R"j({"inputs": [{"name": "x", "shape": [2, 16, 32], "dtype": "float32", "placement": ["S(1)"]},
      {"name": "up", "shape": [64, 32], "dtype": "float32", "kind": "parameter", "placement": ["S(0)"]},
      {"name": "down", "shape": [32, 64], "dtype": "float32", "kind": "parameter", "placement": ["S(1)"]}],
    "ops": [{"op": "linear", "inputs": {"input": "x", "weight": "up"}, "outputs": ["h"]},
            {"op": "linear", "inputs": {"input": "h", "weight": "down"}, "outputs": ["y"]},
            {"op": "sin", "inputs": {"self": "y"}, "outputs": ["z"]}, {"op": "sum", "inputs": {"self": "z"}, "outputs": ["loss"]}],
    "outputs": [{"name": "loss"}]})j");
  add_backward_pass(mlp);
  trials.push_back({"matmuls", make_plan(mlp, Mesh::parse("x=4"), options)});
  for (const Trial& trial : trials) {
    CAPTURE(trial.name);
    CHECK(std::ranges::count_if(trial.planned.plan.instructions, &Instruction::ring) >=
          (trial.name == "matmuls" ? 1 : 2));
  }
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));

  if (driver_under_test().versions().find("no cuDNN") != std::string::npos) return;
  for (size_t index = 0; index < attentions; ++index) {
    const std::unique_ptr<runtime::gpu::Device> device = driver_under_test().open(0);
    runtime::gpu::CommandBuffer recording;
    record(recording, *device, trials[index].planned.program, 0, nullptr, 0);
    for (const auto& [work, routine] : recording.routines)
      CHECK_FALSE(std::holds_alternative<runtime::gpu::Gemm>(work));
  }
}

TEST_CASE("attention keeps the options that the library lacks", "[libraries]") {
  const std::vector<std::string> heads = {"query:float16[2,2,16,8]@S(0)", "key:float16[2,2,16,8]@S(0)",
                                          "value:float16[2,2,16,8]@S(0)"};
  std::vector<Trial> trials;
  for (const char* option : {R"("is_causal": true)", R"("window": 3)", R"("chunk": 4)", R"("softcap": 0.1)"})
    trials.push_back(trial_of("x=2", "dtplan.attention", heads, option, 2));
  for (const char* more : {"sinks:float16[2]@R", "segments:int64[2,16]@S(0)"})
    trials.push_back(trial_of("x=2", "dtplan.attention", {heads[0], heads[1], heads[2], more}, "", 2));
  CHECK_THAT(failures_of(trials), Catch::Matchers::Equals(""));
}

TEST_CASE("an index out of range on one GPU rank ends the run, and is named", "[faults]") {
  Trial trial = trial_of("x=2", "embedding", {"weight:float32[4,2]@R", "indices:int64[2]@S(0)"});
  trial.inputs = {{"weight", runtime::array_of<double>({{4, 2}, DType::float32}, std::vector<double>(8, 1))},
                  {"indices", runtime::array_of<int64_t>({{2}, DType::int64}, {0, 4})}};
  const auto& [plan, program] = trial.planned;
  const std::vector<Array> inputs = runtime::gather_inputs(plan, trial.inputs, {}, 0);
  CHECK_THROWS_WITH(run_on_gpus(driver_under_test(), program, &inputs, {{2}}),
                    says("aten.embedding.default): index 4 is out of range for a dim of size 4"));
}
