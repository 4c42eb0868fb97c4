#include "planner/ops/tracing/value.h"

#include <iterator>
#include <stdexcept>

namespace dtplan {
namespace {
thread_local Trace* current_trace = nullptr;
}  // namespace

Value::Value(double number) : Value(literal({number, 0}, DType::float64)) {}
Value::Value(bool flag) : Value(literal({0, flag ? 1 : 0}, DType::boolean)) {}
Value Value::integer_literal(int64_t number) { return literal({0, number}, DType::int64); }

Value Value::literal(prim::Constant constant, DType dtype) {
  Value value = emit(constant, {}, {{}, dtype});
  value.is_literal_ = true;
  return value;
}

Value Value::emit(Primitive primitive, const std::vector<Value>& operands, TensorType type) {
  check_shape(type.shape, false);
  std::deque<Equation>& equations = Trace::current().equations_;
  Equation& equation = equations.emplace_back(Equation{std::move(primitive), {}, std::move(type)});
  for (const Value& operand : operands) equation.operands.push_back(operand.id_);
  return Value(Id{count(equations) - 1});
}

const Equation& Value::equation() const { return Trace::current().equations_[id_]; }

int64_t Value::size(int64_t dim) const {
  const int wrapped = wrap_dim(dim, rank());
  return rank() == 0 ? 1 : shape()[wrapped];
}

Trace::Trace(const std::vector<TensorType>& input_types) : outer_(current_trace) {
  for (const TensorType& type : input_types)
    check_shape(type.shape);  // Nothing may throw once it is current.
  current_trace = this;
  for (const TensorType& type : input_types)
    inputs_.push_back(Value::emit(prim::Input{count(inputs_)}, {}, type));
}

Trace::~Trace() { current_trace = outer_; }

Trace& Trace::current() {
  if (current_trace == nullptr) throw std::logic_error("a Value was used outside any Trace");
  return *current_trace;
}

Body Trace::finish(const std::vector<Value>& results) {
  for (const Value& result : results) check_shape(result.shape());
  body_.equations.assign(std::make_move_iterator(equations_.begin()),
                         std::make_move_iterator(equations_.end()));
  for (const Value& result : results) body_.results.push_back(result.id());
  body_.prune(count(inputs_));
  return std::move(body_);
}

void Trace::keep_whole(Value value, int64_t dim) {
  if (value.rank() > 0) current().body_.whole_dims.push_back({value.id(), wrap_dim(dim, value.rank())});
}

void Trace::mark_causal_rows(Value value, int64_t dim) {
  current().body_.causal_rows = {value.id(), wrap_dim(dim, value.rank())};
}

std::vector<Value> Trace::values() {
  std::vector<Value> all;
  for (int id = 0; id < count(current().equations_); ++id) all.push_back(Value(Value::Id{id}));
  return all;
}

int Trace::next_draw() { return current().draws_++; }

}  // namespace dtplan
