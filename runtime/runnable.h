#pragma once

#include "planner/plan/program.h"

namespace dtplan::runtime {

/// Throws, before anything is allocated, if the plan has an op that cannot be run or is too large for this
/// host.
void check_runnable(const Plan& plan, const Program& program);

/// Throws if the plan has an op that cannot be run.
void check_bodies(const Plan& plan);

}  // namespace dtplan::runtime
