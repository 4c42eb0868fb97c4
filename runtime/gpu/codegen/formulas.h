#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/ir/body.h"

/// Scalar operations as source text, in the terms of kernels/fused/elements.h.
namespace dtplan::runtime::gpu {

std::string_view type_name(DType dtype);
std::string constant_text(const prim::Constant& constant, DType dtype);
std::string cast_text(const std::string& element, DType from, DType to);

/// `dtype` is that of the last operand. The text is an element of the result's dtype.
std::string map_text(prim::Function function, DType dtype, const std::vector<std::string>& elements);
/// Whether that text needs kernels/special.h.
bool is_special(prim::Function function);

/// Whether the equation has no GPU kernel, so that its operands go to the host and its result comes back.
bool needs_host(const Equation& equation);

}  // namespace dtplan::runtime::gpu
