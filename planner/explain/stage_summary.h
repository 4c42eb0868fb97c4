#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// One stage of a finished plan's pipeline.
struct StageSummary {
  int rank = 0;
  std::string modules{};  ///< Those of its first and last weight: "embed_tokens to layers.7.mlp.down_proj".
  int64_t weight_bytes = 0;
  Recompute recompute = Recompute::none;
  Nanoseconds forward = 0, backward = 0;  ///< For one micro-batch.
  int in_flight = 0;
  int64_t peak_bytes = 0;   ///< Of its rank.
  Nanoseconds waiting = 0;  ///< Its rank's, for other stages.
};

/// Empty with no pipeline.
std::vector<StageSummary> summarise_stages(const Program& program);

}  // namespace dtplan
