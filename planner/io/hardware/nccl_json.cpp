#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/hardware/nccl_log.h"

namespace dtplan::io {
namespace {

int count_in(const Field& field, int least) {
  const int64_t number = field.integer();
  if (number < least || number > limits::kRanks) field.fail("{} is out of range", number);
  return static_cast<int>(number);
}

/// nccl-tests writes a NaN as text.
double figure_in(const Field& field) { return field.json().is_string() ? 0 : field.real(); }

/// Each process is listed by its first rank alone.
void read_ranks(const Field& config, NcclTable& table) {
  table.gpus_per_thread = count_in(config["ngpus"], 1);
  const int64_t each = int64_t{count_in(config["nthreads"], 1)} * table.gpus_per_thread;
  const std::vector<Field> processes = config["devices"].items();
  if (each * std::ssize(processes) > limits::kRanks)
    config.fail("it has more than {} ranks, the limit", limits::kRanks);
  for (const Field& process : processes) {
    const int first = count_in(process["rank"], 0);
    for (int gpu = 0; gpu < each; ++gpu) {
      table.ranks[first + gpu] = {
          process.find("group") ? static_cast<int>(process["group"].integer()) : 0,
          process["hostname"].text(),
          fmt::format("{} {}", process["device"].integer() + gpu, process.text_or("device_hex", "")),
          std::string(trim(process.text_or("device_info", "")))};
    }
  }
}

void read_row(const Field& result, NcclTable& table) {
  const std::optional<Field> out_of_place = result.find("out_of_place");
  const std::optional<Field> in_place = result.find("in_place");
  if (!out_of_place && !in_place) return;  // The test failed before it had timed this size.
  for (const std::optional<Field>& part : {out_of_place, in_place}) {
    const std::optional<Field> wrong = part ? part->find("nwrong") : std::nullopt;
    if (wrong && wrong->json() != 0 && table.wrong_values.empty())
      table.wrong_values = fmt::format("{} is {}", wrong->path(), compact(wrong->json()));
  }
  const Field& timed = out_of_place ? *out_of_place : *in_place;
  table.shows_host_time = timed.find("cpu_time").has_value();
  NcclTable::Row row;
  row.bytes = result["size"].integer();
  row.elements = result["count"].integer();
  row.width = nccl_type_width(result["type"].text());
  if (row.width == 0) result["type"].fail("'{}' is not a type of NCCL's", result["type"].text());
  row.redop = trim(result.text_or("redop", ""));
  if (const auto root = result.find("root"))
    row.root = root->json().is_string() ? parse_integer(trim(root->text())).value_or(-1) : root->integer();
  row.microseconds = figure_in(timed[table.shows_host_time ? "cpu_time" : "time"]);
  row.algorithm_gb_per_s = figure_in(timed["alg_bw"]);
  row.bus_gb_per_s = figure_in(timed["bus_bw"]);
  row.is_checked = timed.find("nwrong").has_value();
  row.checks_only_out_of_place = row.is_checked && in_place && !in_place->find("nwrong");
  if (row.bytes < 0 || row.elements < 0) result.fail("its size and count must not be negative");
  if (row.microseconds > 0) table.rows.push_back(std::move(row));
}

}  // namespace

NcclTable nccl_table_from_json(const Field& report) {
  NcclTable table;
  table.has_redop_column = true;
  if (const auto arguments = report.find("args"); arguments && !arguments->items().empty())
    table.collective = nccl_test_in(arguments->items()[0].text());
  read_ranks(report["config"], table);
  for (const Field& result : report["results"].items()) read_row(result, table);
  const std::optional<Field> verdict = report.find("out_of_bounds");
  if (verdict && (*verdict)["count"].integer() != 0 && table.wrong_values.empty())
    table.wrong_values = fmt::format("out_of_bounds.count is {}", (*verdict)["count"].integer());
  return table;
}

}  // namespace dtplan::io
