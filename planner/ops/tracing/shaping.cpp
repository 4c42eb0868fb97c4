#include "planner/ops/tracing/shaping.h"

#include <algorithm>
#include <numeric>

#include "planner/ops/tracing/elementwise.h"

namespace dtplan {
namespace {

/// `first`, then the indices as int64 tensors of the rank of `space`.
std::vector<Value> with_indices(Value first, const std::vector<Value>& indices, const Shape& space) {
  std::vector<Value> operands = {first};
  for (const Value& index : indices) {
    if (is_floating(index.dtype()) || index.dtype() == DType::boolean) {
      throw InputError("indices must be integers, not {}", to_string(index.dtype()));
    }
    if (broadcast_shapes(index.shape(), space) != space) {
      throw InputError("indices of shape {} do not broadcast to {}", to_string(index.shape()),
                       to_string(space));
    }
    operands.push_back(with_rank(cast(index, DType::int64), count(space)));
  }
  return operands;
}

void check_addressing(const Shape& table, const std::vector<int>& addressing, const Shape& space) {
  for (int dim = 0; dim < count(table); ++dim) {
    if (addressing[dim] != prim::kIndexed && table[dim] != space[addressing[dim]]) {
      throw InputError("shapes {} and {} differ in a dim that is not indexed", to_string(table),
                       to_string(space));
    }
  }
}

}  // namespace

Value full(const Shape& shape, Value fill, DType dtype) { return broadcast_to(cast(fill, dtype), shape); }
Value iota(int64_t size) { return Value::emit(prim::Iota{}, {}, {{size}, DType::int64}); }

Value uniform(const Shape& shape) {
  const int draw = Trace::next_draw();
  if (const std::optional<int64_t> node = Trace::replayed_node())
    return uniform(shape, prim::random_stream(*node, draw));
  return Value::emit(prim::Random{draw}, {}, {shape, DType::float64});
}

Value uniform(const Shape& shape, Value key) {
  return Value::emit(prim::Random{0}, {cast(reshape(key, {}), DType::int64)}, {shape, DType::float64});
}

Value iota_along(const Shape& shape, int64_t dim) {
  if (shape.empty()) return cast(0, DType::int64);
  const int along = wrap_dim(dim, count(shape));
  Shape column(shape.size(), 1);
  column[along] = shape[along];
  return reshape(iota(shape[along]), column);
}

Value reshape(Value x, Shape shape) {
  const Shape asked = shape;
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    check_shape(shape);
    const int64_t known = element_count(shape);
    if (known == 0) throw InputError("the -1 in {} could be any size; give it", to_string(asked));
    *open = x.elements() / known;
  }
  if (element_count(shape) != x.elements()) {
    throw InputError("shape {} has {} elements, which do not fill {}", to_string(x.shape()), x.elements(),
                     to_string(asked));
  }
  return shape == x.shape() ? x : Value::emit(prim::Reshape{}, {x}, {shape, x.dtype()});
}

Value permute(Value x, const Dims& order) {
  if (count(order) != x.rank() || count(wrap_dims(order, x.rank())) != x.rank()) {
    throw InputError("{} is not an order of the dims of shape {}", to_string(order), to_string(x.shape()));
  }
  prim::Transpose transposed;
  Shape shape;
  for (const int64_t dim : order) {
    transposed.order.push_back(wrap_dim(dim, x.rank()));
    shape.push_back(x.size(dim));
  }
  return std::ranges::is_sorted(transposed.order) ? x : Value::emit(transposed, {x}, {shape, x.dtype()});
}

Value transpose(Value x, int64_t a, int64_t b) {
  Dims order = all_dims(x.rank());
  const int first = wrap_dim(a, x.rank());
  const int second = wrap_dim(b, x.rank());
  if (first != second) std::swap(order[first], order[second]);
  return permute(x, order);
}

