#pragma once

#include <string>
#include <vector>

#include "planner/sharding/placement.h"

namespace dtplan {

/// Which rank holds which slice of a tensor. The mesh's last axis runs across, and the others down.
/// A mesh that is too large shows its first rows and columns, and the last.
struct RankGrid {
  struct Line {
    int rank;  ///< A cell's rank is its row's plus its column's.
    std::string label;
    bool follows_gap;
  };
  std::vector<Line> rows, columns;
  std::vector<std::string> slices;      ///< Each is distinct: "[0:512, :]".
  std::vector<std::vector<int>> cells;  ///< By row and column: an index into `slices`.
};

RankGrid rank_grid(const Shape& shape, const Placement& placement, const Mesh& mesh, int max_lines);

}  // namespace dtplan
