#include <algorithm>

#include "runtime/gpu/record/primitives.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

/// Turns the index operands, which start at 1, from global into local ones.
void localise(const std::vector<int>& addressing, const Region& table, std::vector<Lazy>& operands) {
  for (int dim = 0, operand = 1; dim < count(addressing); ++dim) {
    if (addressing[dim] != prim::kIndexed) continue;
    Lazy& indices = operands[operand++];
    indices = make({Locate{table.whole[dim], held_indices(table, dim)}, indices->type, {indices}});
  }
}

Lazy is_negative(const Lazy& x) { return map(Function::lt, {x, integer(0)}); }

/// Each update's offset in a dense table of `shape`, or -1 if another rank holds its place.
Lazy table_offsets(const std::vector<int>& addressing, const std::vector<Lazy>& operands,
                   const Shape& shape) {
  const Shape& space = operands[0]->shape();
  const Shape strides = strides_of(shape);
  Lattice direct{0, space, Shape(space.size())};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (addressing[dim] != prim::kIndexed) direct.strides[addressing[dim]] += strides[dim];
  }
  Lazy offsets = reshape(sequence_along(direct, 0, 1), space);
  for (size_t dim = 0, operand = 1; dim < shape.size(); ++dim) {
    if (addressing[dim] != prim::kIndexed) continue;
    const Lazy& index = operands[operand++];
    const Lazy further = map(Function::add, {offsets, map(Function::mul, {index, integer(strides[dim])})});
    offsets =
        map(Function::where, {is_negative(map(Function::minimum, {index, offsets})), integer(-1), further});
  }
  return offsets;
}

/// Whether no two updates can go to one place, whatever the indices.
bool cannot_collide(const std::vector<int>& addressing, const Shape& space) {
  for (int dim = 0; dim < count(space); ++dim) {
    if (space[dim] > 1 && std::ranges::count(addressing, dim) == 0) return false;
  }
  return true;
}

}  // namespace

Lazy gather(const prim::Gather& how, std::vector<Lazy> operands, const Region& table, const Shape& shape) {
  const DType dtype = operands[0]->type.dtype;
  if (operands[0]->elements() == 0) return broadcast(integer(0, dtype), shape);
  localise(how.addressing, table, operands);
  return make({how, {shape, dtype}, std::move(operands)});
}

Lazy scatter(Recorder& recorder, const prim::Scatter& how, std::vector<Lazy> operands, const Region& table) {
  const Lazy updates = operands[0];
  const TensorType type{table.shape(), updates->type.dtype};
  localise(how.addressing, table, operands);
  const Lazy offsets = table_offsets(how.addressing, operands, type.shape);
  const auto scattered = [&](const Lazy& base, const Lazy& values, std::optional<Reduction::Kind> combine) {
    return deferred({type.shape, base->type.dtype},
                    [&recorder, base, values, offsets, combine, shape = type.shape] {
                      Lazy result = recorder.copy(broadcast(base, shape));
                      recorder.assign({values, where_is(result), offsets, combine});
                      return result;
                    });
  };
  const bool is_plain = cannot_collide(how.addressing, updates->shape());
  if (how.combine) {
    const Lazy identity = identity_of(*how.combine, type.dtype);
    if (is_plain) return scattered(identity, updates, std::nullopt);
    const DType wide = number_type(type.dtype);
    return cast(scattered(cast(identity, wide), cast(updates, wide), how.combine->kind), type.dtype);
  }
  if (is_plain || updates->elements() == 0) return scattered(operands.back(), updates, std::nullopt);
  // The last update to a place stays, so each place first learns which that is.
  const Lazy numbers = reshape(sequence_along({0, {updates->elements()}, {1}}, 0, 1), updates->shape());
  const Lazy last = scattered(integer(-1), numbers, Reduction::max);
  const Lazy winners =
      make({prim::Gather{{prim::kIndexed}}, type, {reshape(updates, {updates->elements()}), last}});
  return map(Function::where, {is_negative(last), operands.back(), winners});
}

}  // namespace dtplan::runtime::gpu
