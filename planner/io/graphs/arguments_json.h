#pragma once

#include <functional>
#include <vector>

#include "planner/io/text/json.h"
#include "planner/ir/attribute.h"

namespace dtplan::io {

/// The arguments under an op's "inputs" and "attrs". `slot_of` gives the index for a tensor's name.
std::vector<Argument> arguments_of(const Field& op, const std::function<int(const Field&)>& slot_of);

/// Those under "attrs" alone.
std::vector<Argument> attributes_of(const Field& owner);

}  // namespace dtplan::io
