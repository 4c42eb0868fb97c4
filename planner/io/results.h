#pragma once

#include <string>

#include "planner/plan/program.h"
#include "planner/plan/run_report.h"

/// What `run`, `verify` and `ops` print. Each ends in a newline.
namespace dtplan::io {

std::string run_text(const Plan& plan, const Program& program, const RunReport& report);
std::string run_json(const Plan& plan, const Program& program, const RunReport& report);

std::string verified_text(const Plan& plan);
std::string verified_json(const Plan& plan);

struct OperatorEntry {
  std::string name;
  bool runs_on_cpu;
  bool runs_on_gpu;  ///< With no step on the host.
};
std::string operators_text(const std::vector<OperatorEntry>& operators);
std::string operators_json(const std::vector<OperatorEntry>& operators);
std::string proved_json(int strategies);

/// {"ok": false, "failures": [...]}
std::string rejection_json(const Rejection& rejection);

}  // namespace dtplan::io
