#include "app/output/calibration_results.h"

#include <algorithm>
#include <cmath>

#include "app/output/text_table.h"
#include "planner/cost/calibration.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/text/escapes.h"
#include "planner/io/text/files.h"

namespace dtplan::app {
namespace {

/// Each is a prediction's distance from its measurement, as a share of the measurement.
class Errors {
 public:
  void add(const MeasuredSweep& sweep, const Cluster& cluster) {
    const std::vector<CollectiveModel::Estimate> estimates = predict(sweep, cluster);
    for (int row = 0; row < count(sweep.rows); ++row) {
      if (sweep.rows[row].bytes > 0) add(estimates[row].microseconds, sweep.rows[row].microseconds);
    }
  }
  void add(const std::vector<MeasuredKernel>& kernels, const Cluster& cluster) {
    for (const MeasuredKernel& kernel : kernels) add(predict(kernel, cluster.gpu), kernel.microseconds);
  }
  void add(const Measurements& measurements, const Cluster& cluster) {
    for (const MeasuredSweep& sweep : measurements.sweeps) add(sweep, cluster);
    add(measurements.kernels, cluster);
  }

  int size() const { return count(errors_); }
  double worst() const { return std::ranges::max(errors_); }
  double median() {
    std::ranges::sort(errors_);
    return (errors_[errors_.size() / 2] + errors_[(errors_.size() - 1) / 2]) / 2;
  }

 private:
  void add(double predicted, double measured) { errors_.push_back(std::abs(predicted / measured - 1)); }

  std::vector<double> errors_;
};

template <class Measured>
Errors errors_of(const Measured& measured, const Cluster& cluster) {
  Errors errors;
  errors.add(measured, cluster);
  return errors;
}

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::string error_table(const Calibration& calibration) {
  const Cluster& last = calibration.fitted ? *calibration.fitted : calibration.start;
  Rows rows = {{"log", "timed", "ranks", "nodes", "rows", "median error", "worst"}};
  if (calibration.fitted)
    rows[0] = {"log", "timed", "ranks", "nodes", "rows", "median error before", "after", "worst after"};
  const auto add = [&](std::vector<std::string> row, const auto& measured) {
    Errors errors = errors_of(measured, last);
    row.push_back(std::to_string(errors.size()));
    if (calibration.fitted) row.push_back(percent(errors_of(measured, calibration.start).median()));
    row.insert(row.end(), {percent(errors.median()), percent(errors.worst())});
    rows.push_back(std::move(row));
  };
  const Measurements& measurements = calibration.measurements;
  bool assumes_nodes = false;
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    assumes_nodes = assumes_nodes || sweep.nodes == 0;
    add({io::printable(io::Path(sweep.source).filename().string()), sweep.collective,
         std::to_string(sweep.ranks),
         fmt::format("{}{}", nodes_of(sweep, last), sweep.nodes == 0 ? "?" : "")},
        sweep);
  }
  if (!measurements.kernels.empty()) add({"", "kernels", "", ""}, measurements.kernels);
  if (rows.size() > 2) add({"all", "", "", ""}, measurements);
  return format_table(calibration.fitted ? "<<>>>>>>" : "<<>>>>>", rows) +
         (assumes_nodes
              ? "? The log does not say, so its ranks are taken to fill whole nodes; --nodes corrects that.\n"
              : "");
}

/// The main figures that moved. The file has the others.
std::string change_table(const Cluster& before, const Cluster& after) {
  Rows rows = {{"", "before", "after"}};
  const auto add = [&](const std::string& name, double from, double to) {
    if (std::abs(to - from) > from / 200)
      rows.push_back({name, fmt::format("{:.4g}", from), fmt::format("{:.4g}", to)});
  };
  add("memory, GB/s", before.gpu.memory_gb_per_s, after.gpu.memory_gb_per_s);
  add("16-bit matmuls, TFLOP/s", before.gpu.half_tflops, after.gpu.half_tflops);
  add("float32 matmuls, TFLOP/s", before.gpu.float32_tflops, after.gpu.float32_tflops);
  add("launch of a collective, us", before.collective_launch_us, after.collective_launch_us);
  for (int level = 0; level < count(after.levels); ++level) {
    const std::string name = io::printable(after.levels[level].name);
    add(name + ", GB/s a GPU", before.levels[level].gb_per_s, after.levels[level].gb_per_s);
    add(name + ", us a hop", before.levels[level].hop_us, after.levels[level].hop_us);
  }
  return rows.size() == 1 ? "" : "\n" + format_table("<>>", rows);
}

}  // namespace

std::string calibration_text(const Calibration& calibration) {
  const Cluster& start = calibration.start;
  return fmt::format("{} {}: {} GPUs a node, with {:.4g} GB each\n\n",
                     calibration.fitted ? "starting from" : "predicting with", io::printable(start.name),
                     start.host.gpus, static_cast<double>(start.gpu.memory_bytes) / 1e9) +
         error_table(calibration) + (calibration.fitted ? change_table(start, *calibration.fitted) : "");
}

std::string calibration_json(const Calibration& calibration) {
  const Cluster& last = calibration.fitted ? *calibration.fitted : calibration.start;
  const Measurements& measurements = calibration.measurements;
  io::Json rows = io::Json::array();
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    const std::vector<CollectiveModel::Estimate> before = predict(sweep, calibration.start);
    const std::vector<CollectiveModel::Estimate> after = predict(sweep, last);
    for (int row = 0; row < count(sweep.rows); ++row) {
      rows.push_back({{"log", sweep.source},
                      {"collective", sweep.collective},
                      {"ranks", sweep.ranks},
                      {"nodes", nodes_of(sweep, last)},
                      {"bytes", sweep.rows[row].bytes},
                      {"measured_us", sweep.rows[row].microseconds},
                      {"predicted_us", after[row].microseconds},
                      {"before_us", before[row].microseconds},
                      {"algorithm", after[row].algorithm},
                      {"protocol", after[row].protocol}});
    }
  }
  io::Json kernels = io::Json::array();
  for (const MeasuredKernel& kernel : measurements.kernels) {
    kernels.push_back({{"name", kernel.name},
                       {"measured_us", kernel.microseconds},
                       {"predicted_us", predict(kernel, last.gpu)},
                       {"before_us", predict(kernel, calibration.start.gpu)}});
  }
  return io::compact({{"median_error_before", errors_of(measurements, calibration.start).median()},
                      {"median_error", errors_of(measurements, last).median()},
                      {"cluster", io::to_json(last)},
                      {"rows", rows},
                      {"kernels", kernels}}) +
         "\n";
}

std::string cluster_text(const Cluster& cluster) {
  return io::escape_invisible(io::to_json(cluster).dump(2, ' ', false, io::Json::error_handler_t::replace)) +
         "\n";
}

}  // namespace dtplan::app
