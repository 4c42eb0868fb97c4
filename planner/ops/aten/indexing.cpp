#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// Cuts `x` down to the sizes of `index` in every dim but `except`.
Value trimmed_to(Value x, Value index, int except) {
  require(x.rank() == index.rank(), "shape {} and its index of shape {} must have as many dims",
          to_string(x.shape()), to_string(index.shape()));
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim != except) x = slice(x, dim, 0, index.size(dim));
  }
  return x;
}

Value gather_along(const Call& c) {
  const Value table = with_rank(c["self"], 1);
  const Value index = with_rank(c["index"], 1);
  const int dim = wrap_dim(c.integer("dim"), table.rank());
  if (index.elements() == 0) return full(index.shape(), 0, table.dtype());
  return reshape(
      gather(trimmed_to(table, index, dim), addressing_along(table.rank(), dim), {index}, index.shape()),
      c["index"].shape());
}

/// Where a scatter or an indexing expression reads or writes, in the terms of prim::Gather.
struct Access {
  std::vector<int> addressing;
  std::vector<Value> indices;
  Shape shape;  ///< Of the elements that are picked.
};

Value scatter_along(const Call& c, bool adds) {
  const Value table = with_rank(c["self"], 1);
  const Value index = with_rank(c["index"], 1);
  if (index.elements() == 0) return copy(c["self"]);
  const int dim = wrap_dim(c.integer("dim"), table.rank());
  const Value updates = c.has("value") ? full(index.shape(), c["value"], table.dtype())
                                       : trimmed_to(with_rank(c["src"], 1), index, -1);
  require(table.rank() == index.rank() && updates.shape() == index.shape(),
          "index {} does not suit self {} and src {}", to_string(index.shape()), to_string(table.shape()),
          to_string(updates.shape()));
  Access access{addressing_along(table.rank(), dim), {}, {}};
  for (int other = 0; other < table.rank(); ++other) {
    if (other != dim && index.size(other) == table.size(other)) continue;
    access.addressing[other] = prim::kIndexed;
    access.indices.push_back(other == dim ? index : iota_along(index.shape(), other));
  }
  const Value result =
      adds ? table + scatter_combined(table.shape(), access.addressing, access.indices, updates, {})
           : scatter(table, access.addressing, access.indices, updates);
  return reshape(result, c["self"].shape());
}

/// NumPy's advanced indexing: the indices broadcast together, and their dims replace the dims that they
/// index, or go first if those are not adjacent.
Access advanced_access(const Shape& table, std::vector<std::optional<Value>> indices) {
  require(indices.size() <= table.size(), "{} indices are too many for shape {}", indices.size(),
          to_string(table));
  indices.resize(table.size());
  Shape picked;
  std::vector<int> indexed;
  for (int dim = 0; dim < count(table); ++dim) {
    const std::optional<Value>& index = indices[dim];
    if (!index) continue;
    require(index->dtype() != DType::boolean && index->dtype() != DType::uint8,
            "a mask as an index makes a shape depend on values; use where or masked_fill");
    picked = broadcast_shapes(picked, index->shape());
    indexed.push_back(dim);
  }
  require(!indexed.empty(), "at least one index must be a tensor");
  const int first = indexed.back() - indexed[0] + 1 == count(indexed) ? indexed[0] : 0;
  Access access;
  for (int dim = 0; dim < count(table); ++dim) {
    if (dim == first) access.shape.insert(access.shape.end(), picked.begin(), picked.end());
    access.addressing.push_back(indices[dim] ? prim::kIndexed : count(access.shape));
    if (!indices[dim]) access.shape.push_back(table[dim]);
  }
  for (const std::optional<Value>& index : indices) {
    if (!index) continue;
    Shape aligned = index->shape();
    aligned.insert(aligned.end(), count(access.shape) - first - count(picked), 1);
    access.indices.push_back(reshape(*index, aligned));
  }
  return access;
}

Value index(const Call& c) {
  const Access access = advanced_access(c["self"].shape(), c.optional_values("indices"));
  return gather(c["self"], access.addressing, access.indices, access.shape);
}

Value index_put(const Call& c) {
  const Value table = c["self"];
  const Access access = advanced_access(table.shape(), c.optional_values("indices"));
  Value updates = cast(c["values"], table.dtype());
  while (updates.rank() > count(access.shape) && updates.size(0) == 1) updates = squeeze(updates, {0});
  updates = broadcast_to(updates, access.shape);
  if (!c.flag("accumulate")) return scatter(table, access.addressing, access.indices, updates);
  return table + scatter_combined(table.shape(), access.addressing, access.indices, updates, {});
}

Value embedding(const Call& c) {
  require(c["weight"].rank() == 2, "an embedding's weight must have 2 dims, not shape {}",
          to_string(c["weight"].shape()));
  return take_along(c["weight"], 0, c["indices"]);
}

}  // namespace

void define_indexing(Registry& registry) {
  const auto overwrite = [](const Call& c) { return scatter_along(c, false); };
  registry.define(
      "embedding(Tensor weight, Tensor indices, int padding_idx=-1, bool scale_grad_by_freq=False, bool "
      "sparse=False)",
      embedding);
  registry.define("gather(Tensor self, int dim, Tensor index, bool sparse_grad=False)", gather_along);
  registry.define("scatter.src(Tensor self, int dim, Tensor index, Tensor src)", overwrite);
  registry.define("scatter.value(Tensor self, int dim, Tensor index, Scalar value)", overwrite);
  registry.define("scatter_add(Tensor self, int dim, Tensor index, Tensor src)",
                  [](const Call& c) { return scatter_along(c, true); });
  registry.define("index.Tensor(Tensor self, Tensor?[] indices)", index);
  registry.define("index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
                  index_put);
}

}  // namespace dtplan::aten
