#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/gpu/primitives.h"

namespace dtplan::runtime::gpu {
namespace {

using Labels = std::vector<int>;

bool has(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }

Labels joined(Labels first, const Labels& second, const Labels& third) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

Lazy arranged(const Lazy& x, const Labels& held, const Labels& wanted) {
  std::vector<int> order;
  for (const int label : wanted)
    order.push_back(static_cast<int>(std::ranges::find(held, label) - held.begin()));
  return transpose(x, order);
}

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
  Lazy product = recorder.new_tensor({shape, dtype});
  recorder.run(Gemm{dtype, shape[0], shape[1], shape[2], k, *as_operand(a), *as_operand(b)}, {a, b},
               {product});
  return product;
}

}  // namespace

/// Any two-operand einsum is a batch of matrix products. Operands are copied only if strides cannot say so.
Lazy contract(Recorder& recorder, const prim::Contract& labels, const Lazy& lhs, const Lazy& rhs) {
  std::map<int, int64_t> sizes;
  for (const auto& [held, operand] : {std::pair(labels.lhs, lhs), {labels.rhs, rhs}}) {
    for (size_t dim = 0; dim < held.size(); ++dim) {
      if (sizes.emplace(held[dim], operand->shape()[dim]).first->second != operand->shape()[dim])
        throw Rejection("the shards of its operands do not line up");
    }
  }
  const auto shape_of = [&](const Labels& some) {
    Shape shape;
    for (const int label : some) shape.push_back(sizes[label]);
    return shape;
  };
  Labels batch, rows, columns, summed;
  for (const int label : labels.result)
    (!has(labels.rhs, label) ? rows : has(labels.lhs, label) ? batch : columns).push_back(label);
  for (const int label : labels.lhs) {
    if (!has(labels.result, label)) summed.push_back(label);
  }
  const auto as_matrices = [&](const Lazy& x, const Labels& held, const Labels& first, const Labels& second) {
    return reshape(
        arranged(x, held, joined(batch, first, second)),
        {element_count(shape_of(batch)), element_count(shape_of(first)), element_count(shape_of(second))});
  };
  const Lazy a = as_matrices(lhs, labels.lhs, rows, summed);
  const Lazy b = as_matrices(rhs, labels.rhs, summed, columns);
  const Lazy product = deferred({{a->shape()[0], a->shape()[1], b->shape()[2]}, lhs->type.dtype},
                                [&recorder, a, b] { return multiply(recorder, a, b); });
  const Labels made = joined(batch, rows, columns);
  return arranged(reshape(product, shape_of(made)), made, labels.result);
}

}  // namespace dtplan::runtime::gpu
