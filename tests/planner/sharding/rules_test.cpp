#include "planner/base/text.h"
#include "planner/problem/split_catalog.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

struct Row {
  std::string why, op, attrs;
  std::vector<std::array<std::string, 3>> operands;  ///< Name, shape, placement. A name "index..." is int64.
  std::string result, collectives;
};

/// What the rules alone make of the operands' placements: the first result's, and the collectives inside.
std::pair<std::string, std::string> derive(const Row& row, const Mesh& mesh) {
  std::vector<std::string> inputs;
  std::vector<std::string> arguments;
  for (const auto& [name, shape, placement] : row.operands) {
    inputs.push_back(fmt::format(R"({{"name": "{}", "shape": {}, "dtype": "{}", "placement": "{}"}})", name,
                                 shape, name.starts_with("ind") ? "int64" : "float32", placement));
    arguments.push_back(fmt::format(R"("{0}": "{0}")", name));
  }
  const Model model = model_from(fmt::format(
      R"({{"inputs": [{}], "ops": [{{"op": "{}", "inputs": {{{}}}, "attrs": {{{}}}, "outputs": ["y"]}}], "outputs": ["y"]}})",
      join(inputs, ","), row.op, join(arguments, ","), row.attrs));
  const Node& node = model.graph.nodes[0];
  const Pins pins(model, mesh);
  const Splitter splitter(node.body());
  std::vector<Split> splits;
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    std::vector<Demand> demands;
    for (int slot = 0; slot < count(node.inputs); ++slot)
      demands.push_back({slot, pins.tensors.at(node.inputs[slot])[axis]});
    const std::optional<Split> split = splitter.split(demands);
    if (!split || std::ranges::any_of(demands, [&](const Demand& demand) {
          return split->values[demand.value].made != demand.placement;
        }))
      return {"illegal", ""};
    splits.push_back(*split);
  }
  const std::optional<ShardedBody> sharded = combine_splits({&splits[0], &splits[1]}, mesh);
  if (!sharded) return {"illegal", ""};
  std::vector<std::string> inside;
  for (const ShardedBody::Entry& entry : sharded->values) {
    if (entry.reduced_axes != 0)
      inside.push_back(to_string(entry.made[std::countr_zero(entry.reduced_axes)].reduction));
  }
  return {join(format_placement(strategy_of(node.body(), *sharded).outputs[0],
                                node.body().result_type(0).shape, mesh),
               ","),
          join(inside, " ")};
}

}  // namespace

TEST_CASE("an operator's rule follows from its body") {
  const std::string attention = "scaled_dot_product_attention";
  const std::vector<Row> rows = {
      {"rows and columns carry over",
       "mm",
       "",
       {{"self", "[8, 6]", "S(0),R"}, {"mat2", "[6, 4]", "R,S(1)"}},
       "S(0),S(1)",
       ""},
      {"a split contraction leaves a sum",
       "mm",
       "",
       {{"self", "[8, 6]", "R,S(1)"}, {"mat2", "[6, 4]", "R,S(0)"}},
       "R,P(sum)",
       ""},
      {"a product is linear in each side",
       "mm",
       "",
       {{"self", "[8, 6]", "P(sum),R"}, {"mat2", "[6, 4]", "R,P(sum)"}},
       "P(sum),P(sum)",
       ""},
      {"but not in both",
       "mm",
       "",
       {{"self", "[8, 6]", "P(sum),R"}, {"mat2", "[6, 4]", "P(sum),R"}},
       "illegal",
       ""},
      {"one axis splits one factor",
       "mm",
       "",
       {{"self", "[8, 6]", "S(0),R"}, {"mat2", "[6, 4]", "S(1),R"}},
       "illegal",
       ""},
      {"a bias is added once",
       "linear",
       "",
       {{"input", "[8, 6]", "R,S(1)"}, {"weight", "[4, 6]", "R,S(1)"}, {"bias", "[4]", "R,R"}},
       "R,P(sum)",
       ""},
      {"a sum does not pass a curve", "tanh", "", {{"self", "[8]", "P(sum),R"}}, "illegal", ""},
      {"a maximum passes a rising one", "tanh", "", {{"self", "[8]", "P(max),R"}}, "P(max),R", ""},
      {"a maximum of sums is not a sum", "amax", "", {{"self", "[8]", "P(sum),S(0)"}}, "illegal", ""},
      {"batch and sequence survive flattening",
       "view",
       R"("size": [-1, 6])",
       {{"self", "[4, 8, 6]", "S(0),S(1)"}},
       "S(0),S(0,period=8,unit=4)",
       ""},
      {"and come back",
       "view",
       R"("size": [4, 8, 6])",
       {{"self", "[32, 6]", "S(0),S(0,period=8,unit=4)"}},
       "S(0),S(1)",
       ""},
      {"features split into heads",
       "view",
       R"("size": [3, 4, 8])",
       {{"self", "[3, 32]", "R,S(1)"}},
       "R,S(1)",
       ""},
      {"but not into half heads",
       "view",
       R"("size": [3, 3, 8])",
       {{"self", "[3, 24]", "R,S(1)"}},
       "illegal",
       ""},
      {"a fused projection is sliced by heads",
       "slice",
       R"("dim": 1, "start": 8, "end": 16)",
       {{"self", "[3, 24]", "R,S(1,period=8,unit=4)"}},
       "R,S(1)",
       ""},
      {"softmax over a split dim",
       "_softmax",
       R"("dim": 1)",
       {{"self", "[8, 6]", "S(0),S(1)"}},
       "S(0),S(1)",
       "max sum"},
      {"a split vocabulary",
       "embedding",
       "",
       {{"weight", "[9, 4]", "R,S(0)"}, {"indices", "[8]", "S(0),R"}},
       "S(0),P(sum)",
       ""},
      {"query heads follow key heads",
       attention,
       "",
       {{"query", "[2, 8, 6, 4]", "S(2),S(1)"},
        {"key", "[2, 2, 6, 4]", "R,S(1)"},
        {"value", "[2, 2, 6, 4]", "R,S(1)"}},
       "S(2),S(1)",
       ""},
      {"keys stay whole",
       attention,
       "",
       {{"query", "[2, 6, 4]", "R,R"}, {"key", "[2, 6, 4]", "R,S(1)"}, {"value", "[2, 6, 4]", "R,S(1)"}},
       "illegal",
       ""},
  };
  for (const Row& row : rows) {
    CAPTURE(row.why);
    const auto [result, collectives] = derive(row, Mesh::parse("x=2,y=2"));
    CHECK(result == row.result);
    CHECK(collectives == row.collectives);
  }
}
