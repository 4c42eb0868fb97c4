#pragma once

#include <array>
#include <vector>

#include "runtime/gpu/record/command_buffer.h"

/// What keeps a command buffer's streams from racing over its buffers.
namespace dtplan::runtime::gpu {

/// By stream: the call that one must wait for, or -1.
using Waits = std::array<int, kStreams>;

/// By call, for a command buffer that is laid out: in the last micro-batch, or in one before it.
std::vector<Waits> waits_of(const CommandBuffer& recording, bool is_last);

}  // namespace dtplan::runtime::gpu
