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

/// Moves a ragged tensor, whose shards are stored padded. An all-to-all between even shards first says which
/// rows are not all zeros, a byte a row, and then sends just those in one all-to-all-v.
Array reshard_ragged(const Array& shard, const Move& move, const Region& from, const Region& to,
                     Backend& backend, const LocalRun& run_locally);

}  // namespace dtplan::runtime
