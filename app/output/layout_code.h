#pragma once

#include <string>

#include "planner/explain/axis_roles.h"

/// A plan's weights' layout as a Python module. What it cannot say is named in a comment, and in a warning.
namespace dtplan::app {

/// A plan for PyTorch's parallelize_module(), and each weight's DTensor placements.
std::string torch_tp_code(const AxisRoles& roles);
/// A PartitionSpec for each weight and input.
std::string jax_code(const AxisRoles& roles);

}  // namespace dtplan::app
