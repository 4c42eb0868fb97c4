#pragma once

#include <string>

#include "planner/io/text/files.h"
#include "planner/io/text/json.h"
#include "planner/plan/program.h"
#include "runtime/run_report.h"

/// What a run on GPUs measured, beside what its plan predicted.
namespace dtplan::app {

/// The step, then tables by operator and by collective.
std::string gpu_times_text(const Program& program, const GpuMeasurement& measured);
/// With a row for each op and each collective.
io::Json gpu_times_json(const Program& program, const GpuMeasurement& measured);
/// The last step, and the predicted one, in the Trace Event format that Perfetto reads.
std::string timeline_text(const Program& program, const GpuMeasurement& measured);

/// What nccl-tests multiplies a collective's bytes a second by, so that it reads as the speed of a link.
double bus_factor(MoveKind kind, int ranks);

}  // namespace dtplan::app
