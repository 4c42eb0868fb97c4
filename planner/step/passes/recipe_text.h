#pragma once

#include <array>
#include <string>
#include <string_view>

#include "planner/step/passes/recipe.h"

namespace dtplan {

constexpr std::array<std::string_view, 3> kOptimizerNames = {"none", "sgd", "adamw"};
constexpr std::array<std::string_view, 4> kRecomputeNames = {"none", "pointwise", "selective", "full"};

inline std::string to_string(Optimizer optimizer) {
  return std::string(kOptimizerNames[static_cast<size_t>(optimizer)]);
}
inline std::string to_string(Recompute level) {
  return std::string(kRecomputeNames[static_cast<size_t>(level)]);
}

/// "full in 20 blocks, selective in the rest".
std::string describe_recomputation(const Recipe& recipe);
/// "adamw in mixed precision, 4 micro-batches, recompute full in 32 blocks".
std::string describe(const Recipe& recipe);

}  // namespace dtplan
