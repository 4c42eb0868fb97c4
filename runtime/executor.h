#pragma once

#include <functional>
#include <vector>

#include "planner/plan/program.h"
#include "runtime/backend.h"

namespace dtplan::runtime {

/// Called with a rank's shard of each value as it is made. Ranks call it from their own threads.
using Observer = std::function<void(int rank, int value, const Array& shard)>;

struct RankResult {
  std::vector<Array> outputs;           ///< This rank's shards, on the host.
  std::vector<int64_t> bytes_received;  ///< By command, over all micro-batches.
  int64_t peak_bytes = 0;  ///< Of the shards held between commands; a view counts as what it looks at.
};

/// The seed of one micro-batch, so that random ops draw anew in each.
uint64_t microbatch_seed(uint64_t seed, int microbatch);

/// The SPMD interpreter: every rank runs the same commands in the same order, once for each micro-batch, on
/// its own shards; in a pipeline, the ranks of each stage do, as the schedule says. `inputs` are this rank's;
/// one that nothing reads may be left unallocated.
RankResult execute(const Program& program, int rank, Backend& backend, std::vector<Array> inputs,
                   uint64_t seed, const Observer& observer);

}  // namespace dtplan::runtime
