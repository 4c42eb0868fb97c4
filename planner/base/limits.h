#pragma once

#include <cstdint>

/// Bounds on input, far above real use. docs/formats.md lists them.
namespace dtplan::limits {

constexpr int kTensorRank = 16;
constexpr int kMeshRank = 8;
constexpr int64_t kRanks = int64_t{1} << 20;
/// Keeps byte counts, and sums of them, exact in a double.
constexpr int64_t kTensorElements = int64_t{1} << 48;
constexpr int64_t kJsonBytes = int64_t{1} << 28;
constexpr int kJsonNesting = 256;
constexpr int64_t kJsonListItems = 4'000'000;
constexpr int kOps = 500'000;
constexpr int64_t kOpResults = int64_t{1} << 16;
constexpr int kCpuRanks = 1024;

}  // namespace dtplan::limits
