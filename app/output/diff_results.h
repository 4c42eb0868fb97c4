#pragma once

#include <string>
#include <vector>

#include "app/output/text_table.h"
#include "planner/compare/plan_diff.h"
#include "planner/io/text/json.h"

namespace dtplan::app {

/// The totals, what moved, and the largest changes with like layers folded into one line.
std::string diff_text(const PlanDiff& diff, int max_rows = 25);

/// The tables of that text, for other forms to lay out. The first row of each is its heading.
struct DiffTable {
  std::string alignment;  ///< As for format_table().
  Rows rows;
  int hidden = 0;  ///< Rows that were left off.
};
DiffTable totals_table(const PlanDiff& diff);
DiffTable changes_table(const PlanDiff& diff, int max_rows);

/// One of the things that a plan depends on. `how` is empty if it did not move.
struct Cause {
  std::string what, how;
};
/// The graph, the cluster, the cost model and the options, in that order.
std::vector<Cause> causes_of(const PlanDiff& diff);

using dtplan::to_string;
std::string_view to_string(Change::Kind kind);
std::string format_amount(Metric metric, int64_t amount);
/// "+12.5%"
std::string format_growth(int64_t before, int64_t after);

/// What `diff --json` prints, with every change and none folded.
std::string diff_json(const PlanDiff& diff);
/// The same members, for an object that has others too.
void add_diff(io::LineWriter& out, const PlanDiff& diff);

}  // namespace dtplan::app
