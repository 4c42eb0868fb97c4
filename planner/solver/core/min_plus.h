#pragma once

#include <string_view>
#include <vector>

#include "planner/solver/core/table.h"

namespace dtplan::solver {

/// out[j] = min over i of (weights[i] + table(i, j)). `out` has room for a padded row.
/// Every kernel gives the same bits, since it only adds and compares.
using MinPlus = void (*)(const double* weights, const Table& table, double* out);

struct MinPlusKernel {
  std::string_view name;
  MinPlus run;
};

/// The kernels that this CPU can run, fastest first. The last is portable.
const std::vector<MinPlusKernel>& min_plus_kernels();

/// Runs the fastest kernel.
void min_plus(const double* weights, const Table& table, double* out);

}  // namespace dtplan::solver
