#include "planner/ops/tracing/gradient.h"

#include <algorithm>
#include <numbers>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

namespace dtplan {
namespace {

using prim::Function;

[[noreturn]] void fail() {
  throw InputError("its gradient is not known; give the operator a backward body with --rules");
}

Value unary_gradient(Function function, Value x, Value y, Value g) {
  constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
  switch (function) {
    case Function::neg:
      return -g;
    case Function::abs:
      return g * sign(x);
    case Function::exp:
      return g * y;
    case Function::expm1:
      return g * (y + 1);
    case Function::log:
      return g / x;
    case Function::log1p:
      return g / (x + 1);
    case Function::sqrt:
      return g / (y * 2);
    case Function::sin:
      return g * apply(Function::cos, x);
    case Function::cos:
      return -g * apply(Function::sin, x);
    case Function::tan:
      return g * (y * y + 1);
    case Function::asin:
      return g / sqrt(1 - x * x);
    case Function::acos:
      return -g / sqrt(1 - x * x);
    case Function::atan:
      return g / (x * x + 1);
    case Function::sinh:
      return g * apply(Function::cosh, x);
    case Function::cosh:
      return g * apply(Function::sinh, x);
    case Function::tanh:
      return g * (1 - y * y);
    case Function::asinh:
      return g / sqrt(x * x + 1);
    case Function::acosh:
      return g / sqrt(x * x - 1);
    case Function::atanh:
      return g / (1 - x * x);
    case Function::erf:
      return g * exp(-x * x) * kErfSlope;
    case Function::erfc:
      return g * exp(-x * x) * -kErfSlope;
    case Function::lgamma:
      return g * apply(Function::digamma, x);
    case Function::digamma:
      return g * apply(Function::zeta, 2, x);
    default:
      fail();
  }
}

Value binary_gradient(Function function, bool first, Value a, Value b, Value y, Value g) {
  switch (function) {
    case Function::add:
      return g;
    case Function::sub:
      return first ? g : -g;
    case Function::mul:
      return g * (first ? b : a);
    case Function::div:
      return first ? g / b : -g * y / b;
    case Function::fmod:
      return first ? g : -g * apply(Function::trunc, a / b);
    case Function::pow:
      return g * (first ? where(equal(b, 0), 0, b * pow(a, b - 1)) : where(equal(a, 0), 0, y * log(a)));
    case Function::maximum:
    case Function::minimum:
      return where(equal(a, b), g * 0.5, where(equal(first ? a : b, y), g, 0));
    case Function::atan2:
      return g * (first ? b : -a) / (a * a + b * b);
    case Function::copysign:
      return g * (first ? sign(a) * sign(y) : cast(0, g.dtype()));
    default:
      fail();
  }
}

/// The gradient of one operand of one equation.
struct VectorJacobianProduct {
  Value result, g;
  std::vector<Value> operands;
  int wanted;

  Value x() const { return operands[wanted]; }
  std::vector<Value> indices(const std::vector<int>& addressing) const {
    return {operands.begin() + 1, operands.begin() + 1 + std::ranges::count(addressing, prim::kIndexed)};
  }

  Value operator()(const prim::Map& map) const {
    if (map.function == Function::where)
      return sum_to(wanted == 1 ? where(operands[0], g, 0) : where(operands[0], 0, g), x().shape());
    if (operands.size() == 1) return unary_gradient(map.function, x(), result, g);
    return sum_to(binary_gradient(map.function, wanted == 0, operands[0], operands[1], result, g),
                  x().shape());
  }
  Value operator()(const prim::Cast& /*cast*/) const { return cast(g, x().dtype()); }
  Value operator()(const prim::Reshape& /*reshape*/) const { return reshape(g, x().shape()); }
  Value operator()(const prim::Broadcast& /*broadcast*/) const { return sum_to(g, x().shape()); }
  Value operator()(const prim::Transpose& transposed) const {
    return permute(g, inverse_order(transposed.order));
  }

  Value operator()(const prim::Reduce& reduced) const {
    Shape kept = x().shape();
    for (const int dim : reduced.dims) kept[dim] = 1;
    const Dims dims(reduced.dims.begin(), reduced.dims.end());
    const Value spread = reshape(g, kept);
    const Value y = reshape(result, kept);
    if (reduced.reduction.kind == Reduction::sum) return broadcast_to(spread, x().shape());
    if (reduced.reduction.kind == Reduction::norm) {
      return spread * where(equal(x(), 0), 0, sign(x()) * pow(abs(x()) / y, reduced.reduction.order - 1));
    }
    const Value is_picked = equal(x(), reduced.reduction.kind == Reduction::product ? cast(0, y.dtype()) : y);
    const Value picked = sum(cast(is_picked, g.dtype()), dims, KeepDims::yes);
    if (reduced.reduction.kind != Reduction::product) return spread * where(is_picked, 1 / picked, 0);
    const Value of_others = reduce(where(is_picked, 1, x()), reduced.reduction, dims, KeepDims::yes);
    return spread * where(is_picked, where(equal(picked, 1), of_others, 0), y / x());
  }

