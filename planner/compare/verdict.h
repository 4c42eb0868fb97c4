#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "planner/compare/plan_diff.h"

namespace dtplan {

constexpr std::array<Metric, 3> kMetrics = {Metric::time, Metric::comm_bytes, Metric::memory};
/// As --tolerance names them.
constexpr std::array<std::string_view, 3> kMetricNames = {"time", "bytes", "memory"};

int64_t amount_of(const Summary& summary, Metric metric);

/// How far each metric may grow.
class Tolerances {
 public:
  /// Reads "2%", which sets all three, or "time=2%,memory=0".
  void set(std::string_view text);
  double percent(Metric metric) const { return percents_[static_cast<int>(metric)]; }

 private:
  std::array<double, 3> percents_ = {1, 1, 1};
};

/// What `check` found for one baseline.
struct Verdict {
  /// One that is `broken` could not be checked.
  enum class Status : uint8_t { passed, failed, updated, broken };

  std::string baseline;
  Status status = Status::passed;
  std::optional<PlanDiff> diff{};
  std::vector<Metric> grown{};  ///< Past their tolerances.
  bool has_new_fallback = false;
  std::string note{};  ///< Why there is no diff, why it has no changes, or why its growth is allowed.
};

/// The changes come out ranked by the first metric that grew.
Verdict judge(std::string baseline, PlanDiff diff, const Tolerances& tolerances);

}  // namespace dtplan
