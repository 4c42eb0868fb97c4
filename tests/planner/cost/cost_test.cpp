#include "planner/base/text.h"
#include "planner/cost/collectives.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/hardware/presets.h"
#include "planner/cost/kernel_time.h"
#include "planner/io/hardware/hardware_json.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

constexpr int64_t kGb = 1'000'000'000;

double seconds(Nanoseconds time) { return static_cast<double>(time) / 1e9; }

double gather_seconds(const std::string& mesh_text, AxisSet axes) {
  const CostModel costs(Mesh::parse(mesh_text), default_cluster());
  return seconds(
      costs.move_time({MoveKind::all_gather, axes}, 64 * kGb / costs.mesh().group_size(axes), 64 * kGb));
}

PlannedProgram moved(const std::string& mesh, const std::string& shape, const std::string& from,
                     const std::string& to) {
  return plan_on(
      model_from(fmt::format(
          R"({{"inputs": [{{"name": "a", "shape": {}, "dtype": "float32", "placement": "{}"}}], "ops": [],
                                           "outputs": [{{"name": "a", "placement": "{}"}}]}})",
          shape, from, to)),
      mesh);
}

Cluster cluster_from(const std::string& text) {
  return io::cluster_from_json(io::Field(io::parse_json(text)));
}

/// Of one op, whose operands all have one shape and dtype.
double op_seconds(const std::string& op, const std::vector<std::string>& operands, const std::string& shape,
                  const std::string& dtype, const std::string& attributes = "", int results = 1) {
  std::vector<std::string> inputs;
  std::vector<std::string> slots;
  for (const std::string& name : operands) {
    inputs.push_back(fmt::format(R"({{"name": "{}", "shape": {}, "dtype": "{}"}})", name, shape, dtype));
    slots.push_back(fmt::format(R"("{0}": "{0}")", name));
  }
  const Model model = model_from(fmt::format(
      R"({{"inputs": [{}], "ops": [{{"op": "{}", "inputs": {{{}}}, "attrs": {{{}}}, "outputs": ["c"{}]}}], "outputs": ["c"]}})",
      join(inputs, ","), op, join(slots, ","), attributes, results == 2 ? R"(, "d")" : ""));
  return seconds(plan_on(model, "x=1").plan.summary.compute);
}

}  // namespace

TEST_CASE("a collective's rate follows where its axis lies in the network") {
  CHECK(gather_seconds("dp=8,tp=8", 0b10) == Approx(56.0 / 360).epsilon(0.01));
  CHECK(gather_seconds("dp=8,tp=8", 0b01) == Approx(56.0 / 48.4).epsilon(0.01));
  CHECK(gather_seconds("dp=8,tp=8", 0b11) ==
        Approx(63.0 / 325).epsilon(0.02));  // Eight NICs a node work at once.
  CHECK(gather_seconds("dp=2,tp=4", 0b01) == Approx(32.0 / 360).epsilon(0.01));
  CHECK(gather_seconds("dp=4,tp=6", 0b10) >
        2 * gather_seconds("tp=6", 0b1));  // Some groups of six straddle nodes.
}

TEST_CASE("a small collective costs its latency") {
  const CostModel costs(Mesh::parse("tp=8"), default_cluster());
  CHECK(to_microseconds(costs.move_time({MoveKind::all_reduce, 1}, 8, 8)) == Approx(16).margin(1.5));
}

TEST_CASE("a collective goes by the algorithm and the protocol that suit its size and its group") {
  struct Row {
    std::string preset;
    MoveKind kind;
    int ranks, nodes;
    double bytes;
    std::string method;
  };
  const Row row = GENERATE(values<Row>({
      {"h100", MoveKind::all_gather, 8, 1, 1e3, "ring LL"},
      {"h100", MoveKind::all_gather, 16, 2, 1e7, "ring LL128"},
      {"h100", MoveKind::all_gather, 16, 2, 1e10, "ring Simple"},
      {"h100", MoveKind::all_gather, 64, 64, 1e5, "PAT Simple"},
      {"h100", MoveKind::all_reduce, 8, 1, 1e9, "NVLS Simple"},
      {"a100", MoveKind::all_reduce, 8, 1, 1e9, "ring Simple"},
      {"h100", MoveKind::all_reduce, 16, 2, 1e9, "NVLS tree Simple"},
      {"h100", MoveKind::all_reduce, 512, 64, 1e3, "tree LL"},
      {"gb200", MoveKind::all_reduce, 72, 18, 1e9, "NVLS Simple"},
  }));
  CAPTURE(row.preset, row.ranks, row.bytes);
  const Cluster cluster = cluster_from(fmt::format(R"({{"base": "{}"}})", row.preset));
  const auto estimate =
      CollectiveModel(cluster, spread_of(row.ranks, row.nodes, cluster)).estimate(row.kind, row.bytes);
  CHECK(fmt::format("{} {}", estimate.algorithm, estimate.protocol) == row.method);
}

