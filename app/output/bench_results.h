#pragma once

#include <string>

#include "runtime/bench_report.h"

/// What `bench` prints.
namespace dtplan::app {

/// What nccl-tests calls the collective: "alltoall", "sendrecv" and so on.
std::string nccl_test_name(MoveKind kind);

/// As a log of nccl-tests.
std::string sweep_text(const BenchReport& report, const CollectiveSweep& sweep);
/// The sweeps, and then the rest as comments, so that a reader of such logs can take all of it.
std::string bench_text(const BenchReport& report);
std::string bench_json(const BenchReport& report);

}  // namespace dtplan::app
