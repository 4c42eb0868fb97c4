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
/// One for every 8 bytes of the largest file; a plan has one for about every 10.
constexpr int64_t kJsonValues = int64_t{1} << 25;
/// A parsed value takes 16 to 200 bytes, so a compressed file may hold only this many, and kJsonValuesPerByte
/// more for each of its bytes. Real graphs and plans have under 5 a byte.
constexpr int64_t kJsonValuesOnTrust = 1'000'000;
constexpr int64_t kJsonValuesPerByte = 16;
constexpr int kOps = 500'000;
constexpr int64_t kOpResults = int64_t{1} << 16;
constexpr int kCustomOperators = 10'000;
constexpr int kCustomNesting = 256;
/// The ops and equations of one custom operator, with those that it calls inlined. A layer has under 1,000.
constexpr int64_t kInlinedEquations = int64_t{1} << 14;
constexpr int kCpuRanks = 1024;

}  // namespace dtplan::limits
