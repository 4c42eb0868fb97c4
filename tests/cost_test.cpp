#include "planner/cost/cost_model.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

constexpr int64_t kGb = 1'000'000'000;

double seconds(Nanoseconds time) { return static_cast<double>(time) / 1e9; }

double gather_seconds(const std::string& mesh_text, AxisSet axes) {
  const CostModel costs(Mesh::parse(mesh_text), cluster_presets().front());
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
  const CostModel costs(Mesh::parse("tp=8"), cluster_presets().front());
  CHECK(to_microseconds(costs.move_time({MoveKind::all_reduce, 1}, 8, 8)) == Approx(16).margin(1.5));
}

TEST_CASE("an op takes the longer of its arithmetic and its memory traffic") {
  const auto time_of = [](const std::string& op) {
    return seconds(
        plan_on(model_from(R"({"inputs": [{"name": "a", "shape": [16384, 16384], "dtype": "bfloat16"},
      {"name": "b", "shape": [16384, 16384], "dtype": "bfloat16"}], "ops": [)" +
                           op + R"(], "outputs": ["c"]})"),
                "x=1")
            .plan.summary.compute);
  };
  CHECK(time_of(R"({"op": "mm", "inputs": {"self": "a", "mat2": "b"}, "outputs": ["c"]})") ==
        Approx(0x1p43 / 700e12).epsilon(0.03));
  CHECK(time_of(R"({"op": "add", "inputs": {"self": "a", "other": "b"}, "outputs": ["c"]})") ==
        Approx(3 * 0x1p29 / 2900e9 + 3e-6).epsilon(1e-4));
  CHECK(time_of(R"({"op": "t", "inputs": {"self": "a"}, "outputs": ["c"]})") == 0);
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
