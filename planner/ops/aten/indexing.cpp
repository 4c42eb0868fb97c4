#include <algorithm>

#include "planner/ops/aten/families.h"
#include "planner/ops/tracing/gradient.h"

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
  return reshape(pick_along(trimmed_to(table, index, dim), dim, index), c["index"].shape());
}

/// Where a scatter or an indexing expression reads or writes, in the terms of prim::Gather.
struct Access {
  std::vector<int> addressing;
  std::vector<Value> indices;
  Shape shape;  ///< Of the elements that are picked.
};

/// Updates places of `table`: with no `how` by overwriting, else by sum, prod, mean, amax or amin.
Value updated(Value table, const Access& access, Value updates, std::string_view how,
              bool includes_self = true) {
  updates = cast(updates, table.dtype());
  if (how.empty()) return scatter(table, access.addressing, access.indices, updates);
  const auto gathered = [&](Value values, Reduction::Kind kind) {
    return scatter_combined(table.shape(), access.addressing, access.indices, values, {kind});
  };
  const Value hits = gathered(full(updates.shape(), 1, DType::int64), Reduction::sum);
  const auto merged = [&](Reduction::Kind kind, Value (*merge)(Value, Value)) {
    const Value total = gathered(updates, kind);
    return includes_self ? merge(table, total) : where(hits > 0, total, table);
  };
  if (how == "sum" || how == "add") return merged(Reduction::sum, operator+);
  if (how == "prod" || how == "multiply") return merged(Reduction::product, operator*);
  if (how == "amax") return merged(Reduction::max, maximum);
  if (how == "amin") return merged(Reduction::min, minimum);
  require(how == "mean", "reduce must be sum, prod, mean, amax or amin, not '{}'", how);
  const Value average =
      cast(merged(Reduction::sum, operator+), DType::float64) / maximum(hits + includes_self, 1);
  return cast(is_floating(table.dtype()) ? average : floor(average), table.dtype());
}

/// The call's `self`, updated as its `reduce` and `include_self` say. `table` is `self` with a dim or more.
Value updated_self(const Call& c, Value table, const Access& access, Value updates) {
  const std::string_view how = c.has("reduce") ? std::string_view(c.text("reduce")) : "";
  const bool includes_self = !c.has("include_self") || c.flag("include_self");
  return reshape(updated(table, access, updates, how, includes_self), c["self"].shape());
}

Value scatter_along(const Call& c) {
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
  return updated_self(c, table, access, updates);
}

