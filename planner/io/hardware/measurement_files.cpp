#include "planner/io/hardware/measurement_files.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/text/files.h"
#include "planner/io/text/json.h"
#include "planner/io/text/text_table.h"

namespace dtplan::io {
namespace {

/// From a name such as "linear [8192, 4096] [14336, 4096], bfloat16". False for any other kernel.
bool read_product(MeasuredKernel& kernel) {
  const std::vector<std::string_view> parts = split(kernel.name, ',');
  const std::vector<std::string_view> call = split(parts.empty() ? "" : parts[0], ' ');
  if (parts.size() != 2 || call.size() != 3) return false;
  std::array<std::vector<double>, 2> shapes;
  for (int operand = 0; operand < 2; ++operand) {
    const std::string_view list = call[operand + 1];
    if (!list.starts_with('[')) return false;
    for (const std::string_view size : split(list.substr(1, list.size() - 2), ','))
      shapes.at(operand).push_back(static_cast<double>(parse_integer(size).value_or(0)));
    if (shapes.at(operand).size() < 2 || std::ranges::min(shapes.at(operand)) < 1) return false;
  }
  const auto& [lhs, rhs] = shapes;
  kernel.product = {lhs.size() > 2 ? lhs[0] : 1, lhs.end()[-2], call[0] == "linear" ? rhs[0] : rhs.back(),
                    lhs.back()};
  kernel.width = size_of(parse_dtype(parts[1]));
  return true;
}

class MeasurementReader {
 public:
  MeasurementReader(Measurements& into, const std::string& path, const LogHints& hints)
      : into_(into), path_(path), hints_(hints) {}

  void read() {
    const size_t before = into_.sweeps.size() + into_.kernels.size();
    const std::string text = read_text(path_);
    if (trim(text).starts_with('{') && text.find("\"collectives\"") != std::string::npos) {
      read_bench_json(Field(parse_json(text)));
    } else {
      for (const NcclTable& table : nccl_tables(text))
        at_place([&] { return fmt::format("line {}", table.line); }, [&] { read_table(table); });
      read_kernel_tables(text);
    }
    if (into_.sweeps.size() + into_.kernels.size() == before)
      throw InputError("it has no timings to use; give a log of nccl-tests, or the output of dtplan bench");
  }

 private:
  void add_device(const std::string& name) {
    if (!name.empty() && std::ranges::count(into_.devices, name) == 0) into_.devices.push_back(name);
  }

  void skip(const std::string& what, const std::string& why) const {
    spdlog::warn("{}: {} left out, since {}", printable(path_), what, why);
  }

  void read_table(const NcclTable& table) {
    const std::string what = fmt::format("the table at line {} is", table.line);
    for (const auto& [number, rank] : table.ranks) add_device(rank.device);
    if (!table.unusable.empty()) {
      skip(what, table.unusable);
      return;
    }
    MeasuredSweep sweep = sweep_from(table, hints_);
    sweep.source = path_;
    if (!kind_of_collective(sweep.collective)) {
      skip(what, "plans have no " + sweep.collective);
    } else if (sweep.ranks < 2) {
      skip(what, "one rank sends nothing");
    } else if (std::ranges::any_of(sweep.rows, [](const MeasuredSweep::Row& row) { return row.bytes > 0; })) {
      into_.sweeps.push_back(std::move(sweep));
    }
  }

  /// A row is a name, a time with its unit, a rate, and three more columns in four words.
  void read_kernel_tables(std::string_view text) {
    constexpr int kTrailing = 7;
    const std::map<std::string, double> microseconds = {{"ns", 1e-3}, {"us", 1}, {"ms", 1e3}, {"s", 1e6}};
    std::string unit_of_rate;
    for (const std::string_view line : lines_of(text)) {
      const std::vector<std::string> words = words_of(line);
      if (words.size() > 4 && words.back() == "target" && words.end()[-5] == "time")
        unit_of_rate = words.end()[-4];
      if (unit_of_rate.empty() || count(words) <= kTrailing) continue;
      const auto figures = words.end() - kTrailing;
      const double time = parse_real(figures[0]).value_or(0);
      const double rate = parse_real(figures[2]).value_or(0);
      if (!microseconds.contains(figures[1]) || !(rate > 0)) continue;
      const double duration = time * microseconds.at(figures[1]);
      add_kernel({join({words.begin(), figures}, " "), duration,
                  unit_of_rate == "GB/s" ? rate * duration * 1e3 : 0});
    }
  }

