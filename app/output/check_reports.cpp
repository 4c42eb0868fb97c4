#include "app/output/check_reports.h"

#include <algorithm>

#include "app/output/diff_json.h"
#include "app/output/diff_text.h"
#include "app/output/markup.h"
#include "planner/base/text.h"
#include "planner/io/text/json.h"
#include "planner/io/text/text_table.h"

namespace dtplan::io {
namespace {

using Status = Verdict::Status;

constexpr std::array<const char*, 3> kMetricWords = {"step time", "communicated bytes", "peak memory"};

bool is_bad(const Verdict& verdict) {
  return verdict.status == Status::failed || verdict.status == Status::broken;
}

/// "1.20 ms", or "1.20 ms (+3.00%)".
std::string figure(const Verdict& verdict, Metric metric) {
  if (!verdict.diff) return "";
  const int64_t before = amount_of(verdict.diff->before.summary, metric);
  const int64_t after = amount_of(verdict.diff->after.summary, metric);
  return format_amount(metric, after) + (before == after ? "" : " (" + format_growth(before, after) + ")");
}

/// A baseline that passed gets one line, whatever moved within its tolerances.
bool deserves_details(const Verdict& verdict) {
  return verdict.diff && (verdict.status == Status::failed ||
                          (verdict.status == Status::updated && !verdict.diff->changes.empty()));
}

/// The failures, and any note that is not one of them.
std::vector<std::string> remarks(const CheckResults& results, const Verdict& verdict) {
  std::vector<std::string> lines = results.failures(verdict);
  if (!verdict.note.empty() && std::ranges::count(lines, verdict.note) == 0) lines.push_back(verdict.note);
  return lines;
}

std::string markdown_table(const DiffTable& table, size_t first_code_column) {
  std::string text;
  for (const std::vector<std::string>& row : table.rows) {
    const bool is_heading = text.empty();
    for (size_t column = 0; column < row.size(); ++column) {
      const bool is_code = !is_heading && column >= first_code_column;
      text += "| " + (is_code ? markdown_code(row[column]) : markdown_text(row[column])) + " ";
    }
    text += "|\n";
    if (!is_heading) continue;
    for (const char side : table.alignment) text += side == '>' ? "| ---: " : "| --- ";
    text += "|\n";
  }
  return table.hidden == 0 ? text : fmt::format("{}\nand {} more\n", text, table.hidden);
}

std::string markdown_details(const CheckResults& results, const Verdict& verdict) {
  constexpr int kMaxRows = 20;
  constexpr size_t kWhatColumn = 4;
  std::string text = fmt::format("\n#### {}\n\n", markdown_code(verdict.baseline));
  for (const std::string& line : remarks(results, verdict)) text += "- " + markdown_text(line) + "\n";
  if (!verdict.diff) return text;
  for (const Cause& cause : causes_of(*verdict.diff)) {
    text += fmt::format("- {}: {}\n", cause.what,
                        cause.how.empty() ? "same" : "**moved**: " + markdown_text(cause.how));
  }
  text += "\n" + markdown_table(totals_table(*verdict.diff), SIZE_MAX);
  if (verdict.diff->changes.empty()) return text;
  return text + "\n" + markdown_table(changes_table(*verdict.diff, kMaxRows), kWhatColumn);
}

}  // namespace

std::string_view to_string(Status status) {
  constexpr std::array<std::string_view, 4> kNames = {"passed", "failed", "updated", "broken"};
  return kNames[static_cast<int>(status)];
}

int CheckResults::number_of(Status status) const {
  return static_cast<int>(std::ranges::count(verdicts, status, &Verdict::status));
}

std::string CheckResults::tally() const {
  std::vector<std::string> parts;
  for (const Status status : {Status::failed, Status::broken, Status::updated, Status::passed}) {
    if (number_of(status) > 0) parts.push_back(fmt::format("{} {}", number_of(status), to_string(status)));
  }
  return fmt::format("{} baseline{}: {}", verdicts.size(), verdicts.size() == 1 ? "" : "s",
                     join(parts, ", "));
}

std::vector<std::string> CheckResults::failures(const Verdict& verdict) const {
  if (!is_bad(verdict)) return {};
  if (!verdict.diff) return {verdict.note};
  std::vector<std::string> reasons;
  for (const Metric metric : verdict.grown) {
    reasons.push_back(fmt::format("{} grew from {} to {}, past the tolerance of {}%",
                                  kMetricWords[static_cast<int>(metric)],
                                  format_amount(metric, amount_of(verdict.diff->before.summary, metric)),
                                  figure(verdict, metric), tolerances.percent(metric)));
  }
  if (!verdict.has_new_fallback) return reasons;
  std::vector<std::string> operators;
  for (const Change& change : verdict.diff->changes) {
    if (change.is_new_fallback && std::ranges::count(operators, change.what) == 0)
      operators.push_back(change.what);
  }
  reasons.push_back(fmt::format("a fallback op appeared, which runs replicated for want of a rule{}{}",
                                operators.empty() ? "" : ": ", join(operators, ", ")));
  return reasons;
}

std::string check_text(const CheckResults& results, bool has_colour) {
  constexpr std::array<const char*, 4> kLabels = {"ok", "FAILED", "updated", "BROKEN"};
  std::string text;
  for (const Verdict& verdict : results.verdicts) {
    std::string label = fmt::format("{:7}", kLabels[static_cast<int>(verdict.status)]);
    if (has_colour) label = fmt::format("\033[1;{}m{}\033[0m", is_bad(verdict) ? 31 : 32, label);
    text += label + " " + printable(verdict.baseline);
    if (verdict.diff && !deserves_details(verdict)) {
      text += fmt::format(": step {}, communicated {}, peak {}", figure(verdict, Metric::time),
                          figure(verdict, Metric::comm_bytes), figure(verdict, Metric::memory));
    }
    text += "\n";
    for (const std::string& line : remarks(results, verdict)) text += "  " + printable(line) + "\n";
    if (deserves_details(verdict)) text += "\n" + diff_text(*verdict.diff) + "\n";
  }
  return text + results.tally() + "\n";
}

std::string check_json(const CheckResults& results) {
  LineWriter out;
  out.add("ok", results.number_of(Verdict::Status::failed) + results.number_of(Verdict::Status::broken) == 0);
  Json tolerances = Json::object();
  for (const Metric metric : kMetrics)
    tolerances[std::string(kMetricNames[static_cast<int>(metric)])] = results.tolerances.percent(metric);
  out.add("tolerance_percent", tolerances);
  std::string list;
  for (const Verdict& verdict : results.verdicts) {
    LineWriter entry(2);
    entry.add("baseline", verdict.baseline);
    entry.add("status", to_string(verdict.status));
    entry.add("failures", results.failures(verdict));
    if (!verdict.note.empty()) entry.add("note", verdict.note);
    if (verdict.diff) add_diff(entry, *verdict.diff);
    list += (list.empty() ? "\n    " : ",\n    ") + entry.finish();
  }
  out.add_text("baselines", "[" + list + "\n  ]");
  return out.finish() + "\n";
}

std::string check_junit(const CheckResults& results) {
  const std::string counts =
      fmt::format(R"(name="dtplan check" tests="{}" failures="{}" errors="{}")", results.verdicts.size(),
                  results.number_of(Status::failed), results.number_of(Status::broken));
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n", counts);
  for (const Verdict& verdict : results.verdicts) {
    text += fmt::format("    <testcase classname=\"dtplan\" name=\"{0}\" file=\"{0}\">\n",
                        xml_text(verdict.baseline));
    const std::string details = xml_text(verdict.diff ? diff_text(*verdict.diff) : verdict.note);
    if (is_bad(verdict)) {
      text += fmt::format("      <{0} message=\"{1}\">{2}</{0}>\n",
                          verdict.status == Status::failed ? "failure" : "error",
                          xml_text(join(results.failures(verdict), "; ")), details);
    } else {
      text += fmt::format("      <system-out>{}</system-out>\n", details);
    }
    text += "    </testcase>\n";
  }
  return text + "  </testsuite>\n</testsuites>\n";
}

std::string check_markdown(const CheckResults& results) {
  std::string text = fmt::format(
      "### dtplan check, {}\n\n| baseline | result | step time | communicated | peak memory |\n"
      "| --- | --- | ---: | ---: | ---: |\n",
      results.tally());
  for (const Verdict& verdict : results.verdicts) {
    text += fmt::format("| {0} | {1}{2}{1} |", markdown_code(verdict.baseline), is_bad(verdict) ? "**" : "",
                        to_string(verdict.status));
    for (const Metric metric : kMetrics)
      text += fmt::format(" {0}{1}{0} |", std::ranges::count(verdict.grown, metric) > 0 ? "**" : "",
                          figure(verdict, metric));
    text += "\n";
  }
  for (const Verdict& verdict : results.verdicts) {
    if (is_bad(verdict) || deserves_details(verdict)) text += markdown_details(results, verdict);
  }
  return text;
}

}  // namespace dtplan::io
