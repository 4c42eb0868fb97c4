#include "app/output/run_results.h"

#include "app/output/gpu_results.h"
#include "app/output/text_table.h"
#include "planner/io/plans/plan_json.h"
#include "planner/plan/memory_profile.h"

namespace dtplan::app {
namespace {

std::string run_title(const Plan& plan, const RunReport& report) {
  const char* verdict = !report.is_checked ? "not checked" : report.ok() ? "ok" : "FAILED";
  std::string place = fmt::format("{} CPU ranks ({})", plan.mesh.gpu_count(), to_string(plan.mesh));
  if (const auto& gpu = report.gpu; gpu && gpu->replayed_rank) {
    place = fmt::format("rank {} alone of {} ({}), one {}, collectives skipped", *gpu->replayed_rank,
                        plan.mesh.gpu_count(), to_string(plan.mesh), gpu->device);
  } else if (gpu) {
    place = fmt::format("{} ranks ({}), {} x {}, transport {}", gpu->ranks, to_string(plan.mesh), gpu->gpus,
                        gpu->device, gpu->transport);
  }
  return io::printable(fmt::format("{}: strategy {} on {}", verdict, plan.strategy, place)) + "\n\n";
}

}  // namespace

std::string run_text(const Plan& plan, const Program& program, const RunReport& report) {
  if (!report.is_checked) return run_title(plan, report) + gpu_times_text(program, *report.gpu);
  const Summary& summary = plan.summary;
  std::string against = report.expected_outputs == 0
                            ? ""
                            : fmt::format(", {} with the expected values", report.expected_outputs);
  if (report.checked_gradients > 0)
    against += fmt::format(", {} gradients with finite differences", report.checked_gradients);
  Rows rows = {
      {"compared", fmt::format("{} outputs with the unsharded run{}", report.outputs.size(), against)},
      {"largest error",
       fmt::format("{:.2g} absolute, {:.2g} relative", report.max_abs_error, report.max_rel_error)},
      {"bytes a rank", fmt::format("{} moved, {} priced, in {} collectives", report.bytes_moved,
                                   summary.comm_bytes, summary.collectives)},
      {"peak memory",
       fmt::format("{} bytes held, {} planned{}", report.peak_bytes, std::ranges::max(padded_peaks(program)),
                   plan.recipe().expert_imbalance ? ", with ragged tensors padded" : "")},
      {"CPU time", fmt::format("{} sharded, {} unsharded", format_time(report.sharded_time),
                               format_time(report.unsharded_time))},
      {"predicted", fmt::format("{} on {} x {}", format_time(summary.step_time), plan.mesh.gpu_count(),
                                plan.cluster.gpu.name)}};
  if (!report.gpu) return run_title(plan, report) + format_table("<<", rows);
  rows.resize(3);
  return run_title(plan, report) + format_table("<<", rows) + "\n" + gpu_times_text(program, *report.gpu);
}

std::string run_json(const Plan& plan, const Program& program, const RunReport& report) {
  io::Json json = {{"ok", report.ok()}, {"checked", report.is_checked}};
  if (report.is_checked) {
    json.update({{"max_abs_error", report.max_abs_error},
                 {"max_rel_error", report.max_rel_error},
                 {"checked_gradients", report.checked_gradients},
                 {"bytes_moved", report.bytes_moved},
                 {"peak_memory_bytes", report.gpu ? report.gpu->tensor_bytes : report.peak_bytes},
                 {"sharded_time_us", to_microseconds(report.sharded_time)},
                 {"unsharded_time_us", to_microseconds(report.unsharded_time)}});
  }
  json.update({{"failures", report.failures}, {"summary", io::summary_json(plan)}});
  if (report.gpu) json["gpu"] = gpu_times_json(program, *report.gpu);
  return io::compact(json) + "\n";
}

std::string verified_text(const Plan& plan) {
  return fmt::format("ok: {} steps are legal, and add up to {} and {} a rank\n", plan.instructions.size(),
                     format_time(plan.summary.step_time), format_bytes(plan.summary.peak_memory_bytes));
}

std::string verified_json(const Plan& plan) {
  return io::compact({{"ok", true}, {"failures", io::Json::array()}, {"summary", io::summary_json(plan)}}) +
         "\n";
}

std::string rejection_json(const Rejection& rejection) {
  return io::compact({{"ok", false}, {"failures", io::Json::array({rejection.what()})}}) + "\n";
}

}  // namespace dtplan::app
