#pragma once

#include <concepts>
#include <deque>
#include <set>
#include <vector>

#include "planner/ir/body.h"

namespace dtplan {

/// A tensor inside the body that is being traced. Operations on values append equations to that body.
class Value {
 public:
  /// Numbers convert implicitly, and promote as Python's do: they never widen a tensor within its kind.
  Value(double number);
  Value(bool flag);
  template <std::integral Integer>
  Value(Integer number) : Value(integer_literal(static_cast<int64_t>(number))) {}

  /// Appends an equation, whose result `type` the caller has worked out.
  static Value emit(Primitive primitive, const std::vector<Value>& operands, TensorType type);

  int id() const { return id_; }
  bool is_literal() const { return is_literal_; }
  const Equation& equation() const;
  const TensorType& type() const { return equation().type; }
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }
  int rank() const { return type().rank(); }
  int64_t elements() const { return element_count(shape()); }
  /// `dim` may count from the end. A scalar has size 1 along dim 0.
  int64_t size(int64_t dim) const;

 private:
  struct Id {
    int value;
  };
  explicit Value(Id id) : id_(id.value) {}
  friend class Trace;
  static Value integer_literal(int64_t number);
  static Value literal(prim::Constant constant, DType dtype);

  int id_;
  bool is_literal_ = false;
};

/// Records a body by tracing, as JAX does: while it lives, each operation on a Value on this thread appends
/// an equation to it. Traces nest.
class Trace {
 public:
  explicit Trace(const std::vector<TensorType>& input_types);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  const std::vector<Value>& inputs() const { return inputs_; }
  Body finish(const std::vector<Value>& results);

  /// Says that the fused kernel cannot split this dim.
  static void keep_whole(Value value, int64_t dim);
  /// Says that the fused kernel skips the upper triangle of a problem with these rows.
  static void mark_causal_rows(Value value, int64_t dim);
  /// Says that the contractions are those of one fused attention kernel.
  static void mark_attention() { current().body_.is_attention = true; }
  /// Says that the fused attention kernel skips the keys outside a sliding window, or outside a row's chunk.
  static void mark_band(int64_t window, int64_t chunk) {
    current().body_.window = window;
    current().body_.chunk = chunk;
  }
  /// Says that only this share of the contractions' arithmetic is done.
  static void mark_sparse(double dense_share) { current().body_.dense_share = dense_share; }
  /// A number that no other draw of this body has.
  static int next_draw();
  /// Makes later draws repeat those of the node with this index.
  static void replay_draws_of(int64_t node) { current().replayed_node_ = node; }
  static std::optional<int64_t> replayed_node() { return current().replayed_node_; }

  /// Counts an op that a custom operator's body inlines. Returns the inlined ops plus the equations so far.
  static int64_t count_inlined_op() { return ++current().inlined_ops_ + count(current().equations_); }

  /// Every value so far, by id.
  static std::vector<Value> values();
  static void detach(Value value) { current().detached_.insert(value.id()); }
  static bool is_detached(Value value) { return current().detached_.contains(value.id()); }

 private:
  friend class Value;
  static Trace& current();

  Trace* outer_;
  /// A deque, so that references to a value's shape outlive later equations.
  std::deque<Equation> equations_;
  Body body_;
  std::vector<Value> inputs_;
  int draws_ = 0;
  int64_t inlined_ops_ = 0;
  std::optional<int64_t> replayed_node_;
  std::set<int> detached_;
};

}  // namespace dtplan
