#include "runtime/gpu/codegen/formulas.h"

#include <array>
#include <bit>
#include <map>

namespace dtplan::runtime::gpu {
namespace {

using enum prim::Function;

const std::map<prim::Function, std::string_view> kPlain = {
    {neg, "negate({0})"},
    {abs, "magnitude({0})"},
    {bitwise_not, "~{0}"},
    {floor, "std::floor({0})"},
    {ceil, "std::ceil({0})"},
    {round, "std::nearbyint({0})"},
    {trunc, "std::trunc({0})"},
    {exp, "std::exp({0})"},
    {expm1, "std::expm1({0})"},
    {log, "std::log({0})"},
    {log1p, "std::log1p({0})"},
    {sqrt, "std::sqrt({0})"},
    {sin, "std::sin({0})"},
    {cos, "std::cos({0})"},
    {tan, "std::tan({0})"},
    {asin, "std::asin({0})"},
    {acos, "std::acos({0})"},
    {atan, "std::atan({0})"},
    {sinh, "std::sinh({0})"},
    {cosh, "std::cosh({0})"},
    {tanh, "std::tanh({0})"},
    {asinh, "std::asinh({0})"},
    {acosh, "std::acosh({0})"},
    {atanh, "std::atanh({0})"},
    {erf, "std::erf({0})"},
    {erfc, "std::erfc({0})"},
    {bessel_j0, "::j0(double({0}))"},
    {bessel_j1, "::j1(double({0}))"},
    {bessel_y0, "::y0(double({0}))"},
    {bessel_y1, "::y1(double({0}))"},
    {add, "add({0}, {1})"},
    {sub, "subtract({0}, {1})"},
    {mul, "multiply({0}, {1})"},
    {div, "divide({0}, {1})"},
    {fmod, "truncated_remainder({0}, {1})"},
    {pow, "power({0}, {1})"},
    {maximum, "maximum({0}, {1})"},
    {minimum, "minimum({0}, {1})"},
    {atan2, "std::atan2({0}, {1})"},
    {copysign, "std::copysign({0}, {1})"},
    {nextafter, "std::nextafter({0}, {1})"},
    {bitwise_and, "{0} & {1}"},
    {bitwise_or, "{0} | {1}"},
    {bitwise_xor, "{0} ^ {1}"},
    {gcd, "common_divisor({0}, {1})"},
    {shift_left, "shift_left({0}, {1})"},
    {shift_right, "shift_right({0}, {1})"},
    {eq, "{0} == {1}"},
    {lt, "{0} < {1}"},
    {le, "{0} <= {1}"},
};

const std::map<prim::Function, std::string_view> kSpecial = {
    {erfcx, "erfcx({0})"},
    {ndtri, "ndtri({0})"},
    {lgamma, "log_gamma({0})"},
    {digamma, "digamma({0})"},
    {bessel_i0e, "scaled_bessel_i(0, {0})"},
    {bessel_i1e, "scaled_bessel_i(1, {0})"},
    {igamma, "incomplete_gamma({0}, {1}, false)"},
    {igammac, "incomplete_gamma({0}, {1}, true)"},
    {zeta, "zeta({0}, {1})"},
    {chebyshev_t, "chebyshev({0}, {1}, {0})"},
    {chebyshev_u, "chebyshev({0}, {1}, 2.0 * {0})"},
    {chebyshev_v, "chebyshev({0}, {1}, 2.0 * {0} - 1)"},
    {chebyshev_w, "chebyshev({0}, {1}, 2.0 * {0} + 1)"},
    {hermite_h, "hermite({0}, {1}, 2)"},
    {hermite_he, "hermite({0}, {1}, 1)"},
    {laguerre, "laguerre({0}, {1})"},
    {legendre, "legendre({0}, {1})"},
};

}  // namespace

std::string_view type_name(DType dtype) {
  constexpr std::array<std::string_view, kDTypeCount> kNames = {
      "Bool",    "uint8_t",    "uint16_t",   "uint32_t", "uint64_t", "int8_t", "int16_t", "int32_t",
      "int64_t", "Float8E4M3", "Float8E5M2", "Float16",  "BFloat16", "float",  "double"};
  return kNames[static_cast<int>(dtype)];
}

std::string constant_text(const prim::Constant& constant, DType dtype) {
  if (!is_floating(dtype))
    return fmt::format("as<{}>(int64_t({:#x}ULL))", type_name(dtype),
                       static_cast<uint64_t>(constant.integer));
  return fmt::format("as<{}>(same_bits<double>({:#x}ULL) /* {} */)", type_name(dtype),
                     std::bit_cast<uint64_t>(constant.real), constant.real);
}

std::string cast_text(const std::string& element, DType from, DType to) {
  if (from == to) return element;
  const bool truncates = is_floating(from) && !is_floating(to) && to != DType::boolean;
  return fmt::format("as<{}>({}(number({})))", type_name(to), truncates ? "truncate" : "", element);
}

std::string map_text(prim::Function function, DType dtype, const std::vector<std::string>& elements) {
  if (function == where) return fmt::format("{}.bits != 0 ? {} : {}", elements[0], elements[1], elements[2]);
  if (function >= floor && function <= trunc && !is_floating(dtype)) return elements[0];
  std::string_view formula = (is_special(function) ? kSpecial : kPlain).at(function);
  if (function == bitwise_not && dtype == DType::boolean) formula = "{0} ^ 1";
  return fmt::format(
      "as<{}>({})", type_name(function >= eq ? DType::boolean : dtype),
      fmt::format(fmt::runtime(formula), "number(" + elements[0] + ")", "number(" + elements.back() + ")"));
}

bool is_special(prim::Function function) { return kSpecial.contains(function); }

bool needs_host(const Equation& equation) {
  const auto* map = equation.as<prim::Map>();
  if (map == nullptr) return equation.as<prim::Linalg>() != nullptr;
  if (map->function == nextafter) return compute_type(equation.type.dtype) != equation.type.dtype;
  return map->function != where && !kPlain.contains(map->function) && !is_special(map->function);
}

}  // namespace dtplan::runtime::gpu
