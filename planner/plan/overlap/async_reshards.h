#pragma once

#include <vector>

#include "planner/plan/bucket.h"
#include "planner/plan/timeline.h"

namespace dtplan {

/// Consecutive commands that bring one weight, gradient or new weight into another placement.
struct AsyncReshard {
  enum Kind : uint8_t {
    of_weight,  ///< Its source is there long before it is needed.
    of_result,  ///< Its source has just been made, and nothing needs it soon.
    of_sum,     ///< Likewise, but the source is a sum over micro-batches.
  };
  Kind kind = of_weight;
  std::vector<int> ahead;   ///< Commands, up to the last collective.
  std::vector<int> behind;  ///< Those that then wait for it, and may be put off. Empty for a weight.
  std::vector<Bucket> collectives;
  int after = kNone;  ///< The last earlier command that touches the tensor.
  int64_t source_bytes = 0, made_bytes = 0;
  Lane lane = Lane::node;  ///< Of its longest collective.
  bool is_once = false;
};

/// In the order of the commands, which must be those of one stage.
std::vector<AsyncReshard> find_reshards(const Program& program);

}  // namespace dtplan
