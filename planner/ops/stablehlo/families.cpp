#include "planner/ops/stablehlo/families.h"

#include <algorithm>

namespace dtplan::stablehlo {

void define_all(Registry& registry) {
  define_arithmetic(registry);
  define_contractions(registry);
  define_indexing(registry);
  define_reductions(registry);
  define_shaping(registry);
}

Dims list_of(const Call& call, std::string_view name, int length, std::optional<int64_t> otherwise) {
  Dims given = call.integers(name);
  if (given.empty() && otherwise) given.assign(length, *otherwise);
  require(count(given) == length, "{} must have {} entries, not {}", name, length, given.size());
  for (const int64_t entry : given)
    require(entry > -limits::kTensorElements && entry < limits::kTensorElements, "{} cannot hold {}", name,
            entry);
  return given;
}

Dims dims_of(const Call& call, std::string_view name, int rank) {
  Dims dims = call.integers(name);
  for (const int64_t dim : dims) {
    require(dim >= 0 && dim < rank && std::ranges::count(dims, dim) == 1,
            "{} must be different dims under {}, not {}", name, rank, to_string(dims));
  }
  return dims;
}

Dims other_dims(int rank, const Dims& first, const Dims& second) {
  Dims others = all_dims(rank);
  std::erase_if(others, [&](int64_t dim) {
    return std::ranges::count(first, dim) + std::ranges::count(second, dim) > 0;
  });
  return others;
}

Value padded(Value x, int dim, int64_t low, int64_t high, int64_t interior, Value fill) {
  require(interior >= 0, "padding between elements cannot be {}", interior);
  if (interior > 0 && x.size(dim) > 1) {
    Shape shape = x.shape();
    shape[dim] = checked_mul(shape[dim], interior + 1);
    x = slice(reshape(pad(unsqueeze(x, dim + 1), dim + 1, 0, interior, fill), shape), dim, 0,
              shape[dim] - interior);
  }
  return low == 0 && high == 0 ? x : pad(x, dim, low, high, fill);
}

Combiner::Combiner(const std::string& name, DType of) : dtype(of) {
  const bool is_bool = dtype == DType::boolean;
  if (name == "maximum" || (is_bool && (name == "or" || name == "add"))) {
    reduction = {Reduction::max};
  } else if (name == "minimum" || (is_bool && (name == "and" || name == "multiply"))) {
    reduction = {Reduction::min};
  } else {
    require(name == "add" || name == "multiply",
            "'{}' does not combine {}; use add, multiply, maximum or minimum", name, to_string(dtype));
    reduction = {name == "add" ? Reduction::sum : Reduction::product};
  }
  require(dtype != DType::uint64 || name == "add" || name == "multiply",
          "uint64 has no maximum or minimum here");
}

Value Combiner::identity() const {
  if (reduction.kind == Reduction::sum || reduction.kind == Reduction::product)
    return cast(reduction.kind == Reduction::sum ? 0 : 1, dtype);
  const bool is_lowest = reduction.kind == Reduction::max;
  if (is_floating(dtype)) return cast(is_lowest ? -kInfinity : kInfinity, dtype);
  const auto highest =
      static_cast<int64_t>(UINT64_MAX >> (64 - 8 * size_of(dtype) + (is_unsigned(dtype) ? 0 : 1)));
  return cast(!is_lowest ? highest : is_unsigned(dtype) ? 0 : -highest - 1, dtype);
}

Value Combiner::joined(Value start, Value x) const {
  start = cast(start, dtype);
  const auto* given = start.equation().as<prim::Constant>();
  const prim::Constant& neutral = *identity().equation().as<prim::Constant>();
  if (given != nullptr &&
      (is_floating(dtype) ? given->real == neutral.real : given->integer == neutral.integer))
    return x;
  if (reduction.kind == Reduction::sum) return start + x;
  if (reduction.kind == Reduction::product) return start * x;
  return reduction.kind == Reduction::max ? maximum(start, x) : minimum(start, x);
}

}  // namespace dtplan::stablehlo
