#pragma once

#include <vector>

#include "planner/plan/program.h"

namespace dtplan {

/// What the fullest rank holds, command by command. In a pipeline that is a rank of the command's stage, in
/// the micro-batch in which it holds the most then, with all others that are in flight.
struct MemoryProfile {
  /// The storage of one value, which its views share.
  struct Block {
    int value;
    int64_t bytes;
    int first, last;  ///< The commands that it is held through, both included.
    MemoryKind kind;
    bool is_lasting = false;  ///< An input, a held weight or a sum, which all micro-batches share.
    bool is_output = false;   ///< The last micro-batch's is kept to the end.
  };
  std::vector<Block> blocks;
  std::vector<MemoryParts> in_use;  ///< By command.
  std::vector<int64_t> peaks{};     ///< By rank of the pipeline.
  /// Where a rank holds the most, with the state of an optimizer outside the step.
  int peak_command = 0, fullest_rank = 0;
  /// By command of a paired program: the last that the other micro-batch has run, if that adds to `in_use`.
  std::vector<int> beside{};
};

/// `is_padded` counts every row of a ragged tensor, as dtplan's own backends store them.
MemoryProfile memory_profile(const Program& program, bool is_padded = false);
/// The peaks of that.
std::vector<int64_t> padded_peaks(const Program& program);
int64_t total(const MemoryParts& parts);

}  // namespace dtplan
