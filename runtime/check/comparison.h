#pragma once

#include <string>

#include "planner/ir/array.h"

namespace dtplan::runtime {

/// Integers must be equal. A float may be off by `share` of its own size plus `share` of the tensor's scale:
/// its largest finite magnitude, or `least_scale` if that is more.
struct Tolerance {
  double share = 0;
  double least_scale = 0;

  /// The share that rounding in `dtype` explains.
  static double share_for(DType dtype);
};

struct Difference {
  double max_abs_error = 0;
  double max_rel_error = 0;  ///< Relative to the element's size plus the tensor's scale.
  /// "element [1, 2] is 0.5, not 0.25", for the first that is out of tolerance; empty if none is.
  std::string complaint;
};

Difference compare(const Array& got, const Array& wanted, const Tolerance& tolerance);

double largest_finite_magnitude(const Array& array);

}  // namespace dtplan::runtime
