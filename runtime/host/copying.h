#pragma once

#include <vector>

#include "planner/ir/array.h"
#include "runtime/host/region.h"

/// Moving elements between host arrays, whatever their dtype.
namespace dtplan::runtime {

/// Some indices for each dim. It stands for every combination of them.
using Selection = std::vector<Indices>;

/// first, first + step, ...
Indices index_range(int64_t length, int64_t first = 0, int64_t step = 1);
Selection everything_in(const Shape& shape);
/// A shard's elements, by their indices in the whole tensor.
Selection global_selection(const Region& region);
/// The elements that both regions hold, by their indices in the shard of `mine`.
Selection overlap(const Region& mine, const Region& other);

Array take(const Array& source, const Selection& selection);
void put(const Array& target, const Selection& selection, const Array& piece);

Array transposed(const Array& source, const std::vector<int>& order);
Array broadcast(const Array& source, const Shape& shape);

/// For each selected element in turn, the sum over the dims of its index times that dim's stride.
Indices flat_offsets(const Selection& selection, const Shape& strides);

}  // namespace dtplan::runtime
