#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

Value product_of_rank(Value a, Value b, int rank) {
  require(a.rank() == rank && b.rank() == rank && (rank < 3 || a.size(0) == b.size(0)),
          "shapes {} and {} must have {} dims each{}", to_string(a.shape()), to_string(b.shape()), rank,
          rank < 3 ? "" : ", and one batch size");
  return matmul(a, b);
}

/// beta * self + alpha * product. With beta 0, even a NaN in `self` is ignored.
Value accumulate(const Call& c, Value product) {
  const DType dtype = product.dtype();
  const Value scaled = widen(product) * c["alpha"];
  if (c.real("beta") == 0) return cast(scaled, dtype);
  return cast(scaled + broadcast_to(widen(c["self"]) * c["beta"], product.shape()), dtype);
}

Value linear(const Call& c) {
  const Value product = matmul(c["input"], transpose(c["weight"], 0, -1));
  return c.has("bias") ? product + c["bias"] : product;
}

}  // namespace

void define_contractions(Registry& registry) {
  registry.define("dot(Tensor self, Tensor tensor)",
                  [](const Call& c) { return product_of_rank(c["self"], c["tensor"], 1); });
  registry.define("mm(Tensor self, Tensor mat2)",
                  [](const Call& c) { return product_of_rank(c["self"], c["mat2"], 2); });
  registry.define("bmm(Tensor self, Tensor mat2)",
                  [](const Call& c) { return product_of_rank(c["self"], c["mat2"], 3); });
  registry.define("matmul(Tensor self, Tensor other)",
                  [](const Call& c) { return matmul(c["self"], c["other"]); });
  registry.define("addmm(Tensor self, Tensor mat1, Tensor mat2, Scalar beta=1, Scalar alpha=1)",
                  [](const Call& c) { return accumulate(c, product_of_rank(c["mat1"], c["mat2"], 2)); });
  registry.define("baddbmm(Tensor self, Tensor batch1, Tensor batch2, Scalar beta=1, Scalar alpha=1)",
                  [](const Call& c) { return accumulate(c, product_of_rank(c["batch1"], c["batch2"], 3)); });
  registry.define("linear(Tensor input, Tensor weight, Tensor? bias)", linear);
  registry.define("einsum(str equation, Tensor[] tensors, int[]? path)",
                  [](const Call& c) { return einsum(c.text("equation"), c.values("tensors")); });
}

}  // namespace dtplan::aten
