#include "planner/io/documents.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/io/plans/plan_json.h"
#include "planner/plan/verify.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;
using io::Json;

namespace {

const std::string kGraph = R"j({"format": "dtplan.graph/1",
  "inputs": [{"name": "x", "shape": [4, 6], "dtype": "float32", "placement": ["S(0)"]}],
  "ops": [{"op": "aten.sum", "inputs": {"self": "x"}, "attrs": {"dim": [0]}, "outputs": ["y"]}],
  "outputs": [{"name": "y"}]})j";

std::string edited(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

Model model_in(const std::string& contents) {
  const ScratchFolder folder;
  return std::get<Model>(io::open_document(folder.write("graph.json", contents)).contents);
}

Json& first_step_with(Json& plan, const std::string& key, const std::string& value) {
  return *std::find_if(plan["steps"].begin(), plan["steps"].end(),
                       [&](const Json& step) { return step.value(key, "") == value; });
}

}  // namespace

TEST_CASE("a graph saved in an ordinary way reads as the clean one") {
  std::string utf16 = "\xff\xfe";
  for (const char letter : kGraph) utf16 += {letter, '\0'};
  const std::string clean = io::model_to_json(model_in(kGraph), 0, 1);
  for (const std::string& variant :
       {"\xef\xbb\xbf" + kGraph, utf16, edited(kGraph, "\n", "\r\n"),
        edited(kGraph, "\n", " // a \"note\n /* , */"), edited(kGraph, "[4, 6]", "[4.0, 6,]"),
        edited(kGraph, "float32", "torch.Float32"), edited(kGraph, "aten.sum", "sum"),
        edited(kGraph, R"({"name": "y"})", R"("y")")}) {
    CHECK(io::model_to_json(model_in(variant), 0, 1) == clean);
  }
}

TEST_CASE("a bad graph is refused with the place, the cause and a remedy") {
  const std::vector<std::array<std::string, 3>> rows = {
      {"placement", "placment", "graph.json: inputs[0]: unknown key \"placment\"; did you mean 'placement'?"},
      {R"("dtype")", R"("shape": [], "dtype")", "inputs[0]: key \"shape\" is given twice; keep one"},
      {R"("self": "x")", R"("self": "z")", "ops[0].inputs.self: there is no tensor named 'z'"},
      {R"(["y"])", R"(["x"])", "ops[0] (aten.sum): two tensors are named 'x'; rename one"},
      {R"(["y"])", R"(["y", "z"])", "it has 1 results, but 2 are named"},
      {"[0]", "[2]", "dim 2 is out of range for a tensor of 2 dims; use -2 to 1"},
      {R"("dim")", R"("axis")", "there is no argument 'axis'; aten.sum takes (Tensor self"},
      {"aten.sum", "aten.summ", "unknown operator; did you mean 'aten.sum.default'?"},
      {"[4, 6]", "[4, -6]", "inputs[0].shape: shape [4, -6] has a negative size"},
      {"[4, 6]", "[4294967296, 4294967296]", "is too large"},
      {"float32", "float31", "inputs[0].dtype: 'float31' is not a dtype"},
      {"graph/1", "graph/2", "use a newer dtplan"},
      {R"("ops":)", R"("ops")", "not valid JSON: parse error at line 3"},
      {"[0]", std::string(1000, '['), "nests deeper than 256 levels"},
  };
  for (const auto& [from, to, message] : rows)
    CHECK_THROWS_WITH(model_in(edited(kGraph, from, to)), says(message));
}

TEST_CASE("an export gives kinds, paths, gradients and modules, with subgraphs inlined") {
  const Graph train = example_model("tiny/llama-train.pt2").graph;
  CHECK(std::ranges::count(train.inputs, InputKind::parameter, &GraphInput::kind) == 21);
  CHECK(std::ranges::count(train.inputs, InputKind::buffer, &GraphInput::kind) == 2);
  CHECK(train.inputs[train.outputs[1].gradient_of].path == "model.model.embed_tokens.weight");
  CHECK(train.nodes[train.tensors[train.find("mm")].producer].module ==
        "model.model.layers.0.self_attn.q_proj");

  const Graph forward = example_model("tiny/llama-forward.pt2").graph;
  CHECK(std::ranges::none_of(forward.nodes, [](const Node& node) { return node.operation->is_fallback(); }));
  const auto cos = std::ranges::find(forward.nodes, "aten.cos.default",
                                     [](const Node& node) { return node.operation->name; });
  REQUIRE(cos != forward.nodes.end());
  CHECK(cos->module == "model.model.rotary_emb");
}

