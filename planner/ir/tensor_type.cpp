#include "planner/ir/tensor_type.h"

#include <algorithm>

#include "planner/base/limits.h"

namespace dtplan {

int64_t element_count(const Shape& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) elements = checked_mul(elements, size);
  return elements;
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int dim = count(shape) - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

bool is_contiguous(const Shape& shape, const Shape& strides) {
  const Shape dense = strides_of(shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  Shape result(target.size(), 1);
  if (element_count(shape) == 0) return result;
  int source = count(shape);
  int64_t left = 1;  // Of the run of adjacent source dims that is being divided.
  int64_t stride = 1;
  for (int dim = count(target) - 1; dim >= 0; --dim) {
    while (left % target[dim] != 0) {
      if (shape[--source] == 1) continue;
      if (left == 1) stride = strides[source];
      if (strides[source] != stride * left) return std::nullopt;
      left *= shape[source];
    }
    result[dim] = stride;
    stride *= target[dim];
    left /= target[dim];
  }
  return result;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

std::string to_string(const TensorType& type) {
  return std::string(to_string(type.dtype)) + to_string(type.shape);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  const size_t skipped = result.size() - shorter.size();
  for (size_t dim = 0; dim < shorter.size(); ++dim) {
    int64_t& size = result[skipped + dim];
    if (size == 1) size = shorter[dim];
    if (shorter[dim] != 1 && shorter[dim] != size) {
      throw InputError("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

void check_shape(const Shape& shape, bool is_stored) {
  // A value inside a fused op is never stored, and may have a dim more, such as a grouped matmul's experts.
  const int64_t most = limits::kTensorElements << (is_stored ? 0 : 8);
  if (count(shape) > limits::kTensorRank) {
    throw InputError("a tensor has {} dims; the limit is {}", shape.size(), limits::kTensorRank);
  }
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0) throw InputError("shape {} has a negative size", to_string(shape));
    if (size > most / elements) {
      throw InputError("shape {} is too large; the limit is 2^48 elements", to_string(shape));
    }
    elements *= std::max<int64_t>(size, 1);
  }
}

int wrap_dim(int64_t dim, int rank) {
  const int span = std::max(rank, 1);
  if (dim < -span || dim >= span) {
    throw InputError("dim {} is out of range for a tensor of {} dims; use {} to {}", dim, rank, -span,
                     span - 1);
  }
  return static_cast<int>(dim < 0 ? dim + span : dim);
}

}  // namespace dtplan
