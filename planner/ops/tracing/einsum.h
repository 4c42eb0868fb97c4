#pragma once

#include <string_view>
#include <vector>

#include "planner/base/limits.h"
#include "planner/ops/tracing/value.h"

namespace dtplan {

/// A letter is its own code. The dims of "..." count down from kEllipsisEnd, so that they align on the right.
using Labels = std::vector<int>;
constexpr int kEllipsisEnd = limits::kTensorRank;

int letter_count(std::string_view text);
/// A label for each dim of one operand's subscripts, such as "...mk".
Labels parse_labels(std::string_view text, int ellipsis_dims);

/// As torch.einsum: any number of operands, "..." for broadcast dims, and an optional "->". Operands are
/// contracted in pairs from left to right, with no search for a cheaper order. Every contraction is written
/// with this, so they all share one factor rule.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

/// As torch.matmul.
Value matmul(Value a, Value b);

}  // namespace dtplan
