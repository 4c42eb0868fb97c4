
#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/output/calibration_results.h"
#include "app/output/terminal.h"
#include "planner/base/limits.h"
#include "planner/base/log.h"
#include "planner/cost/calibration.h"
#include "planner/io/documents.h"
#include "planner/io/hardware/measurement_files.h"
#include "planner/io/text/escapes.h"

namespace dtplan::app {
namespace {

struct CalibrateFlags {
  std::vector<std::string> logs;
  io::LogHints hints;
  std::string cluster, output;
  bool no_fit = false;
  bool json = false;
};

/// Fits, writes the file, and returns what to print.
std::string run_calibration(CalibrateFlags flags, const CLI::App& command) {
  if (flags.output.empty() && !flags.json && !flags.no_fit) flags.output = "cluster.json";
  claim_outputs(command, {{flags.output, OutputKind::cluster}});
  if (std::string& name = flags.hints.collective; !name.empty())
    name = at_place([] { return "--collective"; }, [&] { return io::collective_named(name); });
  Measurements measurements = io::open_measurements(flags.logs, flags.hints);
  const Cluster start = flags.cluster.empty()
                            ? io::starting_cluster(measurements, !flags.no_fit || !flags.output.empty())
                            : io::open_cluster(flags.cluster);
  io::check_assumed_nodes(measurements, start);
  Calibration calibration{std::move(measurements), start, std::nullopt};
  Cluster result = start;
  if (!flags.no_fit) {
    if (hides_network_rate(calibration.measurements, start))
      logging::warn(
          "an all-reduce on two nodes does not show the network's rate, so it is left as it was; add a log "
          "of an all-gather");
    result = calibrate(start, calibration.measurements);
    if (!result.name.ends_with(", calibrated")) result.name += ", calibrated";
    calibration.fitted = result;
  }
  if (!flags.output.empty()) io::write_text(flags.output, cluster_text(result));
  if (flags.json) return calibration_json(calibration);
  return calibration_text(calibration) +
         (flags.output.empty()
              ? ""
              : fmt::format("\nwrote {}; plan with it by --cluster\n", io::printable(flags.output)));
}

}  // namespace

void add_calibrate_command(CLI::App& app) {
  const auto flags = std::make_shared<CalibrateFlags>();
  const CLI::Validator ranks = count_between(1, limits::kRanks);
  CLI::App& command = *app.add_subcommand("calibrate", "Fits a cluster file to measurements");
  command.add_option("LOG", flags->logs, "Logs of nccl-tests, or the output of dtplan bench")->required();
  add_value(command, "-o,--output", "FILE", flags->output,
            "Where to write the cluster; by default cluster.json");
  add_value(command, "--cluster", "NAME|FILE", flags->cluster,
            "What to start from; by default the preset of the logs' GPU");
  command.add_flag("--no-fit", flags->no_fit, "Only predicts, and writes no file unless -o is given");
  add_value(command, "--collective", "NAME", flags->hints.collective,
            "What was timed, for logs that do not say");
  add_value(command, "--nodes", "N", flags->hints.nodes,
            "The number of nodes, for logs that do not list them")
      ->transform(ranks);
  add_value(command, "--ranks", "N", flags->hints.ranks, "The number of ranks, for logs that do not show it")
      ->transform(ranks);
  command.add_flag("--json", flags->json,
                   "Prints every row with its prediction, and writes no file unless -o is given");
  command.footer("Example:\n  dtplan calibrate all_reduce.log all_gather.log alltoall.log -o ours.json");
  command.callback([flags, &command] { print(run_calibration(*flags, command)); });
}

}  // namespace dtplan::app
