#pragma once

#include <vector>

#include "planner/plan/program.h"

namespace dtplan {

/// What the fullest rank holds, command by command.
struct MemoryProfile {
  /// The storage of one value, which its views share.
  struct Block {
    int value;
    int64_t bytes;
    int first, last;  ///< The commands that it is held through, both included.
    MemoryKind kind;
  };
  std::vector<Block> blocks;
  std::vector<MemoryParts> in_use;  ///< By command.
  int peak_command = 0;
};

/// `is_padded` counts every row of a ragged tensor, as dtplan's own backends store them.
MemoryProfile memory_profile(const Program& program, bool is_padded = false);
/// The peak of that.
int64_t padded_peak_bytes(const Program& program);
int64_t total(const MemoryParts& parts);

}  // namespace dtplan
