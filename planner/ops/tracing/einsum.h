#pragma once

#include <string_view>

#include "planner/ops/tracing/value.h"

namespace dtplan {

/// As torch.einsum: any number of operands, "..." for broadcast dims, and an optional "->".
/// Every contraction is written with this, so they all share one factor rule.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

/// As torch.matmul.
Value matmul(Value a, Value b);

}  // namespace dtplan
