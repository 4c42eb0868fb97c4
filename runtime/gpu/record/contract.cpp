#include <algorithm>
#include <numeric>

#include "runtime/gpu/record/primitives.h"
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
  Lazy product = recorder.new_tensor({shape, dtype});
  recorder.run(Gemm{dtype, shape[0], shape[1], shape[2], k, *as_operand(a), *as_operand(b)}, {a, b},
               {product});
  return product;
}

}  // namespace

/// Operands are copied only if strides cannot make matrices of them.
Lazy contract(Recorder& recorder, const prim::Contract& labels, const Lazy& lhs, const Lazy& rhs) {
  const BatchedMatmul product = as_batched_matmul(labels, lhs->shape(), rhs->shape());
  const Lazy a = reshape(transpose(lhs, product.lhs_order), {product.batches, product.m, product.k});
  const Lazy b = reshape(transpose(rhs, product.rhs_order), {product.batches, product.k, product.n});
  const Lazy matrices = deferred({{product.batches, product.m, product.n}, lhs->type.dtype},
                                 [&recorder, a, b] { return multiply(recorder, a, b); });
  return transpose(reshape(matrices, product.product_shape), product.result_order);
}

}  // namespace dtplan::runtime::gpu
