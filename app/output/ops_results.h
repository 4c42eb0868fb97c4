#pragma once

#include <string>
#include <vector>

/// What `ops` prints. Each ends in a newline.
namespace dtplan::app {

struct OperatorEntry {
  std::string name;
  bool runs_on_cpu;
  bool runs_on_gpu;  ///< With no step on the host.
};
std::string operators_text(const std::vector<OperatorEntry>& operators);
std::string operators_json(const std::vector<OperatorEntry>& operators);
std::string proved_json(int strategies);

}  // namespace dtplan::app
