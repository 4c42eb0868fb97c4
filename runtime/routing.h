#pragma once

#include <functional>

#include "runtime/backend.h"

namespace dtplan::runtime {

/// Runs a body on this rank's arrays, as if they were whole tensors.
using LocalRun = std::function<std::vector<Array>(const Body&, std::vector<Array>)>;

/// Runs a prim::Route, the token dispatch or combine of a mixture of experts: it packs the rows by
/// destination, exchanges them in one all-to-all over `axes`, and unpacks them. With no axes it is a local
/// gather.
Array run_route(const Launch& launch, AxisSet axes, Backend& backend, const LocalRun& run_locally);

}  // namespace dtplan::runtime
