#pragma once

#include <functional>

#include "planner/ops/tracing/value.h"

namespace dtplan {

/// Reverse-mode differentiation within the body that is being traced: the gradient, for each of `inputs`, of
/// the sum of `outputs` times `cotangents`. Forward values are used again where they are needed; the rest are
/// pruned.
std::vector<Value> pull_back(const std::vector<Value>& outputs, const std::vector<Value>& cotangents,
                             const std::vector<Value>& inputs);

/// The transpose of `linear`, a function of a tensor of `shape`, applied to `cotangent`.
Value adjoint(const Shape& shape, Value cotangent, const std::function<Value(Value)>& linear);

/// The same values, which gradients do not flow through.
Value detached(Value x);

}  // namespace dtplan
