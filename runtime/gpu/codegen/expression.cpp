#include "runtime/gpu/codegen/expression.h"

#include <algorithm>
#include <optional>

#include "runtime/host/combining.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

}  // namespace

bool Expression::is_dense() const {
  const auto* stored = as<Stored>();
  return stored != nullptr && is_contiguous(shape(), stored->strides);
}

void Expression::become_view_if_possible() {
  if (operands.size() != 1 || operands[0]->as<Stored>() == nullptr) return;
  const Stored& source = *operands[0]->as<Stored>();
  const Shape& from = operands[0]->shape();
  Stored view = source;
  if (const auto* transposed = as<prim::Transpose>()) {
    for (int dim = 0; dim < type.rank(); ++dim) view.strides[dim] = source.strides[transposed->order[dim]];
  } else if (const auto* sliced = as<prim::Slice>()) {
    view.place.offset += sliced->start * source.strides[sliced->dim] * size_of(type.dtype);
    view.strides[sliced->dim] *= sliced->step;
  } else if (as<prim::Broadcast>() != nullptr) {
    for (int dim = 0; dim < count(from); ++dim) view.strides[dim] *= from[dim] == 1 ? 0 : 1;
    view.strides.insert(view.strides.begin(), type.rank() - count(from), 0);
  } else if (as<prim::Reshape>() != nullptr) {
    const std::optional<Shape> strides = reshaped_strides(from, source.strides, shape());
    if (!strides) return;
    view.strides = *strides;
  } else if (as<prim::Bitcast>() == nullptr) {
    return;
  }
  *this = {view, type};
}

Lazy make(Expression expression) {
  if (expression.elements() == 0) expression = {Stored{{}, strides_of(expression.shape())}, expression.type};
  for (const Lazy& operand : expression.operands)
    expression.depth = std::max(expression.depth, operand->depth + 1);
  expression.become_view_if_possible();
  return std::make_shared<Expression>(std::move(expression));
}

Lazy stored_at(Place place, TensorType type, Shape strides) {
  return make({Stored{place, std::move(strides)}, std::move(type)});
}

Lazy deferred(TensorType type, std::function<Lazy()> work) {
  return make({Deferred{std::move(work)}, std::move(type)});
}

Lazy real(double value, DType dtype) { return make({prim::Constant{value, 0}, {{}, dtype}}); }

Lazy integer(int64_t value, DType dtype) {
  return make({prim::Constant{static_cast<double>(value), value}, {{}, dtype}});
}

Lazy identity_of(const Reduction& reduction, DType dtype) {
  if (!is_floating(dtype)) return integer(Combiner<int64_t>(reduction, dtype).identity(), dtype);
  const Combiner<double> combiner(reduction, dtype);
  return real(combiner.finish(combiner.identity(), 1), dtype);
}

Lazy sequence_along(const Lattice& numbers, int dim, int rank) {
  Shape shape(rank, 1);
  shape[dim] = numbers.size();
  return reshape(make({Sequence{numbers}, {{numbers.size()}, DType::int64}}), shape);
}

Lazy global_offsets(const Region& region) {
  Lattice all;
  const Shape strides = strides_of(region.whole);
  for (int dim = 0; dim < count(strides); ++dim) {
    const Lattice held = held_indices(region, dim);
    all.start += held.start * strides[dim];
    all.counts.insert(all.counts.end(), held.counts.begin(), held.counts.end());
    for (const int64_t stride : held.strides) all.strides.push_back(stride * strides[dim]);
  }
  return reshape(sequence_along(all, 0, 1), region.shape());
}

Lazy map(Function function, std::vector<Lazy> operands) {
  const bool compares = function >= Function::eq && function <= Function::le;
  TensorType type{{}, compares ? DType::boolean : operands.back()->type.dtype};
  for (const Lazy& operand : operands) type.shape = broadcast_shapes(type.shape, operand->shape());
  return make({prim::Map{function}, type, std::move(operands)});
}

Lazy cast(const Lazy& x, DType dtype) {
  return x->type.dtype == dtype ? x : make({prim::Cast{}, {x->shape(), dtype}, {x}});
}

Lazy reshape(const Lazy& x, const Shape& shape) {
  if (element_count(shape) != x->elements())
    throw Rejection("the shards of its operand and result do not line up");
  return shape == x->shape() ? x : make({prim::Reshape{}, {shape, x->type.dtype}, {x}});
}

Lazy transpose(const Lazy& x, const std::vector<int>& order) {
  Shape shape;
  for (const int dim : order) shape.push_back(x->shape()[dim]);
  return std::ranges::is_sorted(order) ? x : make({prim::Transpose{order}, {shape, x->type.dtype}, {x}});
}

Lazy broadcast(const Lazy& x, const Shape& shape) {
  if (broadcast_shapes(x->shape(), shape) != shape)
    throw InputError("a shard of shape {} does not broadcast to {}", to_string(x->shape()), to_string(shape));
  return shape == x->shape() ? x : make({prim::Broadcast{}, {shape, x->type.dtype}, {x}});
}

Lazy slice(const Lazy& x, int dim, int64_t start, int64_t length, int64_t step) {
  TensorType type = x->type;
  type.shape[dim] = length;
  return type == x->type ? x : make({prim::Slice{dim, start, step}, type, {x}});
}

Function function_of(Reduction::Kind kind) {
  if (kind == Reduction::max) return Function::maximum;
  if (kind == Reduction::min) return Function::minimum;
  return kind == Reduction::product ? Function::mul : Function::add;
}

Lazy reduce(const Lazy& x, const Reduction& reduction, const std::vector<int>& dims) {
  const DType dtype = x->type.dtype;
  const DType wide = number_type(dtype);
  std::vector<int> order;
  Shape kept;
  int64_t length = 1;
  int64_t innermost = 1;  // How many neighbouring elements are combined.
  for (int dim = 0; dim < x->type.rank(); ++dim) {
    const int64_t size = x->shape()[dim];
    if (std::ranges::binary_search(dims, dim)) {
      length *= size;
      innermost *= size;
    } else {
      order.push_back(dim);
      kept.push_back(size);
      if (size > 1) innermost = 1;
    }
  }
  if (length == 0) return broadcast(identity_of(reduction, dtype), kept);
  if (reduction.kind == Reduction::avg)
    return cast(map(Function::div, {reduce(cast(x, wide), {}, dims), integer(length, wide)}), dtype);
  if (reduction.kind == Reduction::norm) {
    // High powers would overflow float32.
    const DType exact = reduction.order == 1 || reduction.order == 2 ? wide : DType::float64;
    const Lazy powers =
        map(Function::pow, {map(Function::abs, {cast(x, exact)}), real(reduction.order, exact)});
    return cast(map(Function::pow, {reduce(powers, {}, dims), real(1 / reduction.order, exact)}), dtype);
  }
  if (length == 1) return reshape(x, kept);
  order.insert(order.end(), dims.begin(), dims.end());
  Shape rows = kept;
  rows.push_back(length);
  const Fold fold{reduction.kind, *identity_of(reduction, wide)->as<prim::Constant>(), innermost >= 4};
  return cast(make({fold, {kept, wide}, {cast(reshape(transpose(x, order), rows), wide)}}), dtype);
}

}  // namespace dtplan::runtime::gpu
