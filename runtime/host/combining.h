#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/scalar.h"
#include "planner/ir/reduction.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {

/// A reduction on the numbers of one dtype: start from identity(), add() each element, then finish().
template <class Number>
class Combiner {
 public:
  Combiner(Reduction reduction, DType dtype) : reduction_(reduction), dtype_(dtype) {}

  Number identity() const {
    if (reduction_.kind == Reduction::max) return extreme(-1);
    if (reduction_.kind == Reduction::min) return extreme(1);
    return reduction_.kind == Reduction::product ? 1 : 0;
  }

  Number add(Number total, Number element) const {
    switch (reduction_.kind) {
      case Reduction::max:
        return kernels::maximum(total, element);
      case Reduction::min:
        return kernels::minimum(total, element);
      case Reduction::product:
        return kernels::multiply(total, element);
      case Reduction::norm:
        return total + static_cast<Number>(std::pow(std::fabs(element), reduction_.order));
      default:
        return kernels::add(total, element);
    }
  }

  Number finish(Number total, int64_t elements) const {
    if (reduction_.kind == Reduction::norm) return static_cast<Number>(std::pow(total, 1 / reduction_.order));
    return reduction_.kind == Reduction::avg ? total / static_cast<Number>(elements) : total;
  }

 private:
  /// The dtype's greatest value, or its least.
  Number extreme(int sign) const {
    if constexpr (std::is_floating_point_v<Number>) {
      return sign * std::numeric_limits<Number>::infinity();
    } else {
      if (is_unsigned(dtype_)) return sign > 0 ? INT64_MAX >> std::max(0, 63 - 8 * size_of(dtype_)) : 0;
      const int64_t greatest = INT64_MAX >> (64 - 8 * size_of(dtype_));
      return sign > 0 ? greatest : -greatest - 1;
    }
  }

  Reduction reduction_;
  DType dtype_;
};

/// Combines arrays of one type, element by element, rounding once.
Array combine(const std::vector<Array>& parts, const Reduction& reduction);

/// An array that changes nothing when it is combined with another.
Array neutral_array(const TensorType& type, const Reduction& reduction);

}  // namespace dtplan::runtime
