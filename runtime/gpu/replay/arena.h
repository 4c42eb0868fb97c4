#pragma once

#include "runtime/gpu/record/command_buffer.h"

/// Static memory planning: where a command buffer's buffers lie in one arena. This is dynamic storage
/// allocation, which is NP-hard, by the greedy-by-size heuristic: buffers go from largest to smallest, each
/// to the lowest offset that is free for its whole lifetime.
namespace dtplan::runtime::gpu {

/// Each figure is a peak over the step, and includes the one before.
struct ArenaSize {
  int64_t tensors = 0;  ///< The program's values, which is what a plan counts.
  int64_t live = 0;     ///< With workspaces, packed copies and what ops make on the way.
  int64_t bytes = 0;    ///< With alignment and gaps.
};

/// Gives each buffer an offset, so that those which are live together do not meet. If `overlaps`, all that a
/// collective touches stays live until compute needs its result, so that compute never waits for the bytes.
ArenaSize lay_out(CommandBuffer& recording, bool overlaps);

}  // namespace dtplan::runtime::gpu
