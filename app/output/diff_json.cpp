#include "app/output/diff_json.h"

#include "app/output/diff_text.h"
#include "planner/io/plans/plan_json.h"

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

}  // namespace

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

std::string diff_json(const PlanDiff& diff) {
  LineWriter out;
  add_diff(out, diff);
  return out.finish() + "\n";
}

}  // namespace dtplan::io
