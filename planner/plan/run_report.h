#pragma once

#include <string>
#include <vector>

#include "planner/base/units.h"
#include "planner/ir/array.h"

namespace dtplan {

/// What running a plan showed.
struct RunReport {
  std::vector<std::string> failures;  ///< Empty if the plan is proved.
  double max_abs_error = 0;
  double max_rel_error = 0;
  int64_t bytes_moved = 0;  ///< Counted as the summary's comm_bytes is.
  Nanoseconds sharded_time = 0;
  Nanoseconds unsharded_time = 0;
  int expected_outputs = 0;   ///< How many outputs had expected values to be held to.
  int checked_gradients = 0;  ///< Against finite differences.
  NamedArrays outputs;        ///< The sharded run's, put together.

  bool ok() const { return failures.empty(); }
};

}  // namespace dtplan
