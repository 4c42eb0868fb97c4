#pragma once

#include <string>

#include "planner/plan/program.h"
#include "runtime/run_report.h"

/// What `run` and `verify` print. Each ends in a newline.
namespace dtplan::app {

std::string run_text(const Plan& plan, const Program& program, const RunReport& report);
std::string run_json(const Plan& plan, const Program& program, const RunReport& report);

std::string verified_text(const Plan& plan);
std::string verified_json(const Plan& plan);

/// {"ok": false, "failures": [...]}
std::string rejection_json(const Rejection& rejection);

}  // namespace dtplan::app
