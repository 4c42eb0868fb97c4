#pragma once

#include "planner/ops/tracing/value.h"

namespace dtplan::aten {

Value diagonal(Value x, int64_t offset, int64_t dim1, int64_t dim2);
/// Zeroes what is below, or above, the diagonal at `offset` of the last two dims.
Value triangle(Value x, bool upper, int64_t offset);
Value identity_matrix(int64_t rows, int64_t columns, DType dtype);

}  // namespace dtplan::aten
