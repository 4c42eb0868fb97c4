#include "planner/io/results.h"

#include "planner/io/plan_json.h"
#include "planner/io/text_table.h"

namespace dtplan::io {

std::string run_text(const Plan& plan, const RunReport& report) {
  const Summary& summary = plan.summary;
  std::string against = report.expected_outputs == 0
                            ? ""
                            : fmt::format(", {} with the expected values", report.expected_outputs);
  if (report.checked_gradients > 0)
    against += fmt::format(", {} gradients with finite differences", report.checked_gradients);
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
                  {"checked_gradients", report.checked_gradients},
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

std::string operators_text(const std::vector<OperatorEntry>& operators) {
  std::string text;
  for (const OperatorEntry& entry : operators)
    text += printable(entry.name) + (entry.runs_on_cpu ? "\n" : "  (has no body, so it cannot be run)\n");
  return text;
}

std::string operators_json(const std::vector<OperatorEntry>& operators) {
  LineWriter out;
  out.add_list("ops", count(operators), 1, [&](int index) {
    return Json{{"name", operators[index].name},
                {"rule", true},
                {"cpu", operators[index].runs_on_cpu},
                {"cuda", false}};
  });
  return out.finish() + "\n";
}

std::string proved_json(int strategies) {
  return compact({{"ok", true}, {"failures", Json::array()}, {"strategies", strategies}}) + "\n";
}

std::string rejection_json(const Rejection& rejection) {
  return compact({{"ok", false}, {"failures", Json::array({rejection.what()})}}) + "\n";
}

}  // namespace dtplan::io
