#include "planner/sharding/linearity.h"

#include <algorithm>
#include <array>

#include "planner/base/overloaded.h"

namespace dtplan {
namespace {

using prim::Function;

Carry carry_if(bool holds, Carry carry = Carry::as_is) { return holds ? carry : Carry::no; }

bool is_extreme(const Reduction& reduction) {
  return reduction.kind == Reduction::max || reduction.kind == Reduction::min;
}

bool is_non_decreasing(Function function) {
  using enum Function;
  return std::ranges::count(std::array{floor, ceil, round, trunc, exp, expm1, atan, sinh, tanh, asinh, erf},
                            function) > 0;
}

Carry carry_through_map(Function function, DType dtype, const Reduction& reduction,
                        const std::vector<bool>& partial) {
  const bool alone = std::ranges::count(partial, true) == 1;
  if (function == Function::where) return Carry::with_identity;
  if (reduction.is_linear()) {
    if (dtype == DType::boolean) return Carry::no;
    if (function == Function::add || function == Function::sub || function == Function::neg)
      return Carry::with_identity;
    if (function == Function::mul) return carry_if(alone);
    return carry_if(function == Function::div && is_floating(dtype) && !partial[1]);
  }
  if (reduction.kind == Reduction::product) return carry_if(function == Function::mul, Carry::with_identity);
  if (!is_extreme(reduction)) return Carry::no;
  if (function == Function::maximum || function == Function::minimum) {
    return carry_if(alone || (function == Function::maximum) == (reduction.kind == Reduction::max));
  }
  // Integers are left out because they wrap around.
  const bool shifts = alone && (function == Function::add || (function == Function::sub && partial[0]));
  return carry_if(is_floating(dtype) && (shifts || is_non_decreasing(function)));
}

Carry carry_through_cast(DType from, DType to, const Reduction& reduction) {
  if (is_float8(to) && from != to) return Carry::no;  // Each part would be rounded far too coarsely.
  if (from == to || (is_floating(from) && is_floating(to))) return Carry::as_is;
  if (is_extreme(reduction)) return carry_if(promote(from, to) == to);
  // Parts of a narrower integer may have wrapped around, which only that type undoes.
  return carry_if(from == DType::int64 && is_floating(to) && !is_half(to));
}

}  // namespace

bool is_data_operand(const Equation& equation, int operand) {
  if (const auto* map = equation.as<prim::Map>()) return map->function != Function::where || operand > 0;
  if (const auto* scatter = equation.as<prim::Scatter>()) {
    return operand == 0 || (!scatter->combine && operand + 1 == count(equation.operands));
  }
  return (equation.as<prim::Gather>() == nullptr && equation.as<prim::Route>() == nullptr) || operand == 0;
}

Carry carry_partial(const Body& body, const Equation& equation, const Reduction& reduction,
                    const std::vector<bool>& partial) {
  for (int operand = 0; operand < count(partial); ++operand) {
    const bool is_data = is_data_operand(equation, operand);
    if (partial[operand] && !is_data) return Carry::no;
    // A replicated operand may be negative, which no norm is.
    if (!partial[operand] && is_data && reduction.kind == Reduction::norm) return Carry::no;
  }
  const DType dtype = equation.type.dtype;
  return std::visit(
      Overloaded{
          [&](const prim::Map& map) { return carry_through_map(map.function, dtype, reduction, partial); },
          [&](const prim::Cast&) {
            return carry_through_cast(body.equations[equation.operands[0]].type.dtype, dtype, reduction);
          },
          [&](const prim::Reduce& reduce) { return carry_if(reduce.reduction.commutes_with(reduction)); },
          [&](const prim::Scan& scan) { return carry_if(scan.reduction.commutes_with(reduction)); },
          [&](const prim::Contract&) { return carry_if(reduction.is_linear() && partial[0] != partial[1]); },
          [&](const prim::Scatter& scatter) {
            return carry_if(!scatter.combine || scatter.combine->commutes_with(reduction),
                            Carry::with_identity);
          },
          [&](const prim::Linalg& linalg) {
            return carry_if(reduction.is_linear() && linalg.is_solve() &&
                            std::ranges::find(partial, true) + 1 == partial.end());
          },
          [&](const prim::Custom& custom) {
            return carry_if(reduction.is_linear() && std::ranges::count(custom.kernel->linear, partial) > 0);
          },
          [](const prim::Concat&) { return Carry::with_identity; },
          [](const prim::Gather&) { return Carry::as_is; },
          [](const prim::Route&) { return Carry::as_is; },
          [](const prim::Reshape&) { return Carry::as_is; },
          [](const prim::Transpose&) { return Carry::as_is; },
          [](const prim::Broadcast&) { return Carry::as_is; },
          [](const prim::Slice&) { return Carry::as_is; },
          [](const auto&) { return Carry::no; },
      },
      equation.primitive);
}

}  // namespace dtplan
