#pragma once

#include "planner/plan/program.h"

namespace dtplan::runtime {

/// An estimate, on the safe side, of the host memory that all the program's ranks take together.
double host_bytes_to_run(const Plan& plan, const Program& program);

/// What this process can still use, within any container or address-space limit.
double available_host_bytes();

}  // namespace dtplan::runtime
