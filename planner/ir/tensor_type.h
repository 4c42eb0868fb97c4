#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/base/arithmetic.h"
#include "planner/ir/dtype.h"

namespace dtplan {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
/// Row-major strides, in elements.
Shape strides_of(const Shape& shape);
bool is_contiguous(const Shape& shape, const Shape& strides);
/// The strides of a reshape that needs no copy; nothing if it would merge dims that are apart in storage.
std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& target);
std::string to_string(const Shape& shape);
/// The shape that NumPy broadcasting gives; throws if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);
/// Throws unless the sizes are non-negative and within the limits.
void check_shape(const Shape& shape);
/// Maps a dim in [-rank, rank) to [0, rank). As in PyTorch, a scalar accepts 0 and -1.
int wrap_dim(int64_t dim, int rank);

struct TensorType {
  Shape shape;
  DType dtype = DType::float32;

  int rank() const { return count(shape); }
  int64_t bytes() const { return element_count(shape) * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

std::string to_string(const TensorType& type);

}  // namespace dtplan
