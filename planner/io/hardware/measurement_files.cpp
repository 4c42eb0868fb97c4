#include "planner/io/hardware/measurement_files.h"

#include <algorithm>
#include <set>

#include "planner/base/limits.h"
#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/hardware/nccl_log.h"
#include "planner/io/text/escapes.h"
#include "planner/io/text/files.h"
#include "planner/io/text/json.h"

namespace dtplan::io {
namespace {

/// From a name such as "linear [8192, 4096] [14336, 4096], bfloat16". False for any other kernel.
bool read_matmul(MeasuredKernel& kernel) {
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

InputError wrong_values_error(const std::string& where) {
  return InputError(
      "the collective gave wrong values ({}), so its times are not those of a working system; mend the fault "
      "and measure again, or leave this file out",
      where);
}

class MeasurementReader {
 public:
  MeasurementReader(Measurements& into, const std::string& path, const LogHints& hints)
      : into_(into), path_(path), hints_(hints) {}

  void read() {
    const size_t before = into_.sweeps.size() + into_.kernels.size();
    const std::string text = read_text(path_);
    // A launcher may print a line of JSON before a log.
    const auto is_json_with = [&](std::string_view key) {
      return trim(text).starts_with('{') && text.find(key) != std::string::npos;
    };
    if (is_json_with(R"("collectives")")) {
      read_bench_json(Field(parse_json(text)));
    } else if (is_json_with(R"("ngpus")")) {
      read_table(nccl_table_from_json(Field(parse_json(text))), "its table is");
    } else {
      for (const NcclTable& table : nccl_tables(text)) {
        at_place([&] { return fmt::format("line {}", table.line); },
                 [&] { read_table(table, fmt::format("the table at line {} is", table.line)); });
      }
      read_kernel_tables(text);
    }
    if (into_.sweeps.size() + into_.kernels.size() == before)
      throw InputError("it has no timings to use; give a log of nccl-tests, or the output of dtplan bench");
  }

 private:
  void add_device(const std::string& name) {
    if (!name.empty() && std::ranges::count(into_.devices, name, &Measurements::Device::name) == 0)
      into_.devices.push_back({name, path_});
  }

  void describe_device(const std::string& name, int64_t memory_bytes, int64_t multiprocessors) {
    add_device(name);
    if (name.empty() || memory_bytes < 1 || multiprocessors < 1 || multiprocessors > limits::kRanks) return;
    into_.memory_bytes = memory_bytes;
    into_.multiprocessors = static_cast<int>(multiprocessors);
  }

  void skip(const std::string& what, const std::string& why) const {
    logging::warn("{}: {} left out, since {}", printable(path_), what, why);
  }

  void read_table(const NcclTable& table, const std::string& what) {
    if (table.rows.empty()) return;
    for (const auto& [number, rank] : table.ranks) add_device(rank.device);
    if (!table.unusable.empty()) {
      skip(what, table.unusable);
      return;
    }
    if (!table.wrong_values.empty()) throw wrong_values_error(table.wrong_values);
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
      // "GPU: 85017886720 bytes, 132 multiprocessors, NVIDIA H100 80GB HBM3"
      if (words.size() > 5 && words[0] == "GPU:" && words[4] == "multiprocessors,") {
        describe_device(join({words.begin() + 5, words.end()}, " "), parse_integer(words[1]).value_or(0),
                        parse_integer(words[3]).value_or(0));
      }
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
    if (kernel.bytes > 0 || read_matmul(kernel)) into_.kernels.push_back(std::move(kernel));
  }

  /// A file with no hosts is of one node if it timed symmetric memory, which needs that.
  int nodes_in(const Field& bench) const {
    if (const auto hosts = bench.find("hosts")) {
      const std::vector<std::string> names = hosts->texts();
      return count(std::set(names.begin(), names.end()));
    }
    const auto is_symmetric = [](const Field& row) { return row["transport"].text() == "symmetric"; };
    return std::ranges::any_of(bench["collectives"].items(), is_symmetric) ? 1 : hints_.nodes;
  }

  void read_bench_json(const Field& bench) {
    const auto figure = [&](std::string_view key) { return bench.find(key) ? bench[key].integer() : 0; };
    describe_device(bench.text_or("device", ""), figure("memory_bytes"), figure("multiprocessors"));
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
    const int nodes = nodes_in(bench);
    for (const Field& row : rows) {
      const int64_t ranks = row["ranks"].integer();
      if (lowercase(row["transport"].text()) != "nccl" || ranks < 2) continue;
      if (ranks > limits::kRanks || ranks < nodes) row["ranks"].fail("{} is out of range", ranks);
      if (const auto wrong = row.find("wrong"); wrong && wrong->integer() != 0)
        throw wrong_values_error(fmt::format("{} is {}", wrong->path(), wrong->integer()));
      if (row["bytes"].integer() < 1 || !(row["measured_us"].real() > 0))
        row.fail("its size and time must be positive");
      const std::string name =
          row["collective"].blame([&] { return collective_named(row["collective"].text()); });
      if (into_.sweeps.size() == first || into_.sweeps.back().collective != name) {
        into_.sweeps.push_back({path_, name, kind_of_collective(name).value_or(MoveKind::local),
                                static_cast<int>(ranks), nodes});
      }
      into_.sweeps.back().rows.push_back({row["bytes"].integer(), row["measured_us"].real()});
    }
  }

  Measurements& into_;
  const std::string& path_;
  const LogHints& hints_;
};

}  // namespace

Measurements open_measurements(const std::vector<std::string>& paths, const LogHints& hints) {
  Measurements measurements;
  for (const std::string& path : paths)
    in_file(path, [&] { MeasurementReader(measurements, path, hints).read(); });
  return measurements;
}

}  // namespace dtplan::io