  Value operator()(const prim::Scan& scanned) const {
    const auto from_the_end = [&](Value terms) {
      return flip(scan(flip(terms, scanned.dim), {Reduction::sum}, scanned.dim), scanned.dim);
    };
    if (scanned.reduction.kind == Reduction::sum) return from_the_end(g);
    if (scanned.reduction.kind == Reduction::product) {
      // Only the first zero has a gradient, and nothing after it has.
      const Value zeros = scan(cast(equal(x(), 0), DType::int64), {Reduction::sum}, scanned.dim);
      const Value is_first_zero = equal(zeros, 1) & equal(x(), 0);
      const Value without = scan(where(is_first_zero, 1, x()), scanned.reduction, scanned.dim);
      return where(equal(zeros, 0), from_the_end(g * result) / x(),
                   where(is_first_zero, from_the_end(g * without), 0));
    }
    const Value source = scan(where(equal(x(), result), iota_along(x().shape(), scanned.dim), 0),
                              {Reduction::max}, scanned.dim);
    return scatter_combined(x().shape(), addressing_along(x().rank(), scanned.dim), {source}, g,
                            {Reduction::sum});
  }

  Value operator()(const prim::Contract& contract) const {
    const prim::Contract transposed{contract.result, wanted == 0 ? contract.rhs : contract.lhs,
                                    wanted == 0 ? contract.lhs : contract.rhs};
    return Value::emit(transposed, {g, operands[1 - wanted]}, x().type());
  }

  Value operator()(const prim::Slice& sliced) const {
    return with_slice(full(x().shape(), 0, g.dtype()), sliced.dim, sliced.start, sliced.step, g);
  }

  Value operator()(const prim::Concat& joined) const {
    int64_t start = 0;
    for (int before = 0; before < wanted; ++before) start += operands[before].size(joined.dim);
    return slice(g, joined.dim, start, start + x().size(joined.dim));
  }

  Value operator()(const prim::Gather& looked_up) const {
    return scatter_combined(x().shape(), looked_up.addressing, indices(looked_up.addressing), g,
                            {Reduction::sum});
  }

  Value operator()(const prim::Scatter& written) const {
    if (written.combine && written.combine->kind != Reduction::sum) fail();
    const std::vector<Value> places = indices(written.addressing);
    if (wanted == 0) return gather(g, written.addressing, places, x().shape());
    return scatter(g, written.addressing, places, full(operands[0].shape(), 0, g.dtype()));
  }

  Value operator()(const prim::Route& route) const {
    return Value::emit(prim::Route{!route.combines}, {g, operands[1], operands[2]}, x().type());
  }

  Value operator()(const auto& /*other*/) const { fail(); }
};

bool is_flat(const Equation& equation) {
  const auto* map = equation.as<prim::Map>();
  return map != nullptr && map->function >= Function::floor && map->function <= Function::trunc;
}

}  // namespace

std::vector<Value> pull_back(const std::vector<Value>& outputs, const std::vector<Value>& cotangents,
                             const std::vector<Value>& inputs) {
  const std::vector<Value> forward = Trace::values();
  std::vector<bool> is_input(forward.size());
  for (const Value& input : inputs) is_input[input.id()] = true;
  std::vector<bool> varies = is_input;
  for (const Value& value : forward) {
    // Integers vary only in the adjoint of a function of integers.
    const bool can_vary =
        is_floating(value.dtype()) || (!inputs.empty() && value.dtype() == inputs[0].dtype());
    if (!can_vary || Trace::is_detached(value) || is_flat(value.equation())) continue;
    for (const int operand : value.equation().operands)
      varies[value.id()] = varies[value.id()] || varies[operand];
  }

  std::vector<std::optional<Value>> gradients(forward.size());
  const auto add = [&](Value to, Value gradient) {
    std::optional<Value>& total = gradients[to.id()];
    total = total ? *total + gradient : gradient;
  };
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (cotangents[index].shape() != outputs[index].shape()) {
      throw InputError("a gradient has shape {}, where {} is needed", to_string(cotangents[index].shape()),
                       to_string(outputs[index].shape()));
    }
    add(outputs[index], cast(cotangents[index], outputs[index].dtype()));
  }
  for (int id = count(forward) - 1; id >= 0; --id) {
    if (!gradients[id] || !varies[id] || is_input[id]) continue;
    VectorJacobianProduct vjp{forward[id], *gradients[id], {}, 0};
    for (const int operand : forward[id].equation().operands) vjp.operands.push_back(forward[operand]);
    for (; vjp.wanted < count(vjp.operands); ++vjp.wanted) {
      if (varies[vjp.x().id()]) add(vjp.x(), std::visit(vjp, forward[id].equation().primitive));
    }
  }
  std::vector<Value> result;
  for (const Value& input : inputs)
    result.push_back(gradients[input.id()].value_or(full(input.shape(), 0, input.dtype())));
  return result;
}

Value adjoint(const Shape& shape, Value cotangent, const std::function<Value(Value)>& linear) {
  const Value anywhere = full(shape, 0, cotangent.dtype());
  return pull_back({linear(anywhere)}, {cotangent}, {anywhere})[0];
}

Value detached(Value x) {
  const Value same = Value::emit(prim::Reshape{}, {x}, x.type());
  Trace::detach(same);
  return same;
}

}  // namespace dtplan