/// Updates whole slices along `dim`, one for each entry of `index`.
Value update_slices(const Call& c) {
  const Value table = with_rank(c["self"], 1);
  const int dim = wrap_dim(c.integer("dim"), table.rank());
  Shape shape = table.shape();
  shape[dim] = c["index"].elements();
  Value updates = c.has("value") ? full(shape, c["value"], table.dtype()) : reshape(c["source"], shape);
  if (c.has("alpha")) updates = updates * c["alpha"];
  const Access access{
      addressing_along(table.rank(), dim), {reshape(c["index"], iota_along(shape, dim).shape())}, shape};
  return updated_self(c, table, access, updates);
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

/// Each true place of the mask takes the next row of `updates`, so no shape depends on how many there are.
Value put_under_mask(Value table, Value mask, Value updates, bool accumulates) {
  const int row_rank = table.rank() - mask.rank();
  require(row_rank >= 0, "mask {} has more dims than shape {}", to_string(mask.shape()),
          to_string(table.shape()));
  updates = with_rank(updates, row_rank + 1);
  if (updates.size(0) == 0) return copy(table);
  if (updates.size(0) == 1) {
    updates = squeeze(updates, {0});
  } else {
    const Value seen = scan(cast(reshape(mask, {mask.elements()}), DType::int64), {Reduction::sum}, 0);
    updates = take_along(updates, 0, reshape(maximum(seen - 1, 0), mask.shape()));
  }
  Shape aligned = mask.shape();
  aligned.resize(table.rank(), 1);
  return where(reshape(mask, aligned), accumulates ? table + updates : updates, table);
}

/// A mask as masked_scatter reads it: the elements that it is repeated over at the end move as one row, as an
/// image's features do that take a token's place.
struct MaskedRows {
  MaskedRows(Value given, const Shape& shape) : mask(with_rank(given, count(shape))), places(given) {
    Shape leading = shape;
    while (!leading.empty() && mask.size(count(leading) - 1) == 1) {
      width *= leading.back();
      leading.pop_back();
    }
    const Shape own(mask.shape().begin(), mask.shape().begin() + count(leading));
    const Value flat = reshape(broadcast_to(reshape(mask, own), leading), {element_count(leading)});
    const Value seen = scan(from_all_shards(cast(flat, DType::int64), 0), {Reduction::sum}, 0);
    // Looked up again, so that what follows can be split as the mask is.
    places = reshape(take_along(maximum(seen - 1, 0), 0, iota(flat.size(0))), leading);
  }

  Value mask;
  Value places;  ///< For each chosen row, how many come before it.
  int64_t width = 1;
};

Value masked_scatter(const Call& c) {
  const Shape shape = broadcast_shapes(c["self"].shape(), c["mask"].shape());
  const MaskedRows rows(c["mask"], shape);
  const int64_t given = c["source"].elements() / std::max<int64_t>(1, rows.width);
  if (given == 0 || rows.width == 0) return copy(broadcast_to(c["self"], shape));
  const Value used = slice(reshape(c["source"], {-1}), 0, 0, given * rows.width);
  const Value source =
      reshape(given * rows.width == c["source"].elements() ? c["source"] : used, {given, rows.width});
  return where(rows.mask, reshape(take_along(source, 0, rows.places), shape), c["self"]);
}

/// The gradient of the source.
Value masked_scatter_backward(const Call& c) {
  const Value gradient = c["grad_output"];
  const Shape sizes = c.integers("sizes");
  check_shape(sizes);
  const MaskedRows rows(c["mask"], gradient.shape());
  const int64_t given = element_count(sizes) / std::max<int64_t>(1, rows.width);
  if (given == 0 || rows.width == 0) return full(sizes, 0, gradient.dtype());
  Shape by_row = rows.places.shape();
  by_row.push_back(rows.width);
  const Value total =
      scatter_combined({given, rows.width}, {prim::kIndexed, count(by_row) - 1}, {unsqueeze(rows.places, -1)},
                       reshape(where(rows.mask, gradient, 0), by_row), {Reduction::sum});
  const int64_t unused = element_count(sizes) - total.elements();
  return reshape(unused == 0 ? total : pad(reshape(total, {-1}), 0, 0, unused, 0), sizes);
}

Value index_put(const Call& c) {
  const Value table = c["self"];
  const std::vector<std::optional<Value>> indices = c.optional_values("indices");
  Value updates = cast(c["values"], table.dtype());
  if (indices.size() == 1 && indices[0] && indices[0]->dtype() == DType::boolean)
    return put_under_mask(table, *indices[0], updates, c.flag("accumulate"));
  const Access access = advanced_access(table.shape(), indices);
  while (updates.rank() > count(access.shape) && updates.size(0) == 1) updates = squeeze(updates, {0});
  return updated(table, access, broadcast_to(updates, access.shape), c.flag("accumulate") ? "sum" : "");
}

Value embedding(const Call& c) {
  require(c["weight"].rank() == 2, "an embedding's weight must have 2 dims, not shape {}",
          to_string(c["weight"].shape()));
  const Value rows = take_along(c["weight"], 0, c["indices"]);
  if (c.integer("padding_idx") < 0) return rows;
  return where(unsqueeze(equal(c["indices"], c["padding_idx"]), -1), detached(rows), rows);
}

Value embedding_backward(const Call& c) {
  const Value indices = c["indices"];
  const int64_t rows = c.integer("num_weights");
  const Value gradient = where(unsqueeze(equal(indices, c["padding_idx"]), -1), 0, c["grad_output"]);
  const Value total = scatter_combined({rows, gradient.size(-1)}, {prim::kIndexed, gradient.rank() - 1},
                                       {unsqueeze(indices, -1)}, gradient, {});
  if (!c.flag("scale_grad_by_freq")) return total;
  const Value uses =
      scatter_combined({rows}, {prim::kIndexed}, {indices}, full(indices.shape(), 1, DType::int64), {});
  return total / unsqueeze(maximum(uses, 1), 1);
}

Value index_select(const Call& c) {
  const Value picked = take_along(c["self"], c.integer("dim"), with_rank(c["index"], 1));
  return c["self"].rank() == 0 ? reshape(picked, {}) : picked;
}

}  // namespace

void define_indexing(Registry& registry) {
  registry.define(
      "embedding(Tensor weight, Tensor indices, int padding_idx=-1, bool scale_grad_by_freq=False, bool "
      "sparse=False)",
      embedding);
  registry.define(
      "embedding_dense_backward(Tensor grad_output, Tensor indices, int num_weights, int padding_idx, bool "
      "scale_grad_by_freq)",
      embedding_backward);
  registry.define("one_hot(Tensor self, int num_classes=-1)", [](const Call& c) {
    require(c.integer("num_classes") >= 0, "give num_classes, or the shape would depend on values");
    return cast(equal(unsqueeze(c["self"], -1), iota(c.integer("num_classes"))), DType::int64);
  });
  registry.define("masked_scatter(Tensor self, Tensor mask, Tensor source)", masked_scatter);
  registry.define("masked_scatter_backward(Tensor grad_output, Tensor mask, int[] sizes)",
                  masked_scatter_backward);
  registry.define("gather(Tensor self, int dim, Tensor index, bool sparse_grad=False)", gather_along);
  registry.define("index_select(Tensor self, int dim, Tensor index)", index_select);
  const auto define_update = [&](std::string_view name, std::string_view rest, BodyWriter body) {
    registry.define(fmt::format("{}(Tensor self, int dim, Tensor index, {})", name, rest), std::move(body));
  };
  define_update("scatter.value|value_reduce", "Scalar value, str? reduce", scatter_along);
  define_update("scatter.src|reduce", "Tensor src, str? reduce", scatter_along);
  define_update("scatter_add", "Tensor src, str reduce='sum'", scatter_along);
  define_update("scatter_reduce.two", "Tensor src, str reduce, bool include_self=True", scatter_along);
  define_update("index_fill.int_Scalar|int_Tensor", "Tensor value", update_slices);
  define_update("index_copy", "Tensor source", update_slices);
  define_update("index_add", "Tensor source, Scalar alpha=1, str reduce='sum'", update_slices);
  define_update("index_reduce", "Tensor source, str reduce, bool include_self=True", update_slices);
  registry.define(
      "_index_put_impl(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, bool "
      "unsafe=False)",
      index_put);
  registry.define("_unsafe_index.Tensor(Tensor self, Tensor?[] indices)", index);
  registry.define("index.Tensor(Tensor self, Tensor?[] indices)", index);
  registry.define("index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
                  index_put);
}

}  // namespace dtplan::aten
