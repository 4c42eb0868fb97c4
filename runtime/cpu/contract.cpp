#include <algorithm>

#include "runtime/cpu/blas.h"
#include "runtime/cpu/primitives.h"
#include "runtime/host/batched_matmul.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {
namespace {

template <class Number>
Array multiply_batches(const Array& lhs, const Array& rhs, const BatchedMatmul& product, DType dtype) {
  const int64_t m = product.m, n = product.n, k = product.k;
  if (std::max({m, n, k}) > INT32_MAX)
    throw MachineError("a matrix has a side of over 2^31, which BLAS cannot take; use more ranks");
  Array result = Array::allocate({product.product_shape, dtype});
  std::vector<Number> a(m * k);
  std::vector<Number> b(k * n);
  std::vector<Number> c(m * n);
  for (int64_t batch = 0; batch < product.batches && !c.empty(); ++batch) {
    load<Number>(lhs, batch * m * k, a);
    load<Number>(rhs, batch * k * n, b);
    if (k > 0)
      multiply_matrices(static_cast<int>(m), static_cast<int>(n), static_cast<int>(k), a.data(), b.data(),
                        c.data());
    store<Number>(result, batch * m * n, c);
  }
  return result;
}

}  // namespace

Array run(const prim::Contract& contract, const Launch& launch) {
  const BatchedMatmul product =
      as_batched_matmul(contract, launch.operands[0].shape(), launch.operands[1].shape());
  const Array lhs = transposed(launch.operands[0], product.lhs_order);
  const Array rhs = transposed(launch.operands[1], product.rhs_order);
  const DType dtype = launch.equation.type.dtype;
  auto* multiply = dtype == DType::float64 ? multiply_batches<double> : multiply_batches<float>;
  if (!is_floating(dtype)) multiply = multiply_batches<int64_t>;
  return transposed(multiply(lhs, rhs, product, dtype), product.result_order);
}

}  // namespace dtplan::runtime::cpu
