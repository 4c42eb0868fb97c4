#pragma once

#include <functional>

#include "runtime/backend.h"

namespace dtplan::runtime {

/// Runs a body on this rank's arrays, as if they were whole tensors.
using LocalRun = std::function<std::vector<Array>(const Body&, std::vector<Array>)>;

/// A prim::Route, as other primitives round one exchange of rows over `axes`; with no axes, there is none.
Array run_route(const Launch& launch, AxisSet axes, Backend& backend, const LocalRun& run_locally);

}  // namespace dtplan::runtime
