#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "kernels/narrow_floats.h"
#include "kernels/scalar.h"
#include "kernels/symmetric/copy.h"
#include "kernels/symmetric/protocol.h"
#include "planner/ir/reduction.h"

/// Each member reduces one tile, perhaps an empty one, over all the members' heaps. All read the members in
/// the same order and round once, so equal tiles get equal bits.
namespace dtplan::kernels::symmetric {

struct TileAddress {
  int64_t in_offset;  ///< In each member's heap.
  std::byte* out;
  int64_t rows, columns;
  int64_t in_stride, out_stride;  ///< Bytes from row to row.
};

/// Spreads the cells of a table over the grid's threads, without a division for each.
template <class Block, class Work>
DTPLAN_ON_BLOCK void for_each_cell(Block& block, int64_t rows, int64_t columns, Work work) {
  if (columns == 0) return;
  const int64_t step = int64_t{block.blocks()} * block.threads();
  const int64_t first = int64_t{block.index()} * block.threads() + block.thread();
  const int64_t row_step = step / columns, column_step = step % columns;
  for (int64_t row = first / columns, column = first % columns; row < rows; row += row_step) {
    work(row, column);
    column += column_step;
    if (column < columns) continue;
    column -= columns;
    ++row;
  }
}

struct Float32 {
  using Bits = float;
  DTPLAN_SHARED static float decode(Bits bits) { return bits; }
  DTPLAN_SHARED static Bits encode(float value) { return value; }
};

struct BFloat16 {
  using Bits = uint16_t;
  DTPLAN_SHARED static float decode(Bits bits) { return from_bfloat16(bits); }
  DTPLAN_SHARED static Bits encode(float value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    return to_bfloat16(value);
#endif
  }
};

struct Float16 {
  using Bits = uint16_t;
#ifdef __CUDA_ARCH__
  DTPLAN_SHARED static float decode(Bits bits) { return __half2float(__ushort_as_half(bits)); }
  DTPLAN_SHARED static Bits encode(float value) { return __half_as_ushort(__float2half_rn(value)); }
#else
  DTPLAN_SHARED static float decode(Bits bits) { return from_float16(bits); }
  DTPLAN_SHARED static Bits encode(float value) { return to_float16(value); }
#endif
};

/// Sums and averages of the types that models use, in float32, 16 bytes at a time.
template <class Format>
struct TileSum {
  using Shared = Nothing;
  using Bits = typename Format::Bits;
  TileAddress tile;
  float divisor;

  template <class Block>
  DTPLAN_ON_BLOCK void move(Block& block, const Context& context, Shared& /*shared*/) const {
    constexpr int kLanes = kVectorBytes / sizeof(Bits);
    const uint64_t strides = tile.rows > 1 ? tile.in_stride | tile.out_stride : 0;
    const bool is_aligned =
        (tile.in_offset | reinterpret_cast<uintptr_t>(tile.out) | strides) % kVectorBytes == 0;
    const int64_t vectors = is_aligned ? tile.columns / kLanes : 0;
    for_each_cell(block, tile.rows, vectors,
                  [&](int64_t row, int64_t vector) { sum<kLanes>(context, row, vector * kVectorBytes); });
    for_each_cell(block, tile.rows, tile.columns - vectors * kLanes, [&](int64_t row, int64_t column) {
      sum<1>(context, row, vectors * kVectorBytes + column * sizeof(Bits));
    });
  }

  template <int kLanes>
  DTPLAN_ON_BLOCK void sum(const Context& context, int64_t row, int64_t byte) const {
    using Unit = Vector<Bits, kLanes>;
    const int members = context.team.size;
    const int64_t offset = tile.in_offset + row * tile.in_stride + byte;
    std::array<float, kLanes> totals{};
    for (int first = 0; first < members; first += kLoadsInFlight) {
      std::array<Unit, kLoadsInFlight> units{};
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i < members) units[i] = load<Unit>(context.heap_of(first + i) + offset);
      }
      for (int i = 0; i < kLoadsInFlight && first + i < members; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) totals[lane] += Format::decode(units[i].lanes[lane]);
      }
    }
    if (divisor != 1) {
      for (float& total : totals) total /= divisor;
    }
    Unit result;
    for (int lane = 0; lane < kLanes; ++lane) result.lanes[lane] = Format::encode(totals[lane]);
    store(tile.out + row * tile.out_stride + byte, result);
  }
};

