#pragma once

#include "planner/plan/program.h"
#include "runtime/run_report.h"

namespace dtplan::runtime {

/// Holds each gradient in the report to central differences of the unsharded loss, along seeded directions.
/// The graph must be in float64. Adds a failure for the first that is off.
void check_gradients(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                     RunReport& report);

}  // namespace dtplan::runtime
