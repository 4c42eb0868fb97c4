#include <algorithm>

#include "planner/ops/stablehlo/families.h"

namespace dtplan::stablehlo {
namespace {

Value clamped_start(Value start, int64_t last) {
  return minimum(maximum(cast(start, DType::int64), 0), last);
}

/// Where a gather reads its operand, or a scatter writes it. The space is the gather's result, or the
/// scatter's updates: its dims run along a window, or along the indices.
class Addresses {
 public:
  /// The arguments' names.
  struct Names {
    const char *window, *collapsed, *operand_batching, *indices_batching, *map;
  };

  /// `sizes` are those of the window's dims in the space.
  Addresses(const Call& c, const Names& names, const Shape& table, Value indices, const Shape& sizes) {
    const int64_t vector_dim = c.integer("index_vector_dim");
    require(vector_dim >= 0 && vector_dim <= indices.rank(), "index_vector_dim cannot be {}", vector_dim);
    if (vector_dim == indices.rank()) indices = unsqueeze(indices, -1);
    const int rank = indices.rank() - 1 + count(sizes);
    const Dims window = dims_of(c, names.window, rank), map = dims_of(c, names.map, count(table));
    const Dims batching = dims_of(c, names.operand_batching, count(table));
    const Dims of_indices = dims_of(c, names.indices_batching, indices.rank());
    const Dims spanned = other_dims(count(table), dims_of(c, names.collapsed, count(table)), batching);
    require(window.size() == sizes.size() && spanned.size() == sizes.size() &&
                batching.size() == of_indices.size() && count(map) == indices.size(vector_dim) &&
                std::ranges::count(of_indices, vector_dim) == 0,
            "its dimension numbers do not suit shapes {} and {}", to_string(table),
            to_string(indices.shape()));
    const Dims by_index = other_dims(rank, window);
    Shape aligned(rank, 1);
    for (int dim = 0; dim < count(by_index); ++dim)
      aligned[by_index[dim]] = indices.size(dim + (dim < vector_dim ? 0 : 1));
    space = aligned;
    for (int dim = 0; dim < count(window); ++dim) space[window[dim]] = sizes[dim];
    Trace::keep_whole(indices, vector_dim);

    for (int dim = 0; dim < count(table); ++dim) {
      const auto place_in = [&](const Dims& dims) {
        return static_cast<int>(std::ranges::find(dims, dim) - dims.begin());
      };
      const int batch = place_in(batching), span = place_in(spanned), component = place_in(map);
      const int64_t size = span < count(spanned) ? sizes[span] : 1;
      if (batch < count(batching)) {
        addressing.push_back(
            static_cast<int>(by_index[of_indices[batch] - (of_indices[batch] < vector_dim ? 0 : 1)]));
      } else if (component == count(map) && span < count(spanned) && size == table[dim]) {
        addressing.push_back(static_cast<int>(window[span]));
      } else {
        require(size <= table[dim], "a window of {} does not fit a dim of {}", size, table[dim]);
        const Value start =
            component == count(map)
                ? cast(0, DType::int64)
                : cast(reshape(select(indices, vector_dim, component), aligned), DType::int64);
        const Value inside = clamped_start(start, table[dim] - size);
        is_inside = is_inside & equal(inside, start);
        addressing.push_back(prim::kIndexed);
        positions.push_back(size == 1 ? inside : inside + iota_along(space, window[span]));
      }
    }
  }

