#pragma once

#include <string>

#include "planner/ir/array.h"

namespace dtplan::runtime {

/// Integers must be equal. Floats must have |got - wanted| <= share * (|wanted| + scale), as in allclose,
/// where the scale is the wanted tensor's largest finite magnitude, or `least_scale` if that is more.
struct Tolerance {
  double share = 0;
  double least_scale = 0;

  /// The share that rounding in `dtype` explains. It is one to twenty unit roundoffs for the narrow floats,
  /// and far more for float32 and float64, whose long sums are reordered by sharding with no wider type to
  /// add in.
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
