#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "planner/ir/dtype.h"

namespace dtplan {

/// How values are combined: along a dim, or across the ranks that hold parts of a partial tensor.
struct Reduction {
  enum Kind : uint8_t { sum, avg, max, min, product, norm };
  Kind kind = sum;
  double order = 0;  ///< For `norm`: the p of (sum |x|^p)^(1/p). Finite and not 0.

  bool is_linear() const { return kind == sum || kind == avg; }
  /// Whether the two can be applied in either order.
  bool commutes_with(const Reduction& other) const {
    return *this == other || (is_linear() && other.is_linear());
  }
  bool operator==(const Reduction&) const = default;
};

/// A bool is reduced only by max (or) and min (and), and an integer has no average or norm.
bool can_be_partial(DType dtype, const Reduction& reduction);

std::string to_string(const Reduction& reduction);
std::optional<Reduction> parse_reduction(std::string_view text);

}  // namespace dtplan
