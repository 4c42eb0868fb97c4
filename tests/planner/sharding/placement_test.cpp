#include "planner/sharding/move.h"
#include "planner/sharding/placement_text.h"
#include "runtime/host/region.h"
#include "tests/support/catch.h"

using namespace dtplan;

namespace {

Placement placed(const std::string& text, const Shape& shape, const Mesh& mesh) {
  return parse_placement(split_placement(text), {shape}, mesh);
}

std::vector<int64_t> shard_sizes(const std::string& text, int64_t size, const std::string& mesh_text) {
  const Mesh mesh = Mesh::parse(mesh_text);
  std::vector<int64_t> sizes;
  for (int rank = 0; rank < mesh.rank_count(); ++rank)
    sizes.push_back(local_shape({size}, placed(text, {size}, mesh), mesh, rank)[0]);
  return sizes;
}

}  // namespace

TEST_CASE("shards follow torch.chunk, and nest in mesh order") {
  CHECK(shard_sizes("S(0)", 10, "x=4") == Shape{3, 3, 3, 1});
  CHECK(shard_sizes("S(0)", 5, "x=4") == Shape{2, 2, 1, 0});
  CHECK(shard_sizes("S(0),S(0)", 7, "x=2,y=3") == Shape{2, 2, 0, 1, 1, 1});
  CHECK(shard_sizes("S(0),S(0)", 10, "x=2,y=3") == Shape{2, 2, 1, 2, 2, 1});
  CHECK(shard_sizes("R,S(0)", 0, "x=1,y=2") == Shape{0, 0});
}

TEST_CASE("a part of a dim can be sharded") {
  const Mesh mesh = Mesh::parse("dp=2,sp=2");
  const Shape shape = {16};  // As [4, 4].
  const Placement placement = placed("S(0),S(0,period=4,unit=1)", shape, mesh);
  CHECK(runtime::Region{shape, placement, mesh, 3}.indices(0) == Shape{10, 11, 14, 15});
  CHECK(placed(to_string(format_placement(placement, shape, mesh)), shape, mesh) == placement);
  CHECK(placed("S(0,period=16,unit=4),R", shape, mesh) == placed("S(0),R", shape, mesh));
}

TEST_CASE("DTensor's spellings are read") {
  const Mesh mesh = Mesh::parse("x=2,y=2");
  const auto respelt = [&](const std::string& text) {
    return to_string(format_placement(placed(text, {4, 4}, mesh), {4, 4}, mesh));
  };
  CHECK(respelt("Shard(dim=1), Replicate()") == "[S(1), R]");
  CHECK(respelt("(Partial(), shard(-1))") == "[P(sum), S(1)]");
  CHECK(respelt("Partial(reduce_op='max'),P(norm2)") == "[P(max), P(norm2)]");
}

TEST_CASE("a bad placement or mesh says what to do") {
  const Mesh mesh = Mesh::parse("x=2");
  CHECK_THROWS_WITH(placed("S(2)", {4, 4}, mesh),
                    "S(2) names a dim that shape [4, 4] lacks; name a dim below 2, or R");
  CHECK_THROWS_WITH(placed("R,R", {4}, mesh), says("give one entry an axis"));
  CHECK_THROWS_WITH(placed("P(median)", {4}, mesh), says("is not a placement"));
  CHECK_THROWS_WITH(Mesh::parse("dp=2,dp=2"), says("two mesh axes are named 'dp'"));
  CHECK_THROWS_WITH(Mesh::parse("dp=0"), says("give it 1 or more"));
  CHECK_THROWS_WITH(Mesh::parse("dp4"), says("write NAME=SIZE"));
}

TEST_CASE("one move does one kind of thing") {
  const Mesh mesh = Mesh::parse("x=2,y=2");
  const auto kind = [&](const std::string& from, const std::string& to, int64_t rows = 8) {
    const std::optional<Move> move = find_move(placed(from, {rows, 8}, mesh), placed(to, {rows, 8}, mesh));
    return std::string(move ? to_string(move->kind) : "none");
  };
  CHECK(kind("S(0),S(0)", "R,R") == "all_gather");
  CHECK(kind("P(sum),R", "S(1),R") == "reduce_scatter");
  CHECK(kind("S(0),R", "S(1),R") == "all_to_all");
  CHECK(kind("S(0),S(1)", "S(1),S(0)") == "permute");
  CHECK(kind("R,R", "S(0),P(sum)") == "local");
  CHECK(kind("S(0),P(sum)", "R,R") == "none");
  CHECK(kind("S(0),S(0)", "R,S(0)", 7) == "none");  // The inner axis's chunks depend on the outer's.
  CHECK(kind("P(max),P(sum)", "P(max),R") == "all_reduce");
  CHECK(kind("P(max),P(sum)", "R,P(sum)") == "none");  // The maximum is of the sums.
}
