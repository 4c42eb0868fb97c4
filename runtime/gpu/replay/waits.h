#pragma once

#include <array>
#include <vector>

#include "runtime/gpu/record/command_buffer.h"

/// Hazard analysis between streams. A call waits for another stream's call if it reads what that wrote, or
/// writes bytes of the arena that it used (read after write, write after read, write after write). Each
/// stream keeps a vector clock of what it has waited for, so that no wait is repeated.
namespace dtplan::runtime::gpu {

/// By stream: the call that one must wait for, or -1.
using Waits = std::array<int, kStreams>;

/// By call, for a command buffer that is laid out.
std::vector<Waits> waits_of(const CommandBuffer& recording, Round round);

}  // namespace dtplan::runtime::gpu
