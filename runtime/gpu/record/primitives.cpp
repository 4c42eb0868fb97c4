#include "runtime/gpu/record/primitives.h"

#include <algorithm>
#include <numeric>

#include "runtime/host/batched_matmul.h"

namespace dtplan::runtime::gpu {
namespace {

/// How BLAS would read a stored [batch, rows, columns], if it can as it lies.
std::optional<Gemm::Operand> as_operand(const Lazy& matrices) {
  const auto& [place, strides] = where_is(matrices);
  const Shape& shape = matrices->shape();
  for (const bool is_row_major : {true, false}) {
    const int inner = is_row_major ? 2 : 1;
    const int outer = 3 - inner;
    const int64_t leading = shape[outer] == 1 ? shape[inner] : strides[outer];
    if ((shape[inner] == 1 || strides[inner] == 1) && leading >= shape[inner] && leading <= INT32_MAX) {
      return Gemm::Operand{is_row_major, leading, shape[0] == 1 ? 0 : strides[0],
                           static_cast<int>(std::gcd<int64_t>(place.offset, 256))};
    }
  }
  return std::nullopt;
}

/// [batch, m, k] by [batch, k, n].
Lazy multiply(Recorder& recorder, Lazy a, Lazy b) {
  const DType dtype = a->type.dtype;
  const Shape shape = {a->shape()[0], a->shape()[1], b->shape()[2]};
  const int64_t k = a->shape()[2];
  if (!is_floating(dtype) || k <= 1) {
    const Lazy terms = map(prim::Function::mul,
                           {reshape(a, {shape[0], shape[1], k, 1}), reshape(b, {shape[0], 1, k, shape[2]})});
    return reduce(terms, {}, {2});
  }
  if (is_float8(dtype))
    return cast(multiply(recorder, cast(a, DType::float32), cast(b, DType::float32)), dtype);
  if (std::max({std::ranges::max(shape), k}) > INT32_MAX)
    throw MachineError("a matrix has a side of over 2^31, which cuBLAS cannot take; use more ranks");
  for (Lazy* operand : {&a, &b}) {
    recorder.store({*operand});
    if (!as_operand(*operand)) *operand = recorder.copy(*operand);
  }
  Lazy result = recorder.new_tensor({shape, dtype});
  recorder.run(Gemm{dtype, shape[0], shape[1], shape[2], k, *as_operand(a), *as_operand(b)}, {a, b},
               {result});
  return result;
}

using prim::Function;

/// The order that swaps `dim` with the last, and so undoes itself.
std::vector<int> with_last(int dim, int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim], order.back());
  return order;
}

/// Integers in the order of the numbers, with the two zeros equal and NaN the greatest.
Lazy sort_keys(const Lazy& x) {
  if (!is_floating(x->type.dtype)) return cast(x, DType::int64);
  const Lazy wide = map(Function::add, {cast(x, DType::float64), real(0, DType::float64)});
  const Lazy bits = make({prim::Bitcast{}, {x->shape(), DType::int64}, {wide}});
  const Lazy greatest = integer(INT64_MAX);
  const Lazy ordered = map(Function::where, {map(Function::lt, {bits, integer(0)}),
                                             map(Function::bitwise_xor, {bits, greatest}), bits});
  return map(Function::where, {map(Function::eq, {wide, wide}), ordered, greatest});
}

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

/// Operands are copied only if strides cannot make matrices of them.
Lazy contract(Recorder& recorder, const prim::Contract& labels, const Lazy& lhs, const Lazy& rhs) {
  const BatchedMatmul matmul = as_batched_matmul(labels, lhs->shape(), rhs->shape());
  const Lazy a = reshape(transpose(lhs, matmul.lhs_order), {matmul.batches, matmul.m, matmul.k});
  const Lazy b = reshape(transpose(rhs, matmul.rhs_order), {matmul.batches, matmul.k, matmul.n});
  const Lazy matrices = deferred({{matmul.batches, matmul.m, matmul.n}, lhs->type.dtype},
                                 [&recorder, a, b] { return multiply(recorder, a, b); });
  return transpose(reshape(matrices, matmul.output_shape), matmul.result_order);
}

/// Each part's kernel writes straight into its stretch of the result.
Lazy concat(Recorder& recorder, const std::vector<Lazy>& parts, int dim) {
  TensorType type = parts[0]->type;
  type.shape[dim] = 0;
  for (const Lazy& part : parts) type.shape[dim] += part->shape()[dim];
  return deferred(type, [&recorder, parts, dim, type] {
    Lazy result = recorder.new_tensor(type);
    int64_t filled = 0;
    for (const Lazy& part : parts) {
      recorder.assign({part, where_is(slice(result, dim, filled, part->shape()[dim]))});
      filled += part->shape()[dim];
    }
    return result;
  });
}

Lazy scan(Recorder& recorder, const prim::Scan& how, const Lazy& x) {
  const std::vector<int> order = with_last(how.dim, x->type.rank());
  const Lazy rows = cast(transpose(x, order), is_floating(x->type.dtype) ? DType::float64 : DType::int64);
  const Lazy scanned = deferred(rows->type, [&recorder, rows, kind = how.reduction.kind] {
    const int64_t length = rows->shape().back();
    Lazy result = recorder.new_tensor(rows->type);
    recorder.run(RowScan{rows->type.dtype, kind, rows->elements() / length, length}, {recorder.dense(rows)},
                 {result});
    return result;
  });
  return cast(transpose(scanned, order), x->type.dtype);
}

/// One sort of (row, key, position) does all rows at once, and is stable.
Lazy argsort(Recorder& recorder, const prim::Sort& how, const Lazy& x) {
  const std::vector<int> order = with_last(how.dim, x->type.rank());
  Lazy keys = sort_keys(transpose(x, order));
  if (how.descending) keys = map(Function::bitwise_not, {keys});
  const Lazy positions = deferred(keys->type, [&recorder, keys] {
    const int64_t length = keys->shape().back();
    const Shape counts = {keys->elements() / length, length};
    const Lazy rows = sequence_along({0, counts, {1, 0}}, 0, 2);
    const Lazy columns = sequence_along({0, counts, {0, 1}}, 0, 2);
    const Lazy triples = recorder.dense(concat(recorder, {rows, reshape(keys, rows->shape()), columns}, 1));
    recorder.run(TripleSort{keys->elements()}, {}, {triples});
    return reshape(slice(triples, 1, 2, 1), keys->shape());
  });
  // A copy, since a view would keep the triples alive.
  return make({prim::Cast{}, {x->shape(), DType::int64}, {transpose(positions, order)}});
}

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
