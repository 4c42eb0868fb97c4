#pragma once

#include <vector>

#include "planner/ir/array.h"
#include "planner/plan/program.h"

namespace dtplan::runtime {

/// By output of an unsharded plan: how far rounding alone moves any of its elements.
///
/// This is Monte Carlo arithmetic (Parker, 1997). Sharding changes only how sums are ordered and rounded, so
/// the plan runs a few more times with every term of every sum off by a random part of the unit roundoff. A
/// result that cancels to nothing, as the gradient of attention's key bias does, then shows how large its
/// noise is, however many ops lie between the cancellation and the output. Comparisons, indices and roundings
/// to integers keep the results that they had undisturbed, since a jump is not noise.
std::vector<double> rounding_noise(const Program& program, const std::vector<Array>& inputs, uint64_t seed);

}  // namespace dtplan::runtime
