#include "planner/io/symbolic_size.h"

#include <algorithm>
#include <numeric>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"

namespace dtplan::io {
namespace {

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) throw InputError("a symbolic size divides by zero; check --dim");
  if (b == -1) return checked_mul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::optional<int64_t> call_function(std::string_view function, const std::vector<int64_t>& x) {
  if (x.empty()) return std::nullopt;
  if (function == "Integer" || function == "Identity") return x[0];
  if (function == "Add") return std::accumulate(x.begin(), x.end(), int64_t{0}, checked_add);
  if (function == "Mul") return std::accumulate(x.begin(), x.end(), int64_t{1}, checked_mul);
  if (function == "Max") return std::ranges::max(x);
  if (function == "Min") return std::ranges::min(x);
  if (x.size() != 2) return std::nullopt;
  if (function == "FloorDiv" || function == "CleanDiv") return floor_divide(x[0], x[1]);
  if (function == "CeilDiv") return checked_mul(floor_divide(checked_mul(x[0], -1), x[1]), -1);
  if (function == "Mod" || function == "PythonMod") return x[0] - floor_divide(x[0], x[1]) * x[1];
  if ((function != "Pow" && function != "PowByNatural") || x[1] < 0 || x[1] > 64) return std::nullopt;
  int64_t power = 1;
  for (int64_t factor = 0; factor < x[1]; ++factor) power = checked_mul(power, x[0]);
  return power;
}

}  // namespace

std::optional<std::string> symbol_name(std::string_view expression) {
  constexpr std::string_view kStart = "Symbol('";
  if (!expression.starts_with(kStart)) return std::nullopt;
  expression.remove_prefix(kStart.size());
  return std::string(expression.substr(0, expression.find('\'')));
}

int64_t evaluate_size(std::string_view expression, const DimValues& symbols) {
  constexpr size_t kLongest = 8192;  // Also bounds the recursion.
  if (const std::optional<int64_t> literal = parse_integer(expression)) return *literal;
  if (const std::optional<std::string> name = symbol_name(expression)) {
    if (symbols.contains(*name)) return symbols.at(*name);
    throw InputError("size '{0}' depends on the data and has no example value; give --dim {0}=SIZE", *name);
  }
  const size_t open = expression.find('(');
  if (open != std::string_view::npos && expression.ends_with(')') && expression.size() <= kLongest) {
    std::vector<int64_t> arguments;
    for (const std::string_view argument :
         split(expression.substr(open + 1, expression.size() - open - 2), ',')) {
      arguments.push_back(evaluate_size(argument, symbols));
    }
    if (const std::optional<int64_t> value = call_function(expression.substr(0, open), arguments))
      return *value;
  }
  throw InputError("cannot evaluate the symbolic size {}; export the model with fixed sizes",
                   expression.substr(0, 80));
}

}  // namespace dtplan::io
