#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Makes a Ring wherever the framework allows one and it is faster, and puts its commands next to each other.
/// Each matmul or attention op is tried with the all-gathers that lead to it and the later matmuls that read
/// them, and with the reduce-scatter that it leads to and the other matmuls that are added into that. Returns
/// whether it made any. The program must be added up afterwards.
bool form_rings(const CostModel& costs, Program& program);

}  // namespace dtplan