TEST_CASE("symbolic sizes are evaluated") {
  const io::DimValues symbols = {{"s0", 7}};
  CHECK(io::evaluate_size("Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Integer(-1))",
                          symbols) == 13);
  CHECK(io::evaluate_size("FloorDiv(Symbol('s0'), Integer(2))", symbols) == 3);
  CHECK(io::evaluate_size("2*s0**2 - ((s0 + 2)//4) + Mod(-s0, 4) - 1", symbols) == 96);
  CHECK_THROWS_WITH(io::evaluate_size("s0/2", symbols), says("cannot evaluate"));
  CHECK_THROWS_WITH(io::evaluate_size("Symbol('u0')", symbols), says("give --dim u0=SIZE"));
}

TEST_CASE("damaged binary files are refused") {
  const ScratchFolder folder;
  const auto halved = [&](const std::string& name) {
    const std::string whole = io::read_file(source_path("examples/" + name));
    return folder.write("cut", whole.substr(0, whole.size() / 2));
  };
  CHECK_THROWS_WITH(io::open_document(halved("tiny/llama-train.pt2")), says("cut short"));
  CHECK_THROWS_WITH(io::open_document(halved("llama3-8b-train.json.gz")), says("cut short"));
  CHECK_THROWS_WITH(io::read_safetensors(halved("tiny/llama-train.expected.safetensors")), says("cut short"));
}

TEST_CASE("a plan reads back as it was written, and any edit that matters is rejected") {
  const Plan original = plan_on(example_model("tiny/llama-train.pt2"), "dp=2,tp=3", "fsdp+tp").plan;
  const std::string text = io::plan_to_json(original, "", 2);
  const Json clean = io::parse_json(text);
  CHECK(io::plan_to_json(io::plan_from_json(io::Field(clean)), "", 1) == text);
  CHECK_NOTHROW(verify(io::plan_from_json(io::Field(clean))));

  const auto rejects = [&](const std::string& message, const std::function<void(Json&)>& edit) {
    CAPTURE(message);
    Json plan = clean;
    edit(plan);
    try {
      verify(io::plan_from_json(io::Field(plan)));
      FAIL("the plan was accepted");
    } catch (const Rejection& rejection) {
      CHECK_THAT(rejection.what(), says(message));
    }
  };
  for (const auto& field : clean["summary"].items()) {
    const std::string& key = field.key();
    rejects("summary." + key, [&](Json& plan) {
      Json& claim = plan["summary"][key];
      (claim.is_object() ? claim.front() : claim) = 1'000'000'000;
    });
  }
  rejects("time_us is 1", [](Json& plan) { first_step_with(plan, "move", "all_gather")["time_us"] = 1; });
  rejects("comm_bytes is 1",
          [](Json& plan) { first_step_with(plan, "move", "all_gather")["comm_bytes"] = 1; });
  rejects("is all_gather over",
          [](Json& plan) { first_step_with(plan, "move", "all_gather")["move"] = "local"; });
  rejects("a step is missing", [](Json& plan) {
    plan["steps"].erase(&first_step_with(plan, "move", "reduce_scatter") - &plan["steps"][0]);
  });
  rejects("no rule gives", [](Json& plan) {
    first_step_with(plan, "op", "aten.mm.default")["outputs"][0] = {"R", "R"};
  });
  rejects("marked as a view",
          [](Json& plan) { first_step_with(plan, "op", "aten.mm.default")["view"] = true; });
  rejects("no step hands over", [](Json& plan) { plan["steps"].erase(plan["steps"].size() - 1); });
  rejects("names a dim that shape", [](Json& plan) { plan["outputs"][0]["placement"][0] = "S(3)"; });
  rejects("it is pinned to [R, R]", [](Json& plan) { plan["graph"]["inputs"][0]["placement"] = {"R", "R"}; });
  rejects("over its limit", [](Json& plan) { plan["memory_limit_bytes"] = 1000; });
  rejects("time_us", [](Json& plan) { plan["cluster"]["gpu"]["launch_us"] = 1; });
}
