#pragma once

#include <optional>
#include <vector>

#include "runtime/gpu/codegen/expression.h"
#include "runtime/gpu/device/work.h"

/// Loop fusion: writes one kernel for several expressions. With no long reduction (a fold), each thread
/// computes a pack of neighbouring elements. With one, a group of threads shares each row and reduces it by
/// warp shuffles, so that a softmax or a norm is a single kernel.
namespace dtplan::runtime::gpu {

/// What a kernel is to write.
struct Assignment {
  Lazy value;
  Stored target;
  /// For a scatter: each element's offset in the target, or -1 for none. The target's strides go unused.
  Lazy offsets{};
  /// For a scatter: how an element joins what is there. Without it, no two may meet.
  std::optional<Reduction::Kind> combine{};
};

struct FusedKernel {
  Kernel kernel;
  /// Its parameters are these, then the assignments' targets, then an IndexFault if it `checks_indices`.
  std::vector<Place> inputs;
  bool checks_indices;
  /// The buffers of which each element is read only for the results at its own place, before those are
  /// written.
  std::vector<int> overwritable;
};

/// Where a kernel reports an index that is out of range.
struct IndexFault {
  int64_t has_happened, index, size;
};

/// Thrown when a value must be in memory before the kernel can be written.
struct Unfusable {
  Lazy value;
};

/// A fold this short is done where it is needed, by one thread.
constexpr int64_t kShortFold = 16;
inline int64_t fold_length(const Expression& fold) { return fold.operands[0]->shape().back(); }

/// The fold whose rows a kernel for `value` would be laid out by, or null.
Lazy leading_fold(const Lazy& value);

/// The first assignment is the largest. The others have as many elements, or one for each row of its leading
/// fold. Nothing that they depend on is Deferred.
FusedKernel fuse(const std::vector<Assignment>& assignments);

}  // namespace dtplan::runtime::gpu
