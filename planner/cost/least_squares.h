#pragma once

#include <functional>
#include <vector>

namespace dtplan {

using Residuals = std::function<std::vector<double>(const std::vector<double>&)>;

/// Moves the `free` entries of `point` downhill on the sum of the residuals' squares, by Levenberg and
/// Marquardt's method, and returns that sum. Meant for a few dozen entries, each of order 1.
double minimise_squares(const Residuals& residuals, const std::vector<int>& free, std::vector<double>& point);

}  // namespace dtplan
