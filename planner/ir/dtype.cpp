#include "planner/ir/dtype.h"

#include <algorithm>
#include <array>

#include "planner/base/error.h"
#include "planner/base/text.h"

namespace dtplan {
namespace {

struct DTypeInfo {
  int size;
  std::array<std::string_view, 4> names;
};

constexpr std::array<DTypeInfo, kDTypeCount> kInfo = {{
    {1, {"bool"}},
    {1, {"uint8", "u8"}},
    {2, {"uint16", "u16"}},
    {4, {"uint32", "u32"}},
    {8, {"uint64", "u64"}},
    {1, {"int8", "i8"}},
    {2, {"int16", "i16", "short"}},
    {4, {"int32", "i32", "int"}},
    {8, {"int64", "i64", "long"}},
    {1, {"float8_e4m3fn", "f8_e4m3"}},
    {1, {"float8_e5m2", "f8_e5m2"}},
    {2, {"float16", "f16", "fp16", "half"}},
    {2, {"bfloat16", "bf16"}},
    {4, {"float32", "f32", "fp32", "float"}},
    {8, {"float64", "f64", "fp64", "double"}},
}};

}  // namespace

std::string_view to_string(DType dtype) { return kInfo[static_cast<int>(dtype)].names[0]; }
int size_of(DType dtype) { return kInfo[static_cast<int>(dtype)].size; }

DType parse_dtype(std::string_view text) {
  std::string name = lowercase(trim(text));
  if (name.starts_with("torch.")) name.erase(0, 6);
  std::vector<std::string> known;
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto& names = kInfo[i].names;
    if (!name.empty() && std::ranges::find(names, name) != names.end()) return static_cast<DType>(i);
    known.emplace_back(names[0]);
  }
  throw InputError("'{}' is not a dtype; use one of {}", text, join(known, ", "));
}

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::uint8 && high == DType::int8) return DType::int16;
  // PyTorch refuses to mix a wide unsigned integer with a signed one. Here an index may meet an iota.
  if (low > DType::uint8 && is_unsigned(low) && !is_unsigned(high) && !is_floating(high)) return DType::int64;
  if (low == DType::float16 && high == DType::bfloat16) return DType::float32;
  return high;
}

}  // namespace dtplan