/// Any reduction of any dtype, an element at a time, in float64 or int64.
struct TileReduce {
  using Shared = Nothing;
  TileAddress tile;
  DType dtype;
  int element_bytes;
  Reduction::Kind kind;
  double order;

  template <class Block>
  DTPLAN_ON_BLOCK void move(Block& block, const Context& context, Shared& /*shared*/) const {
    for_each_cell(block, tile.rows, tile.columns, [&](int64_t row, int64_t column) {
      const int64_t offset = tile.in_offset + row * tile.in_stride + column * element_bytes;
      std::byte* to = tile.out + row * tile.out_stride + column * element_bytes;
      if (dtype >= DType::float8_e4m3fn) {
        write_real(to, reduce_reals(context, offset));
      } else {
        write_integer(to, reduce_integers(context, offset));
      }
    });
  }

  template <class Number>
  DTPLAN_SHARED Number combine(Number a, Number b) const {
    if (kind == Reduction::max) return maximum(a, b);
    if (kind == Reduction::min) return minimum(a, b);
    return kind == Reduction::product ? multiply(a, b) : add(a, b);
  }

  DTPLAN_SHARED double reduce_reals(const Context& context, int64_t offset) const {
    double total = 0;
    for (int member = 0; member < context.team.size; ++member) {
      double value = read_real(context.heap_of(member) + offset);
      if (kind == Reduction::norm) value = power(magnitude(value), order);
      total = member == 0 ? value : combine(total, value);
    }
    if (kind == Reduction::norm) return power(total, 1 / order);
    return kind == Reduction::avg ? total / context.team.size : total;
  }

  DTPLAN_SHARED int64_t reduce_integers(const Context& context, int64_t offset) const {
    int64_t total = read_integer(context.heap_of(0) + offset);
    for (int member = 1; member < context.team.size; ++member)
      total = combine(total, read_integer(context.heap_of(member) + offset));
    return total;
  }

  DTPLAN_SHARED FloatFormat float8() const {
    return dtype == DType::float8_e5m2 ? FloatFormat{5, 2, true} : FloatFormat{4, 3, false};
  }

  DTPLAN_SHARED double read_real(const std::byte* from) const {
    if (dtype == DType::float64) return load<double>(from);
    if (dtype == DType::float32) return load<float>(from);
    if (dtype == DType::bfloat16) return BFloat16::decode(load<uint16_t>(from));
    return dtype == DType::float16 ? Float16::decode(load<uint16_t>(from))
                                   : widen(load<uint8_t>(from), float8());
  }

  DTPLAN_SHARED void write_real(std::byte* to, double value) const {
    const auto single = static_cast<float>(value);
    if (dtype == DType::float64) return store(to, value);
    if (dtype == DType::float32) return store(to, single);
    if (element_bytes == 1) return store(to, static_cast<uint8_t>(narrow(single, float8())));
    store(to, dtype == DType::bfloat16 ? BFloat16::encode(single) : Float16::encode(single));
  }

  DTPLAN_SHARED int64_t read_integer(const std::byte* from) const {
    if (element_bytes == 8) return load<int64_t>(from);
    if (dtype == DType::uint32) return load<uint32_t>(from);
    if (dtype == DType::uint16) return load<uint16_t>(from);
    if (dtype == DType::int32) return load<int32_t>(from);
    if (dtype == DType::int16) return load<int16_t>(from);
    return dtype == DType::int8 ? int64_t{load<int8_t>(from)} : int64_t{load<uint8_t>(from)};
  }

  DTPLAN_SHARED void write_integer(std::byte* to, int64_t value) const {
    if (element_bytes == 8) return store(to, value);
    if (element_bytes == 4) return store(to, static_cast<int32_t>(value));
    if (element_bytes == 2) return store(to, static_cast<int16_t>(value));
    store(to, static_cast<uint8_t>(dtype == DType::boolean ? int64_t{value != 0} : value));
  }
};

}  // namespace dtplan::kernels::symmetric
