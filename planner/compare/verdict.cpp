#include "planner/compare/verdict.h"

#include <algorithm>

#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan {

namespace {

/// Whether a better search has spent memory or traffic on a faster step, for a job that is as it was. The
/// first release's baselines have no floor, and their configs now give other graphs.
bool is_planners_trade(const PlanDiff& diff) {
  const PlanDiff::Side& before = diff.before;
  const PlanDiff::Side& after = diff.after;
  const auto has_default_limit = [](const PlanDiff::Side& side) {
    return side.fits_gpu || side.memory_limit == side.cluster.gpu.memory_bytes;
  };
  return (1 + kStepTie) * static_cast<double>(after.summary.step_time) <
             static_cast<double>(before.priced_now.step_time) &&
         (!diff.graph.any || before.summary.step_floor == 0) && before.mesh == after.mesh &&
         before.cluster.name == after.cluster.name && before.cluster.levels == after.cluster.levels &&
         before.strategy == after.strategy && before.recipe == after.recipe &&
         (before.memory_limit == after.memory_limit ||
          (has_default_limit(before) && has_default_limit(after)));
}

}  // namespace

int64_t amount_of(const Summary& summary, Metric metric) {
  return metric == Metric::time         ? summary.step_time
         : metric == Metric::comm_bytes ? summary.comm_bytes
                                        : summary.peak_memory_bytes;
}

void Tolerances::set(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, ',');
  for (const std::string_view part : parts.empty() ? std::vector{text} : parts) {
    const size_t equals = part.find('=');
    std::string_view number = part.substr(equals + 1);
    if (number.ends_with('%')) number.remove_suffix(1);
    const std::optional<double> percent = parse_amount(number);
    if (!percent || *percent < 0)
      throw InputError("'{}' is not a percentage; write it as 2.5%, or as time=2%,bytes=0,memory=5%", part);
    if (equals == std::string_view::npos) {
      // It would undo the parts before it, and "2,5%" is not meant as 5%.
      if (!parts.empty() && part.data() != parts.front().data())
        throw InputError("'{}': a percentage for all costs goes first, and has a point, as in 2.5%,bytes=0",
                         text);
      percents_.fill(*percent);
      continue;
    }
    const std::string name = lowercase(trim(part.substr(0, equals)));
    const auto* const found = std::ranges::find(kMetricNames, name);
    if (found == kMetricNames.end()) {
      throw InputError("'{}' is not one of time, bytes and memory{}", name,
                       did_you_mean(name, {kMetricNames.begin(), kMetricNames.end()}));
    }
    percents_[found - kMetricNames.begin()] = *percent;
  }
}

Verdict judge(std::string baseline, PlanDiff diff, const Tolerances& tolerances) {
  Verdict verdict{std::move(baseline)};
  for (const Metric metric : kMetrics) {
    const auto before = static_cast<double>(amount_of(diff.before.summary, metric));
    const auto after = static_cast<double>(amount_of(diff.after.summary, metric));
    if (100 * (after - before) > tolerances.percent(metric) * before) verdict.grown.push_back(metric);
  }
  if (!verdict.grown.empty() && verdict.grown.front() != Metric::time && is_planners_trade(diff)) {
    verdict.grown.clear();
    verdict.note =
        "this dtplan finds a faster plan of the same job, which takes more memory or traffic; renew the "
        "baseline with --update";
  }
  verdict.has_new_fallback = diff.after.summary.fallback_ops > diff.before.summary.fallback_ops ||
                             std::ranges::any_of(diff.changes, &Change::is_new_fallback);
  if (!verdict.grown.empty()) diff.rank_by(verdict.grown.front());
  if (!verdict.grown.empty() || verdict.has_new_fallback) verdict.status = Verdict::Status::failed;
  verdict.diff = std::move(diff);
  return verdict;
}

}  // namespace dtplan
