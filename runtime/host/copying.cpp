#include "runtime/host/copying.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace dtplan::runtime {
namespace {

enum class Direction { take, put };

template <size_t Width, Direction Way>
void copy_rows(std::byte* packed, std::byte* spread, const Indices& rows, const Indices& columns) {
  const auto copy = [](std::byte* dense, std::byte* sparse, size_t bytes) {
    std::memcpy(Way == Direction::take ? dense : sparse, Way == Direction::take ? sparse : dense, bytes);
  };
  const bool is_run =
      std::ranges::adjacent_find(columns, [](int64_t a, int64_t b) { return b != a + 1; }) == columns.end();
  for (const int64_t row : rows) {
    if (is_run) {
      copy(packed, spread + (row + columns[0]) * Width, columns.size() * Width);
    } else {
      for (size_t i = 0; i < columns.size(); ++i)
        copy(packed + i * Width, spread + (row + columns[i]) * Width, Width);
    }
    packed += columns.size() * Width;
  }
}

/// Copies between all of `packed` and the selected elements of `spread`.
template <Direction Way>
void copy_selected(const Array& packed, const Array& spread, Selection selection, Shape strides) {
  if (packed.elements() == 0) return;
  Indices columns = {0};
  if (!selection.empty()) {
    columns = flat_offsets({selection.back()}, {strides.back()});
    selection.pop_back();
  }
  const Indices rows = flat_offsets(selection, strides);
  switch (size_of(packed.type.dtype)) {
    case 1:
      return copy_rows<1, Way>(packed.data(), spread.data(), rows, columns);
    case 2:
      return copy_rows<2, Way>(packed.data(), spread.data(), rows, columns);
    case 4:
      return copy_rows<4, Way>(packed.data(), spread.data(), rows, columns);
    default:
      return copy_rows<8, Way>(packed.data(), spread.data(), rows, columns);
  }
}

Array take_strided(const Array& source, const Selection& selection, const Shape& strides) {
  Shape shape;
  for (const Indices& indices : selection) shape.push_back(static_cast<int64_t>(indices.size()));
  Array piece = Array::allocate({shape, source.type.dtype});
  copy_selected<Direction::take>(piece, source, selection, strides);
  return piece;
}

}  // namespace

Indices index_range(int64_t length, int64_t first, int64_t step) {
  Indices indices(length);
  for (int64_t i = 0; i < length; ++i) indices[i] = first + i * step;
  return indices;
}

Selection everything_in(const Shape& shape) {
  Selection selection;
  for (const int64_t size : shape) selection.push_back(index_range(size));
  return selection;
}

Selection global_selection(const Region& region) {
  Selection selection;
  for (int dim = 0; dim < count(region.whole); ++dim) selection.push_back(region.indices(dim));
  return selection;
}

Selection overlap(const Region& mine, const Region& other) {
  Selection selection(mine.whole.size());
  for (int dim = 0; dim < count(selection); ++dim) {
    const Indices own = mine.indices(dim);
    const Indices theirs = other.indices(dim);
    for (size_t local = 0; local < own.size(); ++local) {
      if (std::ranges::binary_search(theirs, own[local]))
        selection[dim].push_back(static_cast<int64_t>(local));
    }
  }
  return selection;
}

Indices flat_offsets(const Selection& selection, const Shape& strides) {
  Indices offsets = {0};
  for (size_t dim = 0; dim < selection.size(); ++dim) {
    Indices finer;
    finer.reserve(offsets.size() * selection[dim].size());
    for (const int64_t base : offsets) {
      for (const int64_t index : selection[dim]) finer.push_back(base + index * strides[dim]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

Array take(const Array& source, const Selection& selection) {
  return take_strided(source, selection, strides_of(source.shape()));
}

void put(const Array& target, const Selection& selection, const Array& piece) {
  copy_selected<Direction::put>(piece, target, selection, strides_of(target.shape()));
}

Array transposed(const Array& source, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return source;
  const Shape source_strides = strides_of(source.shape());
  Shape shape;
  Shape strides;
  for (const int dim : order) {
    shape.push_back(source.shape()[dim]);
    strides.push_back(source_strides[dim]);
  }
  return take_strided(source, everything_in(shape), strides);
}

Array broadcast(const Array& source, const Shape& shape) {
  if (broadcast_shapes(source.shape(), shape) != shape) {
    throw InputError("a shard of shape {} does not broadcast to {}", to_string(source.shape()),
                     to_string(shape));
  }
  if (source.elements() == element_count(shape)) return source.reshaped(shape);
  Shape strides = strides_of(source.shape());
  for (size_t dim = 0; dim < strides.size(); ++dim)
    strides[dim] = source.shape()[dim] == 1 ? 0 : strides[dim];
  strides.insert(strides.begin(), shape.size() - strides.size(), 0);
  return take_strided(source, everything_in(shape), strides);
}

}  // namespace dtplan::runtime