Value move_dim(Value x, int64_t from, int64_t to) {
  const int source = wrap_dim(from, x.rank());
  const int target = wrap_dim(to, x.rank());
  if (source == target) return x;
  Dims order = all_dims(x.rank());
  order.erase(order.begin() + source);
  order.insert(order.begin() + target, source);
  return permute(x, order);
}

Value unsqueeze(Value x, int64_t dim) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + wrap_dim(dim, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, const Dims& dims) {
  const std::vector<int> dropped = wrap_dims(dims, x.rank());
  Shape shape;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (x.size(dim) != 1 || !std::ranges::binary_search(dropped, dim)) shape.push_back(x.size(dim));
  }
  return reshape(x, shape);
}

Value with_rank(Value x, int rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), std::max(0, rank - x.rank()), 1);
  return broadcast_to(x, shape);
}

Value broadcast_to(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (broadcast_shapes(x.shape(), shape) != shape) {
    throw InputError("shape {} does not broadcast to {}", to_string(x.shape()), to_string(shape));
  }
  return Value::emit(prim::Broadcast{}, {x}, {shape, x.dtype()});
}

Value slice(Value x, int64_t dim, int64_t start, int64_t end, int64_t step) {
  if (x.rank() == 0) throw InputError("a scalar cannot be sliced");
  if (step < 1) throw InputError("a slice's step must be positive, not {}", step);
  const int along = wrap_dim(dim, x.rank());
  const int64_t size = x.size(along);
  const auto within = [size](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  Shape shape = x.shape();
  shape[along] = ceil_div(std::max<int64_t>(0, within(end) - within(start)), step);
  if (shape[along] == size) return x;
  return Value::emit(prim::Slice{along, within(start), shape[along] > 1 ? step : 1}, {x}, {shape, x.dtype()});
}

Value with_slice(Value base, int dim, int64_t start, int64_t step, Value part) {
  if (step > 1)
    return scatter(base, addressing_along(base.rank(), dim), {iota_along(part.shape(), dim) * step + start},
                   part);
  return concat({slice(base, dim, 0, start), part, slice(base, dim, start + part.size(dim), base.size(dim))},
                dim);
}

Value flip(Value x, int64_t dim) {
  return x.rank() == 0 ? x : take_along(x, dim, x.size(dim) - 1 - iota(x.size(dim)));
}

Dims inverse_order(const std::vector<int>& order) {
  Dims inverse(order.size());
  for (int dim = 0; dim < count(order); ++dim) inverse[order[dim]] = dim;
  return inverse;
}

Value select(Value x, int64_t dim, int64_t index) {
  const int64_t size = x.size(dim);
  if (index < -size || index >= size)
    throw InputError("index {} is out of range for a dim of size {}", index, size);
  const int64_t start = index < 0 ? index + size : index;
  return squeeze(slice(x, dim, start, start + 1), {dim});
}

Value concat(const std::vector<Value>& parts, int64_t dim) {
  if (parts.empty() || parts[0].rank() == 0) throw InputError("only tensors with dims can be concatenated");
  const int along = wrap_dim(dim, parts[0].rank());
  const DType dtype = result_type(parts);
  Shape shape = parts[0].shape();
  shape[along] = 0;
  std::vector<Value> operands;
  for (const Value& part : parts) {
    Shape others = part.shape();
    if (part.rank() == count(shape)) others[along] = shape[along];
    if (others != shape) {
      throw InputError("shapes {} and {} differ outside dim {}", to_string(parts[0].shape()),
                       to_string(part.shape()), along);
    }
    shape[along] = checked_add(shape[along], part.size(along));
    if (part.size(along) > 0) operands.push_back(cast(part, dtype));
  }
  if (operands.empty()) return full(shape, 0, dtype);
  return Value::emit(prim::Concat{along}, operands, {shape, dtype});
}

Value pad(Value x, int64_t dim, int64_t before, int64_t after, Value fill) {
  const int64_t size = x.size(dim);
  const int64_t padded = checked_add(checked_add(size, before), after);
  if (padded < 0)
    throw InputError("padding {} and {} cut more than the dim's {} elements", before, after, size);
  const int64_t first = std::min(size, before < 0 ? -std::max(before, -size) : 0);
  const Value kept = slice(x, dim, first, std::max(first, size + std::min<int64_t>(after, 0)));
  const int64_t leading = std::clamp<int64_t>(before, 0, padded);
  const auto filler = [&](int64_t length) {
    Shape shape = x.shape();
    shape[wrap_dim(dim, x.rank())] = length;
    return full(shape, fill, x.dtype());
  };
  return concat({filler(leading), kept, filler(padded - leading - kept.size(dim))}, dim);
}

Value gather(Value table, const std::vector<int>& addressing, const std::vector<Value>& indices,
             const Shape& shape) {
  check_addressing(table.shape(), addressing, shape);
  return Value::emit(prim::Gather{addressing}, with_indices(table, indices, shape), {shape, table.dtype()});
}

Value take_along(Value table, int64_t dim, Value index) {
  if (table.rank() == 0) table = unsqueeze(table, 0);
  const int along = wrap_dim(dim, table.rank());
  Shape shape = table.shape();
  shape.erase(shape.begin() + along);
  shape.insert(shape.begin() + along, index.shape().begin(), index.shape().end());
  std::vector<int> addressing = addressing_along(table.rank(), along);
  for (int later = along + 1; later < table.rank(); ++later) addressing[later] += index.rank() - 1;
  Shape aligned = index.shape();
  aligned.resize(shape.size() - along, 1);
  return gather(table, addressing, {reshape(index, aligned)}, shape);
}

Value pick_along(Value table, int64_t dim, Value index) {
  return gather(table, addressing_along(table.rank(), wrap_dim(dim, table.rank())), {index}, index.shape());
}

Value from_all_shards(Value x, int64_t dim) { return take_along(x, dim, iota(x.size(dim))); }

int64_t block_count(int64_t size, int64_t least_length) {
  int64_t blocks = 1;
  // The factors of common mesh sizes, the likeliest first.
  for (const int factor : {2, 3, 2, 2, 2, 2, 2, 5}) {
    if (size % (blocks * factor) == 0 && size / (blocks * factor) >= least_length) blocks *= factor;
  }
  return blocks;
}

Value unflatten(Value x, int64_t dim, const Shape& sizes) {
  if (x.rank() == 0) throw InputError("a scalar has no dim to unflatten");
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + wrap_dim(dim, x.rank())), sizes.begin(), sizes.end());
  return reshape(x, shape);
}

