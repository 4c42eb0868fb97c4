#pragma once

#include <string>
#include <vector>

#include "planner/explain/axis_roles.h"

namespace dtplan {

struct LayoutPhrase {
  std::string text;  ///< "FSDP over dp", "column-parallel q/k/v over tp", "4 micro-batches".
  std::optional<AxisRole> role{};
};

/// A plan's layout in the field's own words. Names only label the weights that a phrase is about.
std::vector<LayoutPhrase> layout_words(const AxisRoles& roles);

}  // namespace dtplan
