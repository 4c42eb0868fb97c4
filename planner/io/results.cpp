#include "planner/io/results.h"

#include "planner/io/plan_json.h"
#include "planner/io/text_table.h"

namespace dtplan::io {

std::string run_text(const Plan& plan, const RunReport& report) {
  const Summary& summary = plan.summary;
  const std::string against = report.expected_outputs == 0
                                  ? ""
                                  : fmt::format(", {} with the expected values", report.expected_outputs);
  const std::vector<std::vector<std::string>> rows = {
      {"compared", fmt::format("{} outputs with the unsharded run{}", report.outputs.size(), against)},
      {"largest error",
       fmt::format("{:.2g} absolute, {:.2g} relative", report.max_abs_error, report.max_rel_error)},
      {"bytes a rank", fmt::format("{} moved, {} priced, in {} collectives", report.bytes_moved,
                                   summary.comm_bytes, summary.collectives)},
      {"CPU time", fmt::format("{} sharded, {} unsharded", format_time(report.sharded_time),
                               format_time(report.unsharded_time))},
      {"predicted", fmt::format("{} on {} x {}", format_time(summary.step_time), plan.mesh.rank_count(),
                                plan.cluster.gpu.name)}};
  const std::string title = fmt::format("{}: strategy {} on {} CPU ranks ({})", report.ok() ? "ok" : "FAILED",
                                        plan.strategy, plan.mesh.rank_count(), to_string(plan.mesh));
  return printable(title) + "\n\n" + format_table("<<", rows);
}

std::string run_json(const Plan& plan, const RunReport& report) {
  return compact({{"ok", report.ok()},
                  {"max_abs_error", report.max_abs_error},
                  {"max_rel_error", report.max_rel_error},
                  {"bytes_moved", report.bytes_moved},
                  {"sharded_time_us", to_microseconds(report.sharded_time)},
                  {"unsharded_time_us", to_microseconds(report.unsharded_time)},
                  {"failures", report.failures},
                  {"summary", to_json(plan.summary)}}) +
         "\n";
}

std::string verified_text(const Plan& plan) {
  return fmt::format("ok: {} steps are legal, and add up to {} and {} a rank\n", plan.instructions.size(),
                     format_time(plan.summary.objective), format_bytes(plan.summary.peak_memory_bytes));
}

std::string verified_json(const Plan& plan) {
  return compact({{"ok", true}, {"failures", Json::array()}, {"summary", to_json(plan.summary)}}) + "\n";
}

std::string rejection_json(const Rejection& rejection) {
  return compact({{"ok", false}, {"failures", Json::array({rejection.what()})}}) + "\n";
}

}  // namespace dtplan::io
