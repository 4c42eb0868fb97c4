#pragma once

#include <string_view>
#include <vector>

#include "planner/base/limits.h"

/// The notation that einsum equations and custom rules share.
namespace dtplan {

/// A letter is its own code. The dims of "..." count down from kEllipsisEnd, so that they align on the right.
using Labels = std::vector<int>;
constexpr int kEllipsisEnd = limits::kTensorRank;

int letter_count(std::string_view text);
/// A label for each dim of one operand's subscripts, such as "...mk".
Labels parse_labels(std::string_view text, int ellipsis_dims);

}  // namespace dtplan
