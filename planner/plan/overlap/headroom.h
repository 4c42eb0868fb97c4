#pragma once

#include <array>
#include <vector>

#include "planner/plan/overlap/async_reshards.h"

namespace dtplan {

/// The memory that is left at each command for transits to be held longer in.
class Slack {
 public:
  Slack(const Plan& plan, const Program& program, const std::vector<Transit>& transits);

  /// How far from `from` towards `wanted` there is room for `bytes` more.
  int reach(int from, int wanted, int64_t bytes, Transit::Kind kind) const;
  /// Holds `bytes` more at the commands beyond `from`, as far as `to`.
  void take(int from, int to, int64_t bytes, Transit::Kind kind);

 private:
  std::vector<int64_t> free_;
  std::array<std::vector<int64_t>, 2> allowed_;  ///< What may still be in flight: of weights, and of results.
};

}  // namespace dtplan
