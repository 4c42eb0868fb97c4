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
void check_shape(const Shape& shape, bool is_stored = true);
/// Maps a dim in [-rank, rank) to [0, rank). As in PyTorch, a scalar accepts 0 and -1.
int wrap_dim(int64_t dim, int rank);

/// Says that a tensor has a row for each pair of a token and an expert, of which only those that the router
/// chose take memory and time. See expert_ops.h.
struct Ragged {
  int experts = 0;      ///< 0 for any other tensor.
  int choices = 0;      ///< The experts that a token goes to.
  float imbalance = 1;  ///< The rows on the fullest rank over the mean, where ranks hold different experts.

  double density() const { return experts == 0 ? 1 : static_cast<double>(choices) / experts; }
};

struct TensorType {
  Shape shape;
  DType dtype = DType::float32;
  Ragged ragged{};  ///< It changes prices and no value, so equality ignores it.

  int rank() const { return count(shape); }
  bool is_ragged() const { return ragged.experts > 0; }
  /// With every row of a ragged tensor.
  TensorType padded() const { return {shape, dtype}; }
  int64_t bytes() const { return element_count(shape) * size_of(dtype); }
  bool operator==(const TensorType& other) const { return shape == other.shape && dtype == other.dtype; }
};

std::string to_string(const TensorType& type);

}  // namespace dtplan
