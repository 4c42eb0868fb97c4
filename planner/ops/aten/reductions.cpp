#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// No `dim`, or an empty one, means every dim.
Dims reduced_dims(const Call& c) {
  const Dims dims = c.has("dim") ? c.integers("dim") : Dims{};
  return dims.empty() ? all_dims(c["self"].rank()) : dims;
}

KeepDims keep_dims(const Call& c) { return c.flag("keepdim") ? KeepDims::yes : KeepDims::no; }

/// `self` in the dtype that sums and products of it have: int64 for any integer, unless one is asked for.
Value accumulated(const Call& c) {
  const Value x = c["self"];
  return cast(x, c.dtype_or(is_floating(x.dtype()) ? x.dtype() : DType::int64));
}

}  // namespace

void define_reductions(Registry& registry) {
  registry.define("sum.default|dim_IntList(Tensor self, int[]? dim, bool keepdim=False, ScalarType? dtype)",
                  [](const Call& c) { return sum(accumulated(c), reduced_dims(c), keep_dims(c)); });
  registry.define("mean.default|dim(Tensor self, int[]? dim, bool keepdim=False, ScalarType? dtype)",
                  [](const Call& c) {
                    const Value x = accumulated(c);
                    require(is_floating(x.dtype()), "a mean needs floating-point values; cast the {} first",
                            to_string(c["self"].dtype()));
                    return cast(mean(widen(x), reduced_dims(c), keep_dims(c)), x.dtype());
                  });
  registry.define("amax(Tensor self, int[]? dim, bool keepdim=False)",
                  [](const Call& c) { return amax(c["self"], reduced_dims(c), keep_dims(c)); });
  registry.define("amin(Tensor self, int[]? dim, bool keepdim=False)",
                  [](const Call& c) { return amin(c["self"], reduced_dims(c), keep_dims(c)); });
  registry.define("cumsum(Tensor self, int dim, ScalarType? dtype)",
                  [](const Call& c) { return scan(accumulated(c), {Reduction::sum}, c.integer("dim")); });
}

}  // namespace dtplan::aten
