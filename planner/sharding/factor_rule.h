#pragma once

#include <optional>
#include <vector>

#include "planner/ir/body.h"

namespace dtplan {

/// An index that several operands share, like a letter of an einsum.
struct Factor {
  /// A split's period must divide this. It is less than the size where operands start at offsets.
  int64_t alignment = 0;
  /// Set if the result lacks the factor: splitting it leaves the result partial.
  std::optional<Reduction> reduction{};
  /// Whether splitting it makes the ranks exchange rows.
  bool routes = false;
};

/// Ties a dim to a factor: one step along the dim is `scale` steps along the factor.
struct DimLink {
  static constexpr int kWhole = -1;  ///< The dim cannot be split.
  int factor = kWhole;
  int64_t scale = 1;
};

/// The sharding rule of one equation, in the factor form of Shardy's OpShardingRule. A matmul is (m,k),(k,n)
/// -> (m,n), with k reduced. To split a factor, split every dim that is tied to it; if the result lacks the
/// factor, it comes out partial.
struct FactorRule {
  std::vector<Factor> factors;
  std::vector<std::vector<DimLink>> dims;  ///< For each operand, then for the result.
};

FactorRule factor_rule(const Body& body, const Equation& equation);

}  // namespace dtplan