TEST_CASE("a collective is never quicker for being larger, nor for being cut in two") {
  Dice dice(3);
  for (const Cluster& cluster : cluster_presets()) {
    const CostModel costs(Mesh::parse("a=9,b=4,c=8"), cluster);
    for (int trial = 0; trial < 500; ++trial) {
      const Move move{static_cast<MoveKind>(dice.below(7)), static_cast<AxisSet>(1 + dice.below(7))};
      const auto time = [&](int64_t bytes) { return costs.move_time(move, bytes, bytes); };
      const int64_t first = int64_t{1} << dice.below(32);
      const int64_t second = int64_t{1} << dice.below(32);
      REQUIRE(time(first + second) >= time(first));
      REQUIRE(time(first + second) <= time(first) + time(second));
    }
  }
}

TEST_CASE("each level of a cluster file limits only the groups that cross it") {
  const Cluster racks = cluster_from(R"({"base": "h100", "levels": [{}, {"gpus": 32}, {"gb_per_s": 5}]})");
  const CostModel costs(Mesh::parse("rack=4,node=4,gpu=8"), racks);
  const auto gb_per_s = [&](AxisSet axes) {
    const int ranks = costs.mesh().group_size(axes);
    return (ranks - 1) / seconds(costs.move_time({MoveKind::all_gather, axes}, kGb, kGb * ranks));
  };
  CHECK(gb_per_s(0b010) == Approx(48.4).epsilon(0.02));
  CHECK(gb_per_s(0b001) == Approx(5).epsilon(0.02));
  CHECK(gb_per_s(0b011) == Approx(4 * 5).epsilon(0.02));
  CHECK(gb_per_s(0b111) == Approx(32 * 5).epsilon(0.02));
  CHECK_THROWS_WITH(cluster_from(R"({"base": "h100", "levels": [{}, {"gpus": 12}, {}]})"),
                    says("multiple of 8"));
  CHECK_THROWS_WITH(cluster_from(R"({"name": "ours", "gpu": {"name": "ours"}})"), says("memory_bytes"));
}

TEST_CASE("an op takes the longer of its arithmetic, at its operands' rate, and its memory traffic") {
  const Gpu& gpu = default_cluster().gpu;
  const std::string square = "[16384, 16384]";
  CHECK(op_seconds("mm", {"self", "mat2"}, square, "bfloat16") ==
        Approx(0x1p43 / (gpu.half_tflops * gpu.burst_speedup) / 1e12).epsilon(0.03));
  CHECK(op_seconds("mm", {"self", "mat2"}, square, "float32") ==
        Approx(0x1p43 / gpu.float32_tflops / 1e12).epsilon(0.03));
  CHECK(op_seconds("add", {"self", "other"}, square, "bfloat16") ==
        Approx(3 * 0x1p29 / gpu.memory_gb_per_s / 1e9 + gpu.launch_us / 1e6).epsilon(1e-4));
  CHECK(op_seconds("t", {"self"}, square, "bfloat16") == 0);
}

TEST_CASE("a product pays for whole tiles and whole waves") {
  const Gpu& gpu = default_cluster().gpu;
  const auto time = [&](double rows, double columns, double depth = 4096) {
    return matmul_ns(gpu, {1, rows, columns, depth}, 2);
  };
  // 12 x 11 of the largest tiles are one wave on 132 multiprocessors.
  CHECK(time(12 * 256 - 1, 11 * 128) == time(12 * 256, 11 * 128));
  CHECK(time(12 * 256 + 1, 11 * 128) > 1.3 * time(12 * 256, 11 * 128));
  CHECK(time(24 * 256, 11 * 128) == Approx(2 * time(12 * 256, 11 * 128)));
  // One tile is split along its depth, so it does not leave the other multiprocessors idle.
  CHECK(time(128, 128, 1 << 20) < 1.2 * 0x1p35 / (gpu.half_tflops * 1e3));
}

TEST_CASE("attention skips the masked half, and is slower on short sequences") {
  const auto time = [](const std::string& shape, bool is_causal) {
    return op_seconds("scaled_dot_product_attention", {"query", "key", "value"}, shape, "bfloat16",
                      fmt::format(R"("is_causal": {})", is_causal));
  };
  const Gpu& gpu = default_cluster().gpu;
  const double whole = time("[1, 32, 32768, 128]", false);
  CHECK(whole ==
        Approx(0x1p44 / (gpu.half_tflops * gpu.burst_speedup * gpu.attention_share * 1e12)).epsilon(0.02));
  CHECK(time("[1, 32, 32768, 128]", true) == Approx(whole / 2).epsilon(0.02));
  CHECK(time("[4096, 32, 512, 128]", true) > 1.5 * whole / 2);
}