  Shape space;
  std::vector<int> addressing;
  std::vector<Value> positions;
  Value is_inside = true;  ///< Whether the whole window is, before it is clamped.
};

Value gathered(const Call& c) {
  const Value table = c["operand"];
  const Dims sizes = list_of(c, "slice_sizes", table.rank());
  Shape kept;
  for (const int64_t dim :
       other_dims(table.rank(), c.integers("collapsed_slice_dims"), c.integers("operand_batching_dims")))
    kept.push_back(sizes[dim]);
  const Addresses at(c,
                     {"offset_dims", "collapsed_slice_dims", "operand_batching_dims",
                      "start_indices_batching_dims", "start_index_map"},
                     table.shape(), c["start_indices"], kept);
  for (int dim = 0; dim < table.rank(); ++dim) {
    if (at.addressing[dim] == prim::kIndexed && sizes[dim] > 1) Trace::keep_whole(table, dim);
  }
  return gather(table, at.addressing, at.positions, at.space);
}

/// A window that does not lie inside the operand is left out.
Value scattered(const Call& c) {
  const Value updates = c["updates"];
  const Shape shape = c.has("shape") ? c.integers("shape") : c["operand"].shape();
  check_shape(shape);
  Shape sizes;
  for (const int64_t dim : dims_of(c, "update_window_dims", updates.rank()))
    sizes.push_back(updates.size(dim));
  Addresses at(c,
               {"update_window_dims", "inserted_window_dims", "input_batching_dims",
                "scatter_indices_batching_dims", "scatter_dims_to_operand_dims"},
               shape, c["scatter_indices"], sizes);
  require(at.space == updates.shape(), "the updates must have shape {}", to_string(at.space));
  if (c.text("combiner") != "replace") {
    const Combiner combiner(c.text("combiner"), updates.dtype());
    const Value kept = where(at.is_inside, updates, combiner.identity());
    const Value result = combiner.joined(
        c["operand"], scatter_combined(shape, at.addressing, at.positions, kept, combiner.reduction));
    return broadcast_to(result, shape);
  }
  // What is left out goes to one more place.
  const auto dim = std::ranges::find(at.addressing, prim::kIndexed) - at.addressing.begin();
  require(!at.positions.empty(), "it indexes no dim");
  at.positions[0] = where(at.is_inside, at.positions[0], shape[dim]);
  const Value table = pad(full(shape, c["operand"], updates.dtype()), dim, 0, 1, 0);
  return slice(scatter(table, at.addressing, at.positions, updates), dim, 0, shape[dim]);
}

/// By dim, the start of a window of `sizes`, which is moved to lie inside the operand.
std::vector<Value> starts_of(const Call& c, const Shape& sizes) {
  const Value x = c["operand"];
  std::vector<Value> starts = c.values("start_indices");
  require(count(starts) == x.rank() && count(sizes) == x.rank(), "it needs a start and a size for each dim");
  for (int dim = 0; dim < x.rank(); ++dim) {
    require(sizes[dim] >= 0 && sizes[dim] <= x.size(dim), "a window of {} does not fit a dim of {}",
            sizes[dim], x.size(dim));
    starts[dim] = clamped_start(reshape(starts[dim], {}), x.size(dim) - sizes[dim]);
    if (sizes[dim] < x.size(dim)) Trace::keep_whole(x, dim);
  }
  return starts;
}

Value dynamic_slice(const Call& c) {
  const Shape sizes = c.integers("slice_sizes");
  const std::vector<Value> starts = starts_of(c, sizes);
  Value x = c["operand"];
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (sizes[dim] < x.size(dim)) x = take_along(x, dim, starts[dim] + iota(sizes[dim]));
  }
  return x;
}

Value dynamic_update_slice(const Call& c) {
  const Value x = c["operand"], update = c["update"];
  const std::vector<Value> starts = starts_of(c, update.shape());
  std::vector<int> addressing;
  std::vector<Value> positions;
  for (int dim = 0; dim < x.rank(); ++dim) {
    addressing.push_back(update.size(dim) == x.size(dim) ? dim : prim::kIndexed);
    if (addressing.back() != prim::kIndexed) continue;
    Trace::keep_whole(update, dim);
    positions.push_back(starts[dim] + iota_along(update.shape(), dim));
  }
  return positions.empty() ? update : scatter(x, addressing, positions, update);
}

}  // namespace

void define_indexing(Registry& r) {
  r.define(
      "stablehlo::gather(Tensor operand, Tensor start_indices, int[]? offset_dims, int[]? "
      "collapsed_slice_dims, "
      "int[]? operand_batching_dims, int[]? start_indices_batching_dims, int[] start_index_map, "
      "int index_vector_dim, int[] slice_sizes)",
      gathered);
  r.define(
      "stablehlo::scatter(Tensor operand, Tensor scatter_indices, Tensor updates, int[]? shape, str "
      "combiner, "
      "int[]? update_window_dims, int[]? inserted_window_dims, int[]? input_batching_dims, "
      "int[]? scatter_indices_batching_dims, int[] scatter_dims_to_operand_dims, int index_vector_dim)",
      scattered);
  r.define("stablehlo::dynamic_slice(Tensor operand, Tensor[] start_indices, int[] slice_sizes)",
           dynamic_slice);
  r.define("stablehlo::dynamic_update_slice(Tensor operand, Tensor update, Tensor[] start_indices)",
           dynamic_update_slice);
}

}  // namespace dtplan::stablehlo
