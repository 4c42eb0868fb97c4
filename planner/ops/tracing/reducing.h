#pragma once

#include "planner/ops/tracing/shaping.h"

/// Reductions and scans of values. They keep the dtype, and an empty list of dims reduces nothing.
namespace dtplan {

enum class KeepDims : bool { no, yes };

Value reduce(Value x, Reduction reduction, const Dims& dims, KeepDims keep = KeepDims::no);
Value sum(Value x, const Dims& dims, KeepDims keep = KeepDims::no);
Value amax(Value x, const Dims& dims, KeepDims keep = KeepDims::no);
Value amin(Value x, const Dims& dims, KeepDims keep = KeepDims::no);
/// Divides by the whole tensor's count, so it holds for uneven shards.
Value mean(Value x, const Dims& dims, KeepDims keep = KeepDims::no);
/// Keeps the reduced dims. It is -inf where every element is.
Value logsumexp(Value x, const Dims& dims);
/// The greatest or least element, and the flat index within `dims` of its first occurrence. Both keep the
/// dims.
std::pair<Value, Value> first_extreme(Value x, Reduction::Kind kind, const Dims& dims);
/// Sums over the dims that broadcasting `shape` to x's would have added or repeated.
Value sum_to(Value x, const Shape& shape);
Value scan(Value x, Reduction reduction, int64_t dim);
/// See prim::Sort.
Value argsort(Value x, int64_t dim, bool descending);

/// How many elements a reduction over `dims` combines.
int64_t reduced_count(Value x, const Dims& dims);

}  // namespace dtplan
