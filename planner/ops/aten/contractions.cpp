#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

Value matmul_of_rank(Value a, Value b, int rank) {
  require(a.rank() == rank && b.rank() == rank && (rank < 3 || a.size(0) == b.size(0)),
          "shapes {} and {} must have {} dims each{}", to_string(a.shape()), to_string(b.shape()), rank,
          rank < 3 ? "" : ", and one batch size");
  return matmul(a, b);
}

/// beta * self + alpha * product. With beta 0, even a NaN in `self` is ignored.
Value accumulate(const Call& c, Value product) {
  const DType dtype = product.dtype();
  const Value scaled = widen(product) * cast(c["alpha"], compute_type(dtype));
  if (c.real("beta") == 0) return cast(scaled, dtype);
  return cast(scaled + broadcast_to(widen(c["self"]) * cast(c["beta"], compute_type(dtype)), product.shape()),
              dtype);
}

/// A grouped matmul: each stretch of a dim that `offs` ends is multiplied by its own matrix. It is written as
/// a matmul of masked copies, one for each group, so groups can be sharded as experts are; the kernel does
/// only the unmasked share.
Value grouped_matmul(const Call& c) {
  const Value a = c["self"];
  const Value b = c["mat2"];
  if (a.rank() == 3 && b.rank() == 3) return matmul_of_rank(a, b, 3);
  require(
      c.has("offs") && c["offs"].rank() == 1 && a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-2),
      "shapes {} and {} need equal inner sizes, and a vector of offsets", to_string(a.shape()),
      to_string(b.shape()));
  const int64_t groups = c["offs"].size(0);
  Trace::mark_sparse(1 / static_cast<double>(std::max<int64_t>(groups, 1)));
  const auto by_group = [&](Value matrix, int dim) {
    // Counting the ends at or before a position gives its group.
    const Value group = sum(cast(unsqueeze(iota(matrix.size(dim)), 1) >= c["offs"], DType::int64), {1});
    Trace::keep_whole(c["offs"], 0);
    return where(equal(reshape(iota(groups), {groups, 1, 1}), unsqueeze(group, 1 - dim)), matrix, 0);
  };
  if (b.rank() == 3) return einsum("gmk,gkn->mn", {by_group(a, 0), b});
  return a.rank() == 3 ? einsum("gmk,gkn->mn", {a, by_group(b, 1)})
                       : einsum("gmk,kn->gmn", {by_group(a, 1), b});
}

Value scaled_product(const Call& c) {
  Value product = matmul_of_rank(widen(c["self"]), widen(c["mat2"]), 2) * c["scale_a"] * c["scale_b"];
  if (c.has("bias")) product = product + c["bias"];
  return cast(product, c.dtype_or(c["self"].dtype(), "out_dtype"));
}

Value linear(const Call& c) {
  const Value product = matmul(c["input"], transpose(c["weight"], 0, -1));
  return c.has("bias") ? product + c["bias"] : product;
}

}  // namespace

void define_contractions(Registry& registry) {
  registry.define("dot(Tensor self, Tensor tensor)",
                  [](const Call& c) { return matmul_of_rank(c["self"], c["tensor"], 1); });
  registry.define("mm(Tensor self, Tensor mat2)",
                  [](const Call& c) { return matmul_of_rank(c["self"], c["mat2"], 2); });
  registry.define("bmm(Tensor self, Tensor mat2)",
                  [](const Call& c) { return matmul_of_rank(c["self"], c["mat2"], 3); });
  registry.define("matmul(Tensor self, Tensor other)",
                  [](const Call& c) { return matmul(c["self"], c["other"]); });
  registry.define("addmm(Tensor self, Tensor mat1, Tensor mat2, Scalar beta=1, Scalar alpha=1)",
                  [](const Call& c) { return accumulate(c, matmul_of_rank(c["mat1"], c["mat2"], 2)); });
  registry.define("baddbmm(Tensor self, Tensor batch1, Tensor batch2, Scalar beta=1, Scalar alpha=1)",
                  [](const Call& c) { return accumulate(c, matmul_of_rank(c["batch1"], c["batch2"], 3)); });
  registry.define("mv(Tensor self, Tensor vec)", [](const Call& c) { return matmul(c["self"], c["vec"]); });
  registry.define("outer(Tensor self, Tensor vec2)", [](const Call& c) {
    return einsum("i,j->ij", {c["self"], c["vec2"]});
  });
  registry.define(
      "_scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? "
      "scale_result, ScalarType? out_dtype, bool use_fast_accum=False)",
      scaled_product);
  registry.define("_grouped_mm(Tensor self, Tensor mat2, Tensor? offs, Tensor? bias, ScalarType? out_dtype)",
                  [](const Call& c) {
                    require(!c.has("bias"), "it takes no bias, as in PyTorch");
                    return cast(grouped_matmul(c), c.dtype_or(c["self"].dtype(), "out_dtype"));
                  });
  registry.define("linear(Tensor input, Tensor weight, Tensor? bias)", linear);
  registry.define("einsum(str equation, Tensor[] tensors, int[]? path)",
                  [](const Call& c) { return einsum(c.text("equation"), c.values("tensors")); });
}

}  // namespace dtplan::aten
