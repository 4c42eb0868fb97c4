#pragma once

#include <optional>
#include <vector>

#include "planner/sharding/factor_rule.h"
#include "planner/sharding/placement.h"

namespace dtplan {

/// One way to spread a body along one mesh axis.
struct Split {
  struct Entry {
    AxisPlacement made;            ///< How the equation's result comes out.
    bool reduced_at_once = false;  ///< It is partial, and all-reduced before anything reads it.
    bool fills_operands = false;   ///< Its replicated data operands are first made partial, as it is.
    int64_t routed_blocks = 0;     ///< If it is a Route that is split along its blocks, how many it has.

    AxisPlacement held() const { return reduced_at_once ? AxisPlacement{} : made; }
    bool operator==(const Entry&) const = default;
  };
  std::vector<Entry> values;

  bool communicates() const;
  bool operator==(const Split&) const = default;
};

/// A placement that one value of a body must have.
struct Demand {
  int value;
  AxisPlacement placement;
};

/// Derives an operator's splits from the rules of its primitives, so that no operator has a rule of its own.
///
/// This is sharding propagation, as in GSPMD and Shardy, along one mesh axis. A worklist carries each
/// demanded shard forwards and backwards through the factor rules, and fails at the first conflict. A second
/// pass, in program order, carries partials through the equations that are linear in them (see linearity.h).
/// Where one is not, the partial is all-reduced where it was made, and the pass resumes from there.
class Splitter {
 public:
  /// `body` must outlive the splitter.
  explicit Splitter(const Body& body);
  const Body& body() const { return *body_; }

  /// The split that meets `demands` (shards of any values, partial inputs) and shards nothing else that it
  /// need not. Nothing if some primitive forbids it, or if an input would have to be reduced first.
  std::optional<Split> split(const std::vector<Demand>& demands) const;

 private:
  struct Touch {
    int equation;
    int operand;  ///< An index into the rule's dims, so the last is the equation's own result.
  };
  class Flood;
  bool carry_partials(const std::vector<int>& split_factors, Split& split) const;

  const Body* body_;
  std::vector<FactorRule> rules_;
  std::vector<std::vector<Touch>> touches_;  ///< By value: the rules that mention it.
};

}  // namespace dtplan
