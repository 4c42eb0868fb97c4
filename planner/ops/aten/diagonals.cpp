#include "planner/ops/aten/diagonals.h"

#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// The diagonal of a tensor of `whole` shape, in the terms of prim::Gather. It becomes the last dim.
struct Diagonal {
  Diagonal(const Shape& whole, int64_t offset, int64_t dim1, int64_t dim2) {
    const int rows = wrap_dim(dim1, count(whole));
    const int columns = wrap_dim(dim2, count(whole));
    require(rows != columns && std::abs(offset) < INT32_MAX,
            "a diagonal needs two different dims, and an offset within them");
    const int64_t first_row = std::max<int64_t>(-offset, 0);
    const int64_t first_column = std::max<int64_t>(offset, 0);
    const int64_t length =
        std::max<int64_t>(0, std::min(whole[rows] - first_row, whole[columns] - first_column));
    for (int dim = 0; dim < count(whole); ++dim) {
      const bool is_indexed = dim == rows || dim == columns;
      addressing.push_back(is_indexed ? prim::kIndexed : count(shape));
      if (is_indexed) indices.push_back(iota(length) + (dim == rows ? first_row : first_column));
      if (!is_indexed) shape.push_back(whole[dim]);
    }
    shape.push_back(length);
  }

  std::vector<int> addressing;
  std::vector<Value> indices;
  Shape shape;
};

Value embedded(Value x, int64_t offset, int64_t dim1, int64_t dim2) {
  require(x.rank() > 0 && std::abs(offset) < INT32_MAX, "a diagonal needs a dim, and a modest offset");
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  for (const int dim : wrap_dims({dim1, dim2}, x.rank() + 1))
    shape.insert(shape.begin() + dim, x.size(-1) + std::abs(offset));
  const Diagonal places(shape, offset, dim1, dim2);
  return scatter_combined(shape, places.addressing, places.indices, x, {});
}

Value diagonal_in(const Call& c) {
  return diagonal(c["self"], c.integer("offset"), c.integer("dim1"), c.integer("dim2"));
}

}  // namespace

Value diagonal(Value x, int64_t offset, int64_t dim1, int64_t dim2) {
  const Diagonal places(x.shape(), offset, dim1, dim2);
  return gather(x, places.addressing, places.indices, places.shape);
}

Value triangle(Value x, bool upper, int64_t offset) {
  require(x.rank() >= 2, "shape {} is not that of a matrix", to_string(x.shape()));
  const Value above = iota_along(x.shape(), -1) - iota_along(x.shape(), -2);
  return where(upper ? above >= offset : above <= offset, x, false);
}

Value identity_matrix(int64_t rows, int64_t columns, DType dtype) {
  return cast(equal(unsqueeze(iota(rows), 1), iota(columns)), dtype);
}

void define_diagonals(Registry& r) {
  const std::string placed = "int offset=0, int dim1=0, int dim2=1)";
  r.define("tril(Tensor self, int diagonal=0)",
           [](const Call& c) { return triangle(c["self"], false, c.integer("diagonal")); });
  r.define("triu(Tensor self, int diagonal=0)",
           [](const Call& c) { return triangle(c["self"], true, c.integer("diagonal")); });
  r.define("diagonal(Tensor self, " + placed, [](const Call& c) { return aliasing(diagonal_in(c)); });
  r.define("diagonal_copy(Tensor self, " + placed, diagonal_in);
  r.define("diagonal_scatter(Tensor self, Tensor src, " + placed, [](const Call& c) {
    const Diagonal places(c["self"].shape(), c.integer("offset"), c.integer("dim1"), c.integer("dim2"));
    return scatter(c["self"], places.addressing, places.indices, broadcast_to(c["src"], places.shape));
  });
  r.define("diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1)", [](const Call& c) {
    return embedded(c["self"], c.integer("offset"), c.integer("dim1"), c.integer("dim2"));
  });
  r.define("diag(Tensor self, int diagonal=0)", [](const Call& c) {
    return c["self"].rank() == 1 ? embedded(c["self"], c.integer("diagonal"), 0, 1)
                                 : diagonal(c["self"], c.integer("diagonal"), 0, 1);
  });
  r.define("trace(Tensor self)", [](const Call& c) { return sum(diagonal(c["self"], 0, 0, 1), {0}); });
  r.define("eye.default|m(int n, int? m, ScalarType? dtype)", [](const Call& c) {
    return identity_matrix(c.integer("n"), c.integer_or("m", c.integer("n")), c.dtype_or(DType::float32));
  });
}

}  // namespace dtplan::aten
