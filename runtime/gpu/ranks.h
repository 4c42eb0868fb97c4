#pragma once

#include <algorithm>

#include "runtime/cpu/ranks.h"
#include "runtime/gpu/device/rank_pool.h"
#include "runtime/gpu/record/command_buffer.h"
#include "runtime/run_report.h"

namespace dtplan::runtime::gpu {

struct RunOptions {
  RankPoolOptions pool;
  TransportKind transport = TransportKind::automatic;
  int timed_steps = 0;
  uint64_t seed = 0;
};

struct GpuRun {
  cpu::MeshRun results;  ///< Only those of this process's ranks are filled in.
  GpuMeasurement measurement;
};

/// Runs the program once for its outputs, and then times it. Without `inputs`, they are seeded on the GPUs
/// and the outputs stay there. What the observer is shown has its values once this has returned.
GpuRun run_on_gpus(Driver& driver, const Program& program, const std::vector<Array>* inputs,
                   const RunOptions& options, const Observer& observer = {});

/// Times one rank alone, on seeded inputs, with local copies in place of its collectives.
GpuMeasurement replay_rank(Driver& driver, const Program& program, int rank, const RunOptions& options);

/// Records a rank's step. The result's outputs are filled in by a Replayer.
RankResult record(CommandBuffer& recording, Device& device, const Program& program, int rank,
                  const std::vector<Array>* inputs, uint64_t seed, const Observer& observer = {});

template <class Number>
Number median_of(std::vector<Number> numbers) {
  std::ranges::sort(numbers);
  return numbers[numbers.size() / 2];
}

}  // namespace dtplan::runtime::gpu
