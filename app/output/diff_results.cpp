#include "app/output/diff_results.h"

#include <map>

#include "planner/base/text.h"
#include "planner/explain/layer_names.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/plans/plan_json.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {
namespace {

std::string signed_amount(Metric metric, int64_t amount) {
  return amount == 0 ? "" : (amount > 0 ? "+" : "-") + format_amount(metric, std::abs(amount));
}

std::string graph_edits(const PlanDiff::GraphEdits& edits) {
  std::vector<std::string> parts;
  const auto add = [&](int number, const char* noun, const char* what) {
    if (number > 0) parts.push_back(fmt::format("{} {}{} {}", number, noun, number == 1 ? "" : "s", what));
  };
  add(edits.added_ops, "op", "added");
  add(edits.removed_ops, "op", "removed");
  add(edits.retyped_tensors, "tensor", "of another shape or dtype");
  add(edits.changed_pins, "pin", "changed");
  return parts.empty() && edits.any ? "other inputs, outputs, operands or arguments" : join(parts, ", ");
}

std::string cluster_edits(const Cluster& before, const Cluster& after) {
  if (before == after) return "";
  if (before.name != after.name) return before.name + " -> " + after.name;
  constexpr size_t kMaxFigures = 4;
  const io::Json olds = io::to_json(before).flatten();
  const io::Json news = io::to_json(after).flatten();
  std::vector<std::string> parts;
  for (const auto& [pointer, value] : news.items()) {
    const io::Json was = olds.value(pointer, io::Json());
    if (was != value)
      parts.push_back(fmt::format("{} {} -> {}", pointer.substr(1), io::compact(was), io::compact(value)));
  }
  if (parts.empty() || parts.size() > kMaxFigures) {
    Cluster same = after;
    same.framework = before.framework;
    return same == before ? "the framework's settings" : fmt::format("the figures of {}", after.name);
  }
  return join(parts, ", ");
}

std::string cost_model_edits(const PlanDiff& diff) {
  if (!diff.cost_model_moved) return "";
  for (const PlanDiff::Side* side : {&diff.before, &diff.after}) {
    std::vector<std::string> parts;
    const auto add = [&](Metric metric, int64_t Summary::*figure, const char* noun) {
      if (side->summary.*figure == side->priced_now.*figure) return;
      parts.push_back(fmt::format("{} {} -> {}", noun, format_amount(metric, side->summary.*figure),
                                  format_amount(metric, side->priced_now.*figure)));
    };
    add(Metric::time, &Summary::step_time, "step time");
    add(Metric::comm_bytes, &Summary::comm_bytes, "communicated");
    add(Metric::memory, &Summary::peak_memory_bytes, "peak memory");
    if (!parts.empty())
      return fmt::format("the {} plan, priced again: {}", side == &diff.before ? "old" : "new",
                         join(parts, ", "));
  }
  return "the same steps have other prices";
}

std::string option_edits(const PlanDiff::Side& before, const PlanDiff::Side& after) {
  std::vector<std::string> parts;
  const auto add = [&](const char* noun, const auto& words) {
    if (words(before) != words(after))
      parts.push_back(fmt::format("{} {} -> {}", noun, words(before), words(after)));
  };
  add("mesh", [](const auto& side) { return to_string(side.mesh); });
  add("strategy", [](const auto& side) { return side.strategy; });
  const auto is_default = [](const PlanDiff::Side& side) {
    return side.fits_gpu || side.memory_limit == side.cluster.gpu.memory_bytes;
  };
  if (!is_default(before) || !is_default(after))
    add("memory limit",
        [](const auto& side) { return side.memory_limit ? format_bytes(*side.memory_limit) : "none"; });
  add("recipe", [](const auto& side) { return "(" + describe(side.recipe) + ")"; });
  return join(parts, ", ");
}

/// The same change in several layers. Whatever only has a new price goes with all others of its kind.
struct Fold {
  Change sum;
  int members = 1;
  std::string where;
};

std::vector<Fold> folded(const std::vector<Change>& changes) {
  std::vector<Fold> folds;
  std::map<std::vector<std::string>, size_t> places;
  for (const Change& change : changes) {
    const bool is_repriced = change.kind == Change::Kind::repriced;
    const std::string where =
        is_repriced ? "" : fold_numbers(change.module.empty() ? change.name : change.module, '.');
    const auto [place, is_new] =
        places.try_emplace(is_repriced ? std::vector{change.what}
                                       : std::vector{change.what, where, change.before, change.after,
                                                     std::string(to_string(change.kind))},
                           folds.size());
    if (is_new) {
      folds.push_back({change, 1, where});
      continue;
    }
    Fold& fold = folds[place->second];
    ++fold.members;
    fold.sum.time = checked_add(fold.sum.time, change.time);
    fold.sum.comm_bytes = checked_add(fold.sum.comm_bytes, change.comm_bytes);
    fold.sum.memory_bytes = checked_add(fold.sum.memory_bytes, change.memory_bytes);
  }
  return folds;
}

std::vector<std::string> row_of(const Fold& fold) {
  const Change& change = fold.sum;
  std::string where = change.name;
  if (fold.members > 1) where += fmt::format(" and {} more", fold.members - 1);
  if (!change.module.empty() && !fold.where.empty())
    where += " in " + (fold.members > 1 ? fold.where : change.module);
  std::string placements = change.kind == Change::Kind::removed ? change.before : change.after;
  if (change.kind == Change::Kind::changed) placements += fmt::format("  (was {})", change.before);
  if (change.kind == Change::Kind::repriced && fold.members > 1) placements.clear();
  return {signed_amount(Metric::time, change.time),
          signed_amount(Metric::comm_bytes, change.comm_bytes),
          signed_amount(Metric::memory, change.memory_bytes),
          std::string(to_string(change.kind)),
          change.what + (change.is_new_fallback ? " (fallback)" : ""),
          where,
          placements};
}

}  // namespace

