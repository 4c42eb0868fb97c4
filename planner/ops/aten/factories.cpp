#include <algorithm>
#include <cmath>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

Value arange(const Call& c) {
  const DType dtype = c.dtype_or(result_type({c["start"], c["end"], c["step"]}));
  // For int64, PyTorch truncates the bounds and the step before it counts.
  const auto number = [&](const char* name) {
    return dtype == DType::int64 ? std::trunc(c.real(name)) : c.real(name);
  };
  const double length = std::ceil((number("end") - number("start")) / number("step"));
  require(length >= 0 && length < 9e18, "steps of {} do not lead from {} to {}", number("step"),
          number("start"), number("end"));
  const DType wide = is_floating(dtype) ? DType::float64 : DType::int64;
  return cast(cast(iota(static_cast<int64_t>(length)), wide) * cast(c["step"], wide) + cast(c["start"], wide),
              dtype);
}

/// Defines NAME(size), NAME_like(self) and new_NAME(self, size). With no `fill` they take a fill_value.
void define_filled(Registry& r, std::string_view name, std::string_view overloads,
                   std::optional<double> fill) {
  const std::string rest = fmt::format("{}ScalarType? dtype", fill ? "" : "Scalar fill_value, ");
  const auto filled = [fill](const Call& c) {
    const Value value = fill ? Value(*fill) : c["fill_value"];
    const DType dtype = c.dtype_or(c.has("self") ? c["self"].dtype() : result_type({value}));
    return full(c.has("size") ? c.integers("size") : c["self"].shape(), value, dtype);
  };
  r.define(fmt::format("{}.{}(int[] size, {})", name, overloads, rest), filled);
  r.define(fmt::format("{}_like(Tensor self, {})", name, rest), filled);
  r.define(fmt::format("new_{}(Tensor self, int[] size, {})", name, rest), filled);
}

}  // namespace

void define_factories(Registry& registry) {
  registry.define(
      "arange.default|start|start_step(Scalar start=0, Scalar end, Scalar step=1, ScalarType? dtype)",
      arange);
  registry.define("scalar_tensor(Scalar s, ScalarType? dtype)",
                  [](const Call& c) { return cast(c["s"], c.dtype_or(DType::float32)); });
  define_filled(registry, "full", "default", std::nullopt);
  define_filled(registry, "zeros", "default", 0);
  define_filled(registry, "ones", "default", 1);
  // Uninitialised tensors hold zeros, so that runs can be compared.
  define_filled(registry, "empty", "memory_format", 0);
  registry.define("new_empty_strided(Tensor self, int[] size, int[] stride, ScalarType? dtype)",
                  [](const Call& c) { return full(c.integers("size"), 0, c.dtype_or(c["self"].dtype())); });
  registry.define("empty_strided(int[] size, int[] stride, ScalarType? dtype)",
                  [](const Call& c) { return full(c.integers("size"), 0, c.dtype_or(DType::float32)); });
  registry.define("fill.Scalar|Tensor(Tensor self, Tensor value)",
                  [](const Call& c) { return copy(full(c["self"].shape(), c["value"], c["self"].dtype())); });
  registry.define("zero(Tensor self)",
                  [](const Call& c) { return full(c["self"].shape(), 0, c["self"].dtype()); });
  registry.define("linspace(Scalar start, Scalar end, int steps, ScalarType? dtype)", [](const Call& c) {
    const double step = (c.real("end") - c.real("start")) / std::max(c.real("steps") - 1, 1.0);
    return cast(cast(iota(c.integer("steps")), DType::float64) * step + c["start"],
                c.dtype_or(DType::float32));
  });
  registry.define("empty_permuted(int[] size, int[] physical_layout, ScalarType? dtype)",
                  [](const Call& c) { return full(c.integers("size"), 0, c.dtype_or(DType::float32)); });
}

}  // namespace dtplan::aten