TEST_CASE("a window or a chunk is charged for the scores that it touches") {
  const auto time = [](const std::string& options) {
    return op_seconds("dtplan.attention", {"query", "key", "value"}, "[1, 32, 32768, 128]", "bfloat16",
                      options, 2);
  };
  // As shares of all the scores, with each row's 200 idle keys.
  const auto share = [&](const std::string& options) {
    return time(options) / time(R"("window": 0)") * (1 + 200.0 / 32768) - 200.0 / 32768;
  };
  CHECK(share(R"("is_causal": true, "window": 4096)") == Approx(1.0 / 8 - 1.0 / 128).epsilon(0.01));
  CHECK(share(R"("window": 4096)") == Approx(1.0 / 4 - 1.0 / 64).epsilon(0.01));
  CHECK(share(R"("is_causal": true, "chunk": 8192)") == Approx(1.0 / 8).epsilon(0.01));
  CHECK(share(R"("is_causal": true, "window": 65536)") == Approx(0.5).epsilon(0.01));

  Body body;
  body.causal_rows = {0, 0};
  body.window = 25;
  CHECK(touched_share(body, 100, 0.5) == Approx(0.25));  // Each of the last rows has a whole window.
}

TEST_CASE("a GPU waits for a host that issues ops more slowly than they run") {
  const auto step_us = [](double op_us) {
    Cluster cluster = default_cluster();
    cluster.host.op_us = op_us;
    const Model model =
        model_from(R"({"inputs": [{"name": "a", "shape": [16777216], "dtype": "float32"}], "ops": [
        {"op": "exp", "inputs": {"self": "a"}, "outputs": ["b"]},
        {"op": "sin", "inputs": {"self": "b"}, "outputs": ["c"]}], "outputs": ["c"]})");
    return to_microseconds(make_plan(model, Mesh::parse("x=1"), {cluster}).plan.summary.step_time);
  };
  const double each = step_us(0) / 2;
  CHECK(step_us(10) == Approx(10 + 2 * each));
  CHECK(step_us(500) == Approx(1000 + each));
}

TEST_CASE("a redistribution takes the cheapest route") {
  const std::string large = "[8192, 8192]";
  CHECK(collectives_of(moved("x=4,y=2", large, "R,R", "S(0),P(sum)")).empty());
  CHECK(collectives_of(moved("x=4,y=2", large, "S(0),R", "S(1),R")) == "all_to_all:x");
  CHECK(collectives_of(moved("x=2,y=2", large, "S(0),S(1)", "S(1),S(0)")) == "permute:x,y");
  CHECK(collectives_of(moved("x=4,y=2", "[8, 8]", "P(sum),P(sum)", "R,R")) == "all_reduce:x,y");
  // Across nodes it pays to send an eighth over the slow links, and to gather inside the node.
  CHECK(collectives_of(moved("x=8,y=8", large, "P(sum),R", "R,R")) != "all_reduce:x");
  CHECK(moved("x=4", "[8, 10]", "S(0)", "R").plan.summary.comm_bytes == 6 * 10 * 4);
}

TEST_CASE("every redistribution gives the tensor back, and moves the bytes that it was priced at") {
  const std::vector<std::string> entries = {"R",      "S(0)",   "S(0)",   "S(1)",   "S(1)",
                                            "P(sum)", "P(avg)", "P(max)", "P(min)", "P(product)"};
  Dice dice(7);
  for (int trial = 0; trial < 300; ++trial) {
    const std::string mesh =
        dice.among(std::vector<std::string>{"x=3", "x=2,y=3", "x=2,y=2", "x=4,y=1", "x=2,y=2,z=2"});
    std::string from;
    std::string to;
    for (int axis = 0; axis < Mesh::parse(mesh).axis_count(); ++axis) {
      from += (axis == 0 ? "" : ",") + dice.among(entries);
      to += (axis == 0 ? "" : ",") + dice.among(entries);
    }
    const int rows = dice.below(13);
    const std::string shape = fmt::format("[{}, {}]", rows, dice.between(1, 8));
    CAPTURE(mesh, shape, from, to);
    const PlannedProgram planned = moved(mesh, shape, from, to);
    const RunReport report = run(planned);
    CAPTURE(report.failures);
    CHECK(report.ok());
    CHECK(report.bytes_moved == planned.plan.summary.comm_bytes);
  }
}
