#pragma once

#include <string>
#include <vector>

#include "planner/plan/plan.h"

namespace dtplan {

/// What an op or an input may be along any one mesh axis, and why it may be nothing else.
struct Legality {
  struct Ban {
    std::string what, why;
  };
  /// "S(1), S(0) -> P(sum)", over the operands that are read. Splits of only parts of dims are left out.
  std::vector<std::string> legal;
  std::vector<Ban> illegal;
};

Legality legality_of(const Operation& operation, const Mesh& mesh);
Legality legality_of_input(const Plan& plan, int input);

/// The schema's name for an operand: "mat2", or "tensors[1]".
std::string slot_name(const Operation& operation, int slot);
/// "result", or "result 1" if there are several.
std::string result_name(const Operation& operation, int result);

}  // namespace dtplan
