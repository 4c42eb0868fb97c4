#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/explain/axis_roles.h"
#include "planner/explain/legality.h"
#include "planner/explain/runners_up.h"

namespace dtplan {

/// Why a tensor, and the op that makes it, are placed as they are.
struct Explanation {
  enum class Kind : uint8_t { input, op, view, unused };
  struct Operand {
    std::string name;  ///< In the operator's schema.
    TensorId tensor;
    Placement placement;
    bool is_result;
  };

  std::vector<TensorId> alike;  ///< The subject, then its likes in other layers.
  Kind kind = Kind::unused;
  std::vector<AxisRole> roles{};    ///< By axis.
  std::vector<Operand> operands{};  ///< Those that are read, then the results. An input is its own result.
  /// Commands: the moves that bring the operands, those of the results, and the ops that read the subject.
  std::vector<int> moves_before{}, moves_after{}, readers{};
  Legality legality{};
  std::optional<RunnersUp> runners_up{};

  TensorId subject() const { return alike[0]; }
  /// The subject's, as it is made or stored. Not for one that is unused.
  const Placement& placement() const;
};

/// One for each group of like tensors.
std::vector<Explanation> explain(const AxisRoles& roles, const std::vector<std::vector<TensorId>>& groups,
                                 const ExplainOptions& options);

/// What a tensor's op and its moves take in a step.
struct SubjectTime {
  Nanoseconds compute = 0, comm = 0, exposed = 0;
};
SubjectTime time_of(const PlanIndex& index, TensorId tensor);

}  // namespace dtplan
