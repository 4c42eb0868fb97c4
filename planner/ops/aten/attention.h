#pragma once

#include "planner/ops/aten/families.h"

namespace dtplan::aten {

/// Which keys a row sees, by position alone. Rows and keys both count from their first.
struct Band {
  bool is_causal = false;
  int64_t window = 0;  ///< A key is seen if it is fewer than this many places from the row. 0 is no limit.
  int64_t chunk = 0;   ///< A key is seen if it is in the row's block of this length. 0 is no limit.

  /// From the arguments of those names, where the call has them.
  static Band of(const Call& call);
  /// Tells the cost model what a fused kernel skips. The rows are the second last dim of `by_row`.
  void mark(Value by_row) const;
  /// The scores, with -inf outside the band.
  Value applied_to(Value scores) const;
};

/// Attention as a fused kernel runs it: split on batch, heads or query rows, never on keys or features.
/// Query heads are viewed as [key heads, group], which covers grouped-query attention and the plain kind.
class Attention {
 public:
  /// The tensors are [..., heads, rows, features].
  struct Operands {
    Value query, key, value;
    std::optional<Value> mask;
    Band band;
  };

  /// The call gives the rest: dropout, the scale, a soft cap, sinks and segments.
  Attention(const Call& call, const Operands& operands);
  /// For a call whose arguments have the names and the layout of scaled_dot_product_attention's.
  explicit Attention(const Call& call);

  /// The output and each row's log-sum-exp, which is 0 for a row that sees no key.
  std::pair<Value, Value> forward() const;

  struct Gradients {
    Value query, key, value, mask, sinks;  ///< The last two are absent() where there is no such operand.
  };
  Gradients backward(Value upstream, Value output, Value normalizer) const;
  /// The same, from the call's arguments.
  Gradients backward() const;

  /// What the backward kernel needs to draw the same dropout mask.
  Value dropout_key() const { return dropout_key_; }

 private:
  double scale() const;
  Value grouped(Value x) const;
  Value ungrouped(Value x) const;
  std::optional<Value> sinks() const;
  Value capped_scores() const;
  Value masked(Value scores) const;
  Value dropped(Value weights) const;

  const Call& call_;
  Value query_, key_, value_;
  std::optional<Value> mask_;
  Band band_;
  Value dropout_key_;
  int64_t group_;
};

}  // namespace dtplan::aten
