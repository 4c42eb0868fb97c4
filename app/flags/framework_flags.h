#pragma once

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

#include "planner/cost/cluster.h"

namespace dtplan::app {

/// The flags that say what software the step is priced for.
class FrameworkFlags {
 public:
  std::vector<const CLI::Option*> add_to(CLI::App& command);
  /// A cluster that has no framework and no host times of its own gets those of what will run the plan.
  void apply(Cluster& cluster, bool is_for_pytorch) const;

 private:
  std::string name_, attention_, context_, dispatcher_, overlap_;
  bool uses_tf32_ = false, clips_gradients_ = false;
};

}  // namespace dtplan::app
