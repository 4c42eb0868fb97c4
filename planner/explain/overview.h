#pragma once

#include <string>
#include <vector>

#include "planner/explain/layout_words.h"

namespace dtplan {

/// Some collectives of one kind over the same axes, added up over the step. In a pipeline they are means over
/// its ranks.
struct CollectiveTotal {
  Move move;
  std::string of{};          ///< What they move; see PlanIndex::folded_label().
  TensorId example = kNone;  ///< The first of those tensors.
  int64_t calls = 0;
  int64_t bytes = 0;  ///< The mean that a rank receives.
  Nanoseconds time = 0, exposed = 0;
};

/// Like tensors that are held at the peak.
struct MemoryHolder {
  MemoryKind kind;
  std::string of;
  TensorId example;
  int64_t tensors = 0, bytes = 0;
};

/// What there is to say about a plan as a whole. Each list has the largest first.
struct Overview {
  std::vector<LayoutPhrase> layout;
  std::vector<CollectiveTotal> collectives;
  std::vector<MemoryHolder> at_peak;
  TensorId peak_tensor = kNone;  ///< What is being made at the peak.
};

Overview overview_of(const AxisRoles& roles);

}  // namespace dtplan
