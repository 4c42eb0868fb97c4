#pragma once

#include <optional>
#include <vector>

#include "planner/ir/body.h"

/// Where PyTorch would keep a tensor's elements. A graph's tensors have no strides, but those decide whether
/// a reshape is a view, and so sees later writes, and which elements `as_strided` reads.
namespace dtplan {

/// Element i is at `offset + sum(i[dim] * strides[dim])` in its storage.
struct Strided {
  Shape strides;
  int64_t offset = 0;
};

/// Throws unless there is one stride a dim, nothing is negative, and the last position can be counted.
int64_t last_position(const Shape& shape, const Strided& layout);

/// The dims by falling stride.
std::vector<int64_t> storage_order(const Shape& strides);
/// The strides of a tensor that has no gaps, and whose dims lie in this order.
Shape dense_strides(const Shape& shape, const std::vector<int64_t>& order);
/// Whether the elements fill a block of storage, with no gaps and no overlap.
bool is_dense(const Shape& shape, const Shape& strides);

/// For each result of a view's body, its layout given the input's; nothing where PyTorch would copy.
std::vector<std::optional<Strided>> view_layouts(const Body& body, const Strided& input);

}  // namespace dtplan
