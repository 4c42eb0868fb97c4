#include "planner/ir/reduction.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

#include "planner/base/text.h"

namespace dtplan {
namespace {
constexpr std::array<std::string_view, 5> kNames = {"sum", "avg", "max", "min", "product"};
}  // namespace

bool can_be_partial(DType dtype, const Reduction& reduction) {
  if (dtype == DType::boolean) return reduction.kind == Reduction::max || reduction.kind == Reduction::min;
  return is_floating(dtype) || (reduction.kind != Reduction::avg && reduction.kind != Reduction::norm);
}

std::string to_string(const Reduction& reduction) {
  if (reduction.kind == Reduction::norm) return fmt::format("norm{}", reduction.order);
  return std::string(kNames[reduction.kind]);
}

std::optional<Reduction> parse_reduction(std::string_view text) {
  for (size_t kind = 0; kind < kNames.size(); ++kind) {
    if (text == kNames[kind]) return Reduction{static_cast<Reduction::Kind>(kind)};
  }
  const std::optional<double> order = text.starts_with("norm") ? parse_real(text.substr(4)) : std::nullopt;
  if (!order || std::isnan(*order)) return std::nullopt;
  // The parts of these norms are counts or magnitudes already, and combine plainly.
  if (*order == 0) return Reduction{Reduction::sum};
  if (std::isinf(*order)) return Reduction{*order > 0 ? Reduction::max : Reduction::min};
  return Reduction{Reduction::norm, *order};
}

}  // namespace dtplan
