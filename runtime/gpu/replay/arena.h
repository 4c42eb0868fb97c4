#pragma once

#include "runtime/gpu/record/command_buffer.h"

/// Where a command buffer's buffers lie.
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
