#include "runtime/host/elements.h"

#include <cstring>
#include <type_traits>

#include "kernels/narrow_floats.h"
#include "kernels/scalar.h"

namespace dtplan::runtime {
namespace {

struct Boolean {
  uint8_t bits;
};
template <class Bits, kernels::FloatFormat Format>
struct Narrow {
  static constexpr kernels::FloatFormat kFormat = Format;
  Bits bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class Work>
void with_stored_type(DType dtype, Work&& work) {
  switch (dtype) {
    case DType::boolean:
      return work(Boolean{});
    case DType::uint8:
      return work(uint8_t{});
    case DType::uint16:
      return work(uint16_t{});
    case DType::uint32:
      return work(uint32_t{});
    case DType::uint64:
      return work(uint64_t{});
    case DType::int8:
      return work(int8_t{});
    case DType::int16:
      return work(int16_t{});
    case DType::int32:
      return work(int32_t{});
    case DType::int64:
      return work(int64_t{});
    case DType::float16:
      return work(Narrow<uint16_t, kernels::kFloat16>{});
    case DType::float8_e4m3fn:
      return work(Narrow<uint8_t, kernels::kFloat8E4M3>{});
    case DType::float8_e5m2:
      return work(Narrow<uint8_t, kernels::kFloat8E5M2>{});
    case DType::bfloat16:
      return work(BFloat16{});
    case DType::float32:
      return work(float{});
    case DType::float64:
      return work(double{});
  }
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<From, Boolean>) {
    return value.bits != 0 ? 1 : 0;
  } else if constexpr (requires { From::kFormat; }) {
    return convert<To>(kernels::widen(value.bits, From::kFormat));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return convert<To>(kernels::from_bfloat16(value.bits));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {value != 0};
  } else if constexpr (requires { To::kFormat; }) {
    return {static_cast<decltype(To::bits)>(kernels::narrow(static_cast<float>(value), To::kFormat))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {kernels::to_bfloat16(static_cast<float>(value))};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(kernels::truncate(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

template <class Number>
void load(const Array& array, int64_t first, std::span<Number> out) {
  with_stored_type(array.type.dtype, [&](auto stored) {
    const std::byte* source = array.data() + first * sizeof stored;
    for (size_t i = 0; i < out.size(); ++i) {
      std::memcpy(&stored, source + i * sizeof stored, sizeof stored);
      out[i] = convert<Number>(stored);
    }
  });
}

template <class Number>
void store(const Array& array, int64_t first, std::span<const Number> values) {
  with_stored_type(array.type.dtype, [&](auto stored) {
    std::byte* target = array.data() + first * sizeof stored;
    for (size_t i = 0; i < values.size(); ++i) {
      stored = convert<decltype(stored)>(values[i]);
      std::memcpy(target + i * sizeof stored, &stored, sizeof stored);
    }
  });
}

template void load(const Array&, int64_t, std::span<double>);
template void load(const Array&, int64_t, std::span<float>);
template void load(const Array&, int64_t, std::span<int64_t>);
template void store(const Array&, int64_t, std::span<const double>);
template void store(const Array&, int64_t, std::span<const float>);
template void store(const Array&, int64_t, std::span<const int64_t>);

}  // namespace dtplan::runtime
