#pragma once

#include <vector>

#include "planner/ir/body.h"

namespace dtplan {

/// What an equation does with operands that are partial along one axis. The reduction can be put off past f
/// if f commutes with it: for a sum, if f(x1 + ... + xn) = f(x1) + ... + f(xn).
enum class Carry {
  no,             ///< They must be reduced first.
  as_is,          ///< The result is partial; the other operands stay replicated.
  with_identity,  ///< The result is partial, once the other data operands are made partial too.
};

/// `partial[i]` says whether operand i is partial under `reduction`. At least one is.
Carry carry_partial(const Body& body, const Equation& equation, const Reduction& reduction,
                    const std::vector<bool>& partial);

/// False for operands that choose among values (conditions and indices).
bool is_data_operand(const Equation& equation, int operand);

}  // namespace dtplan