  void add_kernel(MeasuredKernel kernel) {
    if (!(kernel.microseconds > 0 && kernel.microseconds < 1e12 && kernel.bytes < 1e19)) return;
    if (kernel.bytes > 0 || read_product(kernel)) into_.kernels.push_back(std::move(kernel));
  }

  void read_bench_json(const Field& bench) {
    add_device(bench.text_or("device", ""));
    for (const Field& kernel : bench["kernels"].items()) {
      add_kernel({kernel["name"].text(), kernel["measured_us"].real(),
                  kernel.find("bytes") ? kernel["bytes"].real() : 0});
    }
    const std::vector<Field> rows = bench["collectives"].items();
    if (!rows.empty() && bench["shared"].flag()) {
      skip("its collectives are", "its ranks share GPUs");
      return;
    }
    const size_t first = into_.sweeps.size();
    for (const Field& row : rows) {
      const int64_t ranks = row["ranks"].integer();
      if (lowercase(row["transport"].text()) != "nccl" || ranks < 2) continue;
      if (ranks > limits::kRanks || ranks < hints_.nodes) row["ranks"].fail("{} is out of range", ranks);
      if (row["bytes"].integer() < 1 || !(row["measured_us"].real() > 0))
        row.fail("its size and time must be positive");
      const std::string name =
          row["collective"].blame([&] { return collective_named(row["collective"].text()); });
      if (into_.sweeps.size() == first || into_.sweeps.back().collective != name) {
        into_.sweeps.push_back({path_, name, kind_of_collective(name).value_or(MoveKind::local),
                                static_cast<int>(ranks), hints_.nodes});
      }
      into_.sweeps.back().rows.push_back({row["bytes"].integer(), row["measured_us"].real()});
    }
  }

  Measurements& into_;
  const std::string& path_;
  const LogHints& hints_;
};

/// The longest name wins, so that a GB200 is not taken for a B200.
const Cluster* preset_of_device(const std::string& device) {
  const Cluster* best = nullptr;
  for (const Cluster& preset : cluster_presets()) {
    if (lowercase(device).find(preset.name) != std::string::npos &&
        (best == nullptr || preset.name.size() > best->name.size()))
      best = &preset;
  }
  return best;
}

/// The 40 of "A100-SXM4-40GB", or 0.
int64_t gigabytes_in(const std::string& device) {
  const size_t end = device.rfind("GB");
  if (end == std::string::npos || end == 0) return 0;
  const size_t start = device.find_last_not_of("0123456789", end - 1) + 1;
  return end - start > 4 ? 0 : parse_integer(device.substr(start, end - start)).value_or(0);
}

}  // namespace

Measurements open_measurements(const std::vector<std::string>& paths, const LogHints& hints) {
  Measurements measurements;
  for (const std::string& path : paths)
    in_file(path, [&] { MeasurementReader(measurements, path, hints).read(); });
  if (measurements.devices.size() > 1) {
    spdlog::warn("the logs are of different GPUs ({}), but a cluster has one kind",
                 printable(join(measurements.devices, "; ")));
  }
  return measurements;
}

Cluster preset_for(const Measurements& measurements) {
  const std::string device = measurements.devices.empty() ? "" : measurements.devices.front();
  const Cluster* known = preset_of_device(device);
  Cluster cluster = known != nullptr ? *known : cluster_presets().front();
  if (known == nullptr) {
    spdlog::warn(
        "{}, so the figures start from those of {}; --cluster names another start",
        device.empty() ? "the logs do not name their GPU" : "no preset is for the " + printable(device),
        cluster.name);
  }
  if (const int64_t gigabytes = gigabytes_in(device); gigabytes > 0)
    cluster.gpu.memory_bytes = gigabytes * 1'000'000'000;
  // A run on several nodes with several GPUs in each is taken to have filled them.
  int fullest = 0;
  bool fills_nodes = false;
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    const int per_node =
        sweep.nodes == 0 ? std::min(sweep.ranks, cluster.host.gpus) : sweep.ranks / sweep.nodes;
    fullest = std::max(fullest, per_node);
    fills_nodes = fills_nodes || (sweep.nodes > 1 && per_node > 1);
  }
  if ((fills_nodes || fullest > cluster.host.gpus) && cluster.levels.front().gpus == cluster.host.gpus)
    cluster.levels.front().gpus = cluster.host.gpus = fullest;
  return cluster;
}

}  // namespace dtplan::io
