#pragma once

#include <array>
#include <vector>

#include "planner/plan/overlap/async_reshards.h"

namespace dtplan {

/// The memory that is left at each command for reshards to be held longer in.
class Headroom {
 public:
  Headroom(const Program& program, std::optional<int64_t> memory_limit,
           const std::vector<AsyncReshard>& reshards);

  /// How far from `from` towards `wanted` there is room for `bytes` more.
  int reach(int from, int wanted, int64_t bytes, AsyncReshard::Kind kind) const;
  /// Holds `bytes` more at the commands beyond `from`, as far as `to`.
  void take(int from, int to, int64_t bytes, AsyncReshard::Kind kind);

 private:
  std::vector<int64_t> free_;
  std::array<std::vector<int64_t>, 2> allowed_;  ///< What may still be in flight: of weights, and of results.
};

}  // namespace dtplan
