#pragma once

#include <optional>
#include <string_view>

#include "planner/cost/cluster.h"

/// From the name that CUDA gives a GPU to a cluster of them.
namespace dtplan {

/// Nothing unless every word of the name is known: a "GH200 480GB" is no H200 and has 96 GB, and a MIG slice
/// or an "RTX A1000" is no A100.
std::optional<Cluster> cluster_of_gpu(std::string_view device);

/// Multiplies the rates of its matmuls in every dtype.
void scale_matmuls(Gpu& gpu, double factor);

}  // namespace dtplan