std::string_view to_string(Change::Kind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"added", "removed", "changed", "repriced"};
  return kNames[static_cast<int>(kind)];
}

std::string format_amount(Metric metric, int64_t amount) {
  constexpr Nanoseconds kMinInMicroseconds = 100;
  if (metric != Metric::time) return format_bytes(amount);
  return amount > 0 && amount < kMinInMicroseconds ? fmt::format("{} ns", amount) : format_time(amount);
}

std::string format_growth(int64_t before, int64_t after) {
  if (before == after) return "same";
  if (before == 0) return "new";
  return fmt::format("{:+.2f}%", 100 * (static_cast<double>(after) / static_cast<double>(before) - 1));
}

std::vector<Cause> causes_of(const PlanDiff& diff) {
  return {{"graph", graph_edits(diff.graph)},
          {"cluster", cluster_edits(diff.before.cluster, diff.after.cluster)},
          {"cost model", cost_model_edits(diff)},
          {"options", option_edits(diff.before, diff.after)}};
}

DiffTable totals_table(const PlanDiff& diff) {
  const Summary& before = diff.before.summary;
  const Summary& after = diff.after.summary;
  DiffTable table{"<>>>", {{"", "before", "after", "change"}}};
  const auto add = [&](const std::string& name, Metric metric, int64_t was, int64_t is) {
    table.rows.push_back(
        {name, format_amount(metric, was), format_amount(metric, is), format_growth(was, is)});
  };
  const auto add_count = [&](const char* name, int64_t was, int64_t is) {
    table.rows.push_back({name, std::to_string(was), std::to_string(is),
                          was == is ? "same" : fmt::format("{:+}", checked_add(is, -was))});
  };
  add("step time", Metric::time, before.step_time, after.step_time);
  if (before.bubble != 0 || after.bubble != 0) add("  bubble", Metric::time, before.bubble, after.bubble);
  add("communicated", Metric::comm_bytes, before.comm_bytes, after.comm_bytes);
  add("peak memory", Metric::memory, before.peak_memory_bytes, after.peak_memory_bytes);
  for (size_t kind = 0; kind < kMemoryKindNames.size(); ++kind) {
    if (before.memory[kind] != after.memory[kind])
      add(fmt::format("  {}", kMemoryKindNames[kind]), Metric::memory, before.memory[kind],
          after.memory[kind]);
  }
  add_count("collectives", before.collectives, after.collectives);
  if (before.fallback_ops != 0 || after.fallback_ops != 0)
    add_count("fallback ops", before.fallback_ops, after.fallback_ops);
  return table;
}

DiffTable changes_table(const PlanDiff& diff, int max_rows) {
  std::vector<Fold> folds = folded(diff.changes);
  std::ranges::stable_sort(folds, [&](const Fold& a, const Fold& b) { return diff.is_larger(a.sum, b.sum); });
  DiffTable table{">>><<<<", {{"time", "bytes", "memory", "", "what", "where", "placements"}}};
  int repriced = 0;
  for (const Fold& fold : folds) {
    // A new cluster reprices every operator, so such rows get only a quarter of the table.
    constexpr int kShareOfRepriced = 4;
    const bool is_repriced = fold.sum.kind == Change::Kind::repriced;
    const bool has_room =
        count(table.rows) <= max_rows && (!is_repriced || repriced++ <= max_rows / kShareOfRepriced);
    if (has_room || fold.sum.is_new_fallback) {
      table.rows.push_back(row_of(fold));
    } else {
      ++table.hidden;
    }
  }
  return table;
}

std::string diff_text(const PlanDiff& diff, int max_rows) {
  const DiffTable totals = totals_table(diff);
  Rows causes;
  for (const Cause& cause : causes_of(diff))
    causes.push_back({cause.what, cause.how.empty() ? "same" : "moved: " + cause.how});
  std::string text = format_table(totals.alignment, totals.rows) + "\n" + format_table("<<", causes);
  if (diff.changes.empty()) return text;
  const DiffTable changes = changes_table(diff, max_rows);
  text += "\n" + format_table(changes.alignment, changes.rows);
  return changes.hidden == 0 ? text : fmt::format("{}and {} more\n", text, changes.hidden);
}

namespace {

io::Json change_to_json(const Change& change) {
  constexpr std::array<const char*, 4> kSubjects = {"input", "op", "move", "output"};
  return {{"change", to_string(change.kind)},
          {"subject", kSubjects[static_cast<int>(change.subject)]},
          {"what", change.what},
          {"name", change.name},
          {"module", change.module},
          {"before", change.before},
          {"after", change.after},
          {"time_us", to_microseconds(change.time)},
          {"comm_bytes", change.comm_bytes},
          {"memory_bytes", change.memory_bytes},
          {"new_fallback", change.is_new_fallback}};
}

}  // namespace

void add_diff(io::LineWriter& out, const PlanDiff& diff) {
  out.add("before", io::to_json(diff.before.summary));
  out.add("after", io::to_json(diff.after.summary));
  io::Json moved = io::Json::object();
  for (Cause& cause : causes_of(diff)) {
    std::ranges::replace(cause.what, ' ', '_');
    if (!cause.how.empty()) moved[cause.what] = cause.how;
  }
  out.add("moved", moved);
  out.add_list("changes", count(diff.changes), 1,
               [&](int index) { return change_to_json(diff.changes[index]); });
}

std::string diff_json(const PlanDiff& diff) {
  io::LineWriter out;
  add_diff(out, diff);
  return out.finish() + "\n";
}

}  // namespace dtplan::app
