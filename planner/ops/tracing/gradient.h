#pragma once

#include <functional>

#include "planner/ops/tracing/value.h"

namespace dtplan {

/// Reverse-mode automatic differentiation of the body that is being traced. For each x of `inputs` it gives
/// the vector-Jacobian product, sum_i cotangents[i] * d outputs[i] / dx, by one sweep over the equations from
/// last to first. It reuses forward values where it needs them; Trace::finish() prunes the rest.
std::vector<Value> pull_back(const std::vector<Value>& outputs, const std::vector<Value>& cotangents,
                             const std::vector<Value>& inputs);

/// The transpose of `linear`, a function of a tensor of `shape`, applied to `cotangent`.
Value adjoint(const Shape& shape, Value cotangent, const std::function<Value(Value)>& linear);

/// The same values, which gradients do not flow through.
Value detached(Value x);

}  // namespace dtplan
