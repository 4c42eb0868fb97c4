#include "app/output/bench_results.h"

#include <algorithm>
#include <sstream>

#include "app/output/gpu_results.h"
#include "app/output/text_table.h"

namespace dtplan::app {
namespace {

/// Bytes a nanosecond are GB a second.
double rate(double amount, Nanoseconds time) {
  return amount / static_cast<double>(std::max<Nanoseconds>(1, time));
}

std::string commented(const std::string& text) {
  std::istringstream lines(text);
  std::string result;
  for (std::string line; std::getline(lines, line);) result += line.empty() ? "#\n" : "# " + line + "\n";
  return result;
}

std::string kernel_table(const BenchReport& report, bool of_matmuls) {
  Rows rows = {{of_matmuls ? "matmul" : "copy-bound op", "time", of_matmuls ? "TFLOP/s" : "GB/s",
                of_matmuls ? "cuBLAS" : "copy", "share", "target"}};
  const double unit = of_matmuls ? 1e3 : 1;
  for (const KernelTiming& kernel : report.kernels) {
    if (kernel.is_product != of_matmuls) continue;
    rows.push_back({kernel.name, format_time(kernel.time),
                    fmt::format("{:.0f}", rate(kernel.work, kernel.time) / unit),
                    fmt::format("{:.0f}", rate(kernel.work, kernel.baseline) / unit),
                    fmt::format("{:.1f}%", 100 * kernel.share_of_baseline()),
                    fmt::format("{:.0f}% {}", 100 * kernel.target(),
                                kernel.share_of_baseline() >= kernel.target() ? "met" : "MISSED")});
  }
  return rows.size() == 1 ? "" : "\n" + format_table("<>>>><", rows);
}

/// Whether the symmetric all-to-all is ahead of NCCL's below 1 MB, if both were run.
std::string all_to_all_verdict(const BenchReport& report) {
  std::vector<const CollectiveSweep*> both;
  for (const CollectiveSweep& sweep : report.sweeps) {
    if (sweep.kind == MoveKind::all_to_all) both.push_back(&sweep);
  }
  if (both.size() != 2 || report.gpus < count(report.ranks)) return "";
  int sizes = 0;
  int ahead = 0;
  for (size_t i = 0; i < both[0]->rows.size() && both[0]->rows[i].bytes < 1'000'000; ++i, ++sizes)
    ahead += (both[0]->rows[i].time < both[1]->rows[i].time) == (both[0]->transport == "symmetric") ? 1 : 0;
  return fmt::format("\nsymmetric all-to-all is ahead of NCCL's at {} of {} sizes below 1 MB: target {}\n",
                     ahead, sizes, ahead == sizes ? "met" : "MISSED");
}

}  // namespace

std::string nccl_test_name(MoveKind kind) {
  if (kind == MoveKind::all_to_all) return "alltoall";
  return kind == MoveKind::permute ? "sendrecv" : std::string(to_string(kind));
}

std::string sweep_text(const BenchReport& report, const CollectiveSweep& sweep) {
  const int ranks = count(report.ranks);
  std::string text = fmt::format("# dtplan bench, transport {}; {}\n# Collective test starting: {}_perf\n",
                                 sweep.transport, report.versions, nccl_test_name(sweep.kind));
  if (report.gpus < ranks)
    text +=
        fmt::format("# {} ranks share {} GPU(s), so these times are not a cluster's\n", ranks, report.gpus);
  text += "#\n# Using devices\n";
  for (int rank = 0; rank < ranks; ++rank) {
    const auto& [host, device] = report.ranks[rank];
    const auto on_host =
        std::count_if(report.ranks.begin(), report.ranks.begin() + rank,
                      [&](const BenchReport::Rank& other) { return other.host == report.ranks[rank].host; });
    text += io::printable(fmt::format("#  Rank {:2} Group  0 Pid      0 on {:>10} device {:2} [0x00] {}",
                                      rank, host, on_host, device)) +
            "\n";
  }
  const auto line = [](const auto&... cells) {
    return fmt::format("{:>12} {:>13} {:>9} {:>7} {:>7} {:>8} {:>7} {:>7} {:>7} {:>8} {:>7} {:>7} {:>7}\n",
                       cells...);
  };
  text += fmt::format("#\n#{:>74}{:>31}\n", "out-of-place", "in-place");
  text += "#" + line("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "time",
                     "algbw", "busbw", "#wrong")
                    .substr(1);
  text += "#" + line("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)",
                     "(GB/s)", "")
                    .substr(1);
  const bool reduces = sweep.kind == MoveKind::all_reduce || sweep.kind == MoveKind::reduce_scatter;
  int64_t wrong = 0;
  for (const CollectiveSweep::Row& row : sweep.rows) {
    const auto number = [](double value) { return fmt::format("{:.2f}", value); };
    const auto bytes = static_cast<double>(row.bytes);
    const double bus_bytes = bytes * bus_factor(sweep.kind, ranks);
    text += line(row.bytes, row.elements, "float", reduces ? "sum" : "none",
                 sweep.kind == MoveKind::broadcast ? 0 : -1, number(to_microseconds(row.time)),
                 number(rate(bytes, row.time)), number(rate(bus_bytes, row.time)), row.wrong,
                 number(to_microseconds(row.time_in_place)), number(rate(bytes, row.time_in_place)),
                 number(rate(bus_bytes, row.time_in_place)), "N/A");
    wrong += row.wrong;
  }
  return text + fmt::format("# Out of bounds values : {} {}\n", wrong, wrong == 0 ? "OK" : "FAILED");
}

std::string bench_text(const BenchReport& report) {
  std::string text;
  for (const CollectiveSweep& sweep : report.sweeps) text += sweep_text(report, sweep) + "\n";
  for (const std::string& note : report.left_out) text += commented(io::printable(note));
  return text +
         commented(io::printable(fmt::format("GPU: {} bytes, {} multiprocessors, {}", report.memory_bytes,
                                             report.multiprocessors, report.ranks[0].device)) +
                   "\n" + io::printable(report.versions) + "\n" + all_to_all_verdict(report) +
                   kernel_table(report, true) + kernel_table(report, false));
}

std::string bench_json(const BenchReport& report) {
  io::Json collectives = io::Json::array();
  for (const CollectiveSweep& sweep : report.sweeps) {
    for (const CollectiveSweep::Row& row : sweep.rows) {
      collectives.push_back({{"collective", to_string(sweep.kind)},
                             {"transport", sweep.transport},
                             {"ranks", report.ranks.size()},
                             {"bytes", row.bytes},
                             {"measured_us", to_microseconds(row.time)},
                             {"bus_gb_per_s", rate(static_cast<double>(row.bytes), row.time) *
                                                  bus_factor(sweep.kind, count(report.ranks))},
                             {"wrong", row.wrong}});
    }
  }
  io::Json kernels = io::Json::array();
  for (const KernelTiming& kernel : report.kernels) {
    kernels.push_back({{"name", kernel.name},
                       {kernel.is_product ? "flops" : "bytes", kernel.work},
                       {"measured_us", to_microseconds(kernel.time)},
                       {"baseline_us", to_microseconds(kernel.baseline)},
                       {"meets_target", kernel.share_of_baseline() >= kernel.target()}});
  }
  io::Json hosts = io::Json::array();
  for (const BenchReport::Rank& rank : report.ranks) hosts.push_back(rank.host);
  return io::compact({{"ok", report.wrong() == 0 && !report.failure},
                      {"device", report.ranks[0].device},
                      {"memory_bytes", report.memory_bytes},
                      {"multiprocessors", report.multiprocessors},
                      {"versions", report.versions},
                      {"gpus", report.gpus},
                      {"shared", report.gpus < count(report.ranks)},
                      {"hosts", hosts},
                      {"left_out", report.left_out},
                      {"collectives", collectives},
                      {"kernels", kernels}}) +
         "\n";
}

}  // namespace dtplan::app
