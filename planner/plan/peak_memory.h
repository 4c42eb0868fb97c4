#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// The most bytes that rank 0, which has the largest shard of everything, holds at once.
/// A stage is an op or an output, with the moves and views before it. A buffer lives from the stage that
/// makes it through the last stage that reads it or a view of it. An input that is read lives throughout, and
/// an output from its handing over.
int64_t peak_memory(const Plan& plan, const Program& program);

}  // namespace dtplan
