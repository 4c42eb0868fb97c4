#include "runtime/gpu/bench.h"

#include <algorithm>

#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/rank_flags.h"
#include "app/output/bench_results.h"
#include "app/output/terminal.h"
#include "planner/base/limits.h"
#include "planner/io/text/files.h"

namespace dtplan::app {
namespace {

constexpr std::array kCollectives = {MoveKind::all_gather, MoveKind::reduce_scatter, MoveKind::all_reduce,
                                     MoveKind::all_to_all, MoveKind::broadcast,      MoveKind::permute};

struct BenchFlags {
  RankFlags ranks;
  std::vector<std::string> what;
  std::string least = "1KiB", most = "256MiB", folder;
  int factor = 4;
  bool json = false;

  bool wants(std::string_view name) const { return what.empty() || std::ranges::count(what, name) > 0; }
};

/// As for nccl-tests, a bare K, M or G is binary.
int64_t sweep_bytes(const std::string& text) {
  const bool has_bare_prefix = !text.empty() && text.find_last_of("kKmMgG") == text.size() - 1;
  return parse_bytes(has_bare_prefix ? text + "iB" : text);
}

runtime::gpu::BenchOptions options_of(const BenchFlags& flags) {
  runtime::gpu::BenchOptions options;
  options.transport = flags.ranks.transport_kind();
  options.least_bytes = at_place([] { return "--min-bytes"; }, [&] { return sweep_bytes(flags.least); });
  options.max_bytes = at_place([] { return "--max-bytes"; }, [&] { return sweep_bytes(flags.most); });
  if (options.least_bytes < 4 || options.least_bytes > options.max_bytes ||
      options.max_bytes > limits::kTensorElements)
    throw InputError("sizes from {} to {} make no sweep; give at least 4 bytes, and the smaller first",
                     flags.least, flags.most);
  options.factor = flags.factor;
  options.products = flags.wants("gemm");
  options.copies = flags.wants("copy");
  for (const MoveKind kind : kCollectives) {
    if (flags.wants("collectives") || flags.wants(nccl_test_name(kind))) options.collectives.push_back(kind);
  }
  return options;
}

io::Path sweep_file(const io::Path& folder, std::string_view transport, MoveKind kind) {
  return folder / fmt::format("{}_{}.txt", transport, nccl_test_name(kind));
}

/// A folder that is not there yet is made at the end, and holds nothing to lose.
void claim_folder(const io::Path& folder, const std::vector<MoveKind>& collectives, const CLI::App& command) {
  if (!io::is_there(folder)) return;
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored))
    throw InputError("{} is not a folder; name one with -o", folder.string());
  std::vector<Output> outputs = {{folder / "bench.json", OutputKind::bench}};
  for (const MoveKind kind : collectives) {
    for (const char* transport : {"nccl", "symmetric"})
      outputs.push_back({sweep_file(folder, transport, kind), OutputKind::sweep});
  }
  claim_outputs(command, outputs);
}

void run_bench(BenchFlags flags, const CLI::App& command) {
  runtime::gpu::BenchOptions options = options_of(flags);
  claim_folder(flags.folder, options.collectives, command);
  runtime::gpu::Driver& driver =
      require_gpus("'dtplan bench' measures GPUs, so run it on a machine that has one");
  const std::unique_ptr<runtime::mpi::World> world = runtime::mpi::join_launched_job(flags.ranks.timeout());
  if (flags.ranks.gpus == 0) flags.ranks.gpus = driver.device_count();
  options.ranks = world ? world->size() : flags.ranks.gpus;
  if (!world && options.ranks > limits::kCpuRanks)
    throw InputError("one process runs at most {} ranks; use mpirun", limits::kCpuRanks);
  options.pool = flags.ranks.pool(world.get());
  if (options.ranks == 1 && flags.what.empty()) options.collectives.clear();
  const BenchReport report = [&] {
    const ProgressLine progress("measuring");
    return bench(driver, options);
  }();
  if (world && world->rank() > 0) return;
  print(flags.json ? bench_json(report) : bench_text(report));
  if (!flags.folder.empty()) {
    std::error_code ignored;  // Writing the first file says what is wrong.
    std::filesystem::create_directories(flags.folder, ignored);
    for (const CollectiveSweep& sweep : report.sweeps) {
      io::write_atomically(sweep_file(flags.folder, sweep.transport, sweep.kind), sweep_text(report, sweep));
    }
    io::write_atomically(io::Path(flags.folder) / "bench.json", bench_json(report));
  }
  if (report.wrong() > 0) throw Rejection("the collectives gave {} wrong elements", report.wrong());
  if (report.failure) std::rethrow_exception(report.failure);
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto flags = std::make_shared<BenchFlags>();
  CLI::App& command =
      *app.add_subcommand("bench", "Times collectives, matmuls and copies on this machine's GPUs");
  std::vector<std::string> parts = {"collectives", "gemm", "copy"};
  for (const MoveKind kind : kCollectives) parts.push_back(nccl_test_name(kind));
  command.add_option("WHAT", flags->what, "By default, everything")->check(CLI::IsMember(parts));
  flags->ranks.add_to(command, "How many ranks; by default, one for each GPU");
  add_value(command, "--min-bytes", "SIZE", flags->least, "The smallest collective; by default 1KiB");
  add_value(command, "--max-bytes", "SIZE", flags->most, "The largest; by default 256MiB");
  add_value(command, "--factor", "N", flags->factor, "From each size to the next; by default 4")
      ->transform(count_between(2, 1024));
  add_value(command, "-o,--output", "FOLDER", flags->folder,
            "Also writes each collective's table as a file, and bench.json");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer("Example:\n  dtplan bench all_reduce alltoall --gpus 8 --max-bytes 1GiB -o logs");
  command.callback([flags, &command] { run_bench(*flags, command); });
}

}  // namespace dtplan::app
