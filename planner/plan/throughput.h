#pragma once

#include "planner/plan/plan.h"

namespace dtplan {

struct Throughput {
  /// Whether the batch is a matrix of integers, so that its elements are tokens. If not, samples are counted.
  bool counts_tokens = false;
  double per_second_per_gpu = 0;
  /// The arithmetic of the source graph's contractions over what the GPUs' data sheets promise in a step.
  double mfu = 0;
};

Throughput throughput(const Graph& source, Nanoseconds step_time, const Mesh& mesh, const Cluster& cluster);
inline Throughput throughput(const Plan& plan) {
  return throughput(plan.source_model().graph, plan.summary.step_time, plan.mesh, plan.cluster);
}

}  // namespace dtplan
