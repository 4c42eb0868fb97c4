#pragma once

#include <vector>

namespace dtplan::solver {

struct LinearSolution {
  std::vector<double> values;  ///< By variable.
  std::vector<double> duals;   ///< By row.
};

/// Maximises x[0] subject to x >= 0 and, for each row, row . x <= the row's last entry, which is not
/// negative. It is dense, for programs of a few dozen rows whose entries are near 1.
LinearSolution maximize_first(std::vector<std::vector<double>> rows);

}  // namespace dtplan::solver
