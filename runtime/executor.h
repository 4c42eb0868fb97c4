#pragma once

#include <functional>
#include <vector>

#include "planner/plan/program.h"
#include "runtime/backend.h"

namespace dtplan::runtime {

/// Is shown a rank's shard of each value as it is made. Ranks call it from their own threads.
using Observer = std::function<void(int rank, int value, const Array& shard)>;

struct RankResult {
  std::vector<Array> outputs;           ///< This rank's shards, on the host.
  std::vector<int64_t> bytes_received;  ///< By command, over all micro-batches.
  int64_t peak_bytes = 0;  ///< Of the shards held between commands; a view counts as what it looks at.
};

/// Random ops draw anew in each micro-batch.
uint64_t microbatch_seed(uint64_t seed, int microbatch);

/// Runs the program as one rank. `inputs` are its shards; one that nothing reads may be left unallocated.
RankResult execute(const Program& program, int rank, Backend& backend, std::vector<Array> inputs,
                   uint64_t seed, const Observer& observer);

}  // namespace dtplan::runtime