Value scatter(Value table, const std::vector<int>& addressing, const std::vector<Value>& indices,
              Value updates) {
  check_addressing(table.shape(), addressing, updates.shape());
  std::vector<Value> operands = with_indices(cast(updates, table.dtype()), indices, updates.shape());
  operands.push_back(table);
  return Value::emit(prim::Scatter{addressing, std::nullopt}, operands, table.type());
}

Value scatter_combined(const Shape& shape, const std::vector<int>& addressing,
                       const std::vector<Value>& indices, Value updates, Reduction combine) {
  check_addressing(shape, addressing, updates.shape());
  if (updates.dtype() == DType::boolean && combine.kind == Reduction::sum) combine.kind = Reduction::max;
  return Value::emit(prim::Scatter{addressing, combine}, with_indices(updates, indices, updates.shape()),
                     {shape, updates.dtype()});
}

std::vector<int> addressing_along(int rank, int dim) {
  std::vector<int> addressing(rank);
  std::iota(addressing.begin(), addressing.end(), 0);
  addressing[dim] = prim::kIndexed;
  return addressing;
}

Dims all_dims(int rank) {
  Dims dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

std::vector<int> wrap_dims(const Dims& dims, int rank) {
  std::vector<int> wrapped;
  for (const int64_t dim : dims) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  if (std::ranges::adjacent_find(wrapped) != wrapped.end())
    throw InputError("{} repeats a dim", to_string(dims));
  if (rank == 0) wrapped.clear();
  return wrapped;
}

}  // namespace dtplan
