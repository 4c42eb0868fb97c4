#pragma once

#include <cstdint>
#include <string_view>

namespace dtplan {

/// In order of promotion within each of bool, integer and floating point.
enum class DType : uint8_t {
  boolean,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64
};
constexpr int kDTypeCount = 15;

/// PyTorch's name, without "torch.".
std::string_view to_string(DType dtype);
/// Also reads "torch.float32", "bf16", "long" and the like, in any letter case.
DType parse_dtype(std::string_view text);
int size_of(DType dtype);

/// Bool is too.
constexpr bool is_unsigned(DType dtype) { return dtype <= DType::uint64; }
constexpr bool is_floating(DType dtype) { return dtype >= DType::float8_e4m3fn; }
constexpr bool is_float8(DType dtype) { return is_floating(dtype) && dtype < DType::float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
/// The type that arithmetic on `dtype` is carried out in.
constexpr DType compute_type(DType dtype) {
  return is_half(dtype) || is_float8(dtype) ? DType::float32 : dtype;
}

/// As torch.promote_types.
DType promote(DType a, DType b);

}  // namespace dtplan
