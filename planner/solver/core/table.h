#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "planner/base/hash.h"

namespace dtplan::solver {

/// Starts each block on a cache line, so that no vector load straddles two.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr size_t kLine = 64;

  LineAllocator() = default;
  template <class Other>
  explicit LineAllocator(const LineAllocator<Other>& /*other*/) {}
  // An aligned operator new is several times slower, so the block's offset is kept in the byte before it.
  T* allocate(size_t n) {
    auto* raw = static_cast<unsigned char*>(::operator new(n * sizeof(T) + kLine));
    const size_t offset = kLine - reinterpret_cast<uintptr_t>(raw) % kLine;
    raw[offset - 1] = static_cast<unsigned char>(offset);
    return reinterpret_cast<T*>(raw + offset);
  }
  void deallocate(T* block, size_t /*n*/) {
    auto* bytes = reinterpret_cast<unsigned char*>(block);
    ::operator delete(bytes - bytes[-1]);
  }
  bool operator==(const LineAllocator&) const = default;
};
using Cells = std::vector<double, LineAllocator<double>>;

/// A matrix whose rows are padded with zeros to whole vectors, so that kernels need no tail loop.
/// A function of one node is a table of one row.
class Table {
 public:
  /// The doubles in the widest vector, AVX-512's.
  static constexpr int kLanes = 8;
  static constexpr int padded(int length) { return (length + kLanes - 1) / kLanes * kLanes; }

  Table() = default;
  Table(int rows, int columns)
      : rows_(rows), columns_(columns), cells_(static_cast<size_t>(rows) * padded(columns)) {}

  /// `cell(row, column)` gives each value.
  template <class Cell>
  static Table filled(int rows, int columns, Cell&& cell) {
    Table table(rows, columns);
    for (int i = 0; i < rows; ++i) {
      double* out = table.row(i);
      for (int j = 0; j < columns; ++j) out[j] = static_cast<double>(cell(i, j));
    }
    return table;
  }

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int stride() const { return padded(columns_); }
  double* row(int index) { return cells_.data() + static_cast<size_t>(index) * stride(); }
  const double* row(int index) const { return cells_.data() + static_cast<size_t>(index) * stride(); }
  double operator()(int i, int j) const { return row(i)[j]; }

  Table transposed() const {
    return filled(columns_, rows_, [&](int i, int j) { return (*this)(j, i); });
  }
  /// Adds `weight` times a table of the same shape.
  void add(const Table& other, double weight) {
    for (size_t cell = 0; cell < cells_.size(); ++cell) cells_[cell] += weight * other.cells_[cell];
  }

  bool is_zero() const {
    return std::ranges::all_of(cells_, [](double cell) { return cell == 0; });
  }
  uint64_t hash() const {
    // Fletcher's checksum: far cheaper a cell than mixing, and equal tables are compared.
    uint64_t sum = 0;
    uint64_t weighted = 0;
    for (const double cell : cells_) {
      sum += Hash{}(cell) >> 20;
      weighted += sum;
    }
    return mix(mix(sum, weighted), columns_);
  }
  bool operator==(const Table&) const = default;

 private:
  int rows_ = 0;
  int columns_ = 0;
  Cells cells_;
};

/// The first index of the least of `n` values.
inline int argmin(const double* values, int n) {
  return static_cast<int>(std::min_element(values, values + n) - values);
}

}  // namespace dtplan::solver
