#include "app/output/check_reports.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "app/output/diff_results.h"
#include "app/output/text_table.h"
#include "planner/base/text.h"
#include "planner/io/text/escapes.h"
#include "planner/io/text/json.h"

namespace dtplan::app {
namespace {

std::string with_entities(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      result += letter == '<' ? "&lt;" : letter == '>' ? "&gt;" : "&amp;";
    } else if (special.find(letter) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      result += letter;
    }
  }
  return result;
}

/// For an element's text or a quoted attribute. Each line goes through printable().
std::string xml_text(std::string_view text) {
  std::string lines;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.size(), text.find('\n', start));
    lines += (start == 0 ? "" : "\n") + io::printable(text.substr(start, end - start));
    start = end + 1;
  }
  return with_entities(lines, "\"'");
}

/// On one line, in a paragraph or a table's cell.
std::string markdown_text(std::string_view text) {
  return with_entities(io::printable(text), "\\`*_[]|~$@#");
}

/// Likewise, in a fixed font.
std::string markdown_code(std::string_view text) {
  if (text.empty()) return "";
  // Renderers disagree on how a code span holds these, but all of them read entities in a <code>.
  if (text.find_first_of("`|\\<&") != std::string_view::npos)
    return "<code>" + markdown_text(text) + "</code>";
  return "`" + io::printable(text) + "`";
}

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
    text += label + " " + io::printable(verdict.baseline);
    if (verdict.diff && !deserves_details(verdict)) {
      text += fmt::format(": step {}, communicated {}, peak {}", figure(verdict, Metric::time),
                          figure(verdict, Metric::comm_bytes), figure(verdict, Metric::memory));
    }
    text += "\n";
    for (const std::string& line : remarks(results, verdict)) text += "  " + io::printable(line) + "\n";
    if (deserves_details(verdict)) text += "\n" + diff_text(*verdict.diff) + "\n";
  }
  return text + results.tally() + "\n";
}

std::string check_json(const CheckResults& results) {
  io::LineWriter out;
  out.add("ok", results.number_of(Verdict::Status::failed) + results.number_of(Verdict::Status::broken) == 0);
  io::Json tolerances = io::Json::object();
  for (const Metric metric : kMetrics)
    tolerances[std::string(kMetricNames[static_cast<int>(metric)])] = results.tolerances.percent(metric);
  out.add("tolerance_percent", tolerances);
  std::string list;
  for (const Verdict& verdict : results.verdicts) {
    io::LineWriter entry(2);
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

}  // namespace dtplan::app
