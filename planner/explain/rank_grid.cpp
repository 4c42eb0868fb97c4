#include "planner/explain/rank_grid.h"

#include <fmt/core.h>

#include <algorithm>

#include "planner/base/text.h"

namespace dtplan {
namespace {

/// The lines along axes [first, last], which are `stride` ranks apart.
std::vector<RankGrid::Line> lines_along(const Mesh& mesh, int first, int last, int stride, int most) {
  int size = 1;
  for (int axis = first; axis <= last; ++axis) size *= mesh.size(axis);
  std::vector<RankGrid::Line> lines;
  for (int place = 0; place < std::min(size, most); ++place) {
    const bool follows_gap = size > most && place == most - 1;
    const int rank = (follows_gap ? size - 1 : place) * stride;
    std::vector<std::string> parts;
    for (int axis = first; axis <= last; ++axis)
      parts.push_back(fmt::format("{}={}", mesh.axes()[axis].name, mesh.coordinate(rank, axis)));
    lines.push_back({rank, join(parts, ","), follows_gap});
  }
  return lines;
}

std::string runs_text(const std::vector<Run>& runs, int64_t size) {
  const auto text = [](const Run& run) { return fmt::format("{}:{}", run.begin, run.begin + run.size); };
  if (runs.empty()) return "0:0";
  if (runs.size() == 1) return runs[0].size == size ? ":" : text(runs[0]);
  return text(runs[0]) + "+" + text(runs[1]) + (runs.size() > 2 ? "+..." : "");
}

std::string slice_text(const Shape& shape, const Placement& placement, const Mesh& mesh, int rank) {
  if (!takes_part(placement, mesh, rank)) return "nothing";
  std::vector<std::string> dims;
  dims.reserve(shape.size());
  for (int dim = 0; dim < count(shape); ++dim)
    dims.push_back(runs_text(held_runs(shape, dim, placement, mesh, rank), shape[dim]));
  const bool is_partial = axes_of_kind(placement, AxisPlacement::partial) != 0;
  return fmt::format("{}[{}]", is_partial ? "part of " : "", join(dims, ", "));
}

}  // namespace

RankGrid rank_grid(const Shape& shape, const Placement& placement, const Mesh& mesh, int max_lines) {
  const int last = mesh.axis_count() - 1;
  RankGrid grid{lines_along(mesh, 0, last - 1, mesh.size(last), max_lines),
                lines_along(mesh, last, last, 1, max_lines),
                {},
                {}};
  for (const RankGrid::Line& row : grid.rows) {
    std::vector<int>& cells = grid.cells.emplace_back();
    for (const RankGrid::Line& column : grid.columns) {
      std::string slice = slice_text(shape, placement, mesh, row.rank + column.rank);
      cells.push_back(static_cast<int>(std::ranges::find(grid.slices, slice) - grid.slices.begin()));
      if (cells.back() == count(grid.slices)) grid.slices.push_back(std::move(slice));
    }
  }
  return grid;
}

}  // namespace dtplan
