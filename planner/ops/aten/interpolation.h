#pragma once

#include "planner/ops/tracing/elementwise.h"

namespace dtplan::aten {

/// sin(x) / x, and 1 at 0.
inline Value sine_over(Value x) { return where(equal(x, 0), 1, apply(prim::Function::sin, x) / x); }

/// Keys' cubic convolution kernel, with its free parameter `a`.
inline Value cubic_weight(Value distance, double a) {
  const Value x = abs(distance);
  return where(x <= 1, (x * (a + 2) - (a + 3)) * x * x + 1, where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0));
}

/// Folds positions back into [low, high], as between two mirrors.
inline Value reflected(Value position, Value low, Value high) {
  const Value period = (high - low) * 2;
  const Value folded = abs(position - low) % period;
  return where(period > 0, where(folded * 2 <= period, folded, period - folded) + low, low);
}

}  // namespace dtplan::aten
