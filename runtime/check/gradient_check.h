#pragma once

#include "planner/plan/program.h"
#include "runtime/run_report.h"

namespace dtplan::runtime {

/// Checks each gradient g in the report by central finite differences of the unsharded loss L. Along a seeded
/// direction d, g . d must match (L(x + h d) - L(x - h d)) / 2h. The graph must be in float64. Adds a failure
/// for the first gradient that is off.
void check_gradients(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                     RunReport& report);

}  // namespace dtplan::runtime
