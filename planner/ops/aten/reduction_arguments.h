#pragma once

#include "planner/ops/aten/families.h"

/// The arguments that PyTorch's reductions and scans have in common.
namespace dtplan::aten {

/// No `dim`, or an empty one, means every dim.
inline Dims reduced_dims(const Call& c) {
  const Dims dims = c.has("dim") ? c.integers("dim") : Dims{};
  return dims.empty() ? all_dims(c["self"].rank()) : dims;
}

inline KeepDims keep_dims(const Call& c) { return c.flag("keepdim") ? KeepDims::yes : KeepDims::no; }

/// `self` in the dtype that sums and products of it have: int64 for any integer, unless one is asked for.
inline Value accumulated(const Call& c) {
  const Value x = c["self"];
  return cast(x, c.dtype_or(is_floating(x.dtype()) ? x.dtype() : DType::int64));
}

}  // namespace dtplan::aten
