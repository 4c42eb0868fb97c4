#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "planner/sharding/placement.h"

namespace dtplan {

/// `local` slices a replicated tensor, makes it partial or leaves it on a submesh, or scales a partial sum
/// into an average or back. The others are collectives.
enum class MoveKind : uint8_t {
  local,
  all_gather,
  reduce_scatter,
  all_reduce,
  all_to_all,
  broadcast,
  permute
};

std::string_view to_string(MoveKind kind);

/// One collective or local operation of a reshard, within each group of ranks that differ only along `axes`.
struct Move {
  MoveKind kind = MoveKind::local;
  AxisSet axes = 0;

  bool is_collective() const { return kind != MoveKind::local; }
  bool operator==(const Move&) const = default;
};

/// "all_gather over dp,tp"
std::string to_string(const Move& move, const Mesh& mesh);

/// The single move that turns `from` into `to`, if there is one.
std::optional<Move> find_move(const Placement& from, const Placement& to);

/// The bytes that arrive at ranks from other ranks, summed over the mesh. In a group of n, a rank that ends
/// with b bytes receives b(n-1)/n in an all-gather or an even all-to-all, b(n-1) in a reduce-scatter, and
/// 2b(n-1)/n in an all-reduce, which counts as a reduce-scatter and an all-gather.
/// Every row of a ragged tensor counts.
double bytes_moved(const Move& move, const TensorType& type, const Placement& from, const Placement& to,
                   const Mesh& mesh);

}  // namespace dtplan
