#include "planner/io/diff_json.h"

#include "planner/io/diff_text.h"
#include "planner/io/plan_json.h"

namespace dtplan::io {
namespace {

Json change_to_json(const Change& change) {
  constexpr std::array<const char*, 4> kSubjects = {"input", "op", "move", "output"};
  return {{"change", to_string(change.kind)},
          {"subject", kSubjects[static_cast<int>(change.subject)]},
          {"what", change.what},
          {"name", change.name},
          {"module", change.module},
          {"before", change.before},
          {"after", change.after},
          {"time_us", to_microseconds(change.time)},
          {"comm_bytes", change.comm_bytes},
          {"memory_bytes", change.memory_bytes},
          {"new_fallback", change.is_new_fallback}};
}

void add_diff(LineWriter& out, const PlanDiff& diff) {
  out.add("before", to_json(diff.before.summary));
  out.add("after", to_json(diff.after.summary));
  Json moved = Json::object();
  for (Cause& cause : causes_of(diff)) {
    std::ranges::replace(cause.what, ' ', '_');
    if (!cause.how.empty()) moved[cause.what] = cause.how;
  }
  out.add("moved", moved);
  out.add_list("changes", count(diff.changes), 1,
               [&](int index) { return change_to_json(diff.changes[index]); });
}

}  // namespace

std::string diff_json(const PlanDiff& diff) {
  LineWriter out;
  add_diff(out, diff);
  return out.finish() + "\n";
}

std::string check_json(const CheckResults& results) {
  LineWriter out;
  out.add("ok", results.number_of(Verdict::Status::failed) + results.number_of(Verdict::Status::broken) == 0);
  Json tolerances = Json::object();
  for (const Metric metric : kMetrics)
    tolerances[std::string(kMetricNames[static_cast<int>(metric)])] = results.tolerances.percent(metric);
  out.add("tolerance_percent", tolerances);
  std::string list;
  for (const Verdict& verdict : results.verdicts) {
    LineWriter entry(2);
    entry.add("baseline", verdict.baseline);
    entry.add("status", to_string(verdict.status));
    entry.add("failures", results.failures(verdict));
    if (!verdict.note.empty()) entry.add("note", verdict.note);
    if (verdict.diff) add_diff(entry, *verdict.diff);
    list += (list.empty() ? "\n    " : ",\n    ") + entry.finish();
  }
  out.add_text("baselines", "[" + list + "\n  ]");
  return out.finish() + "\n";
}

}  // namespace dtplan::io
