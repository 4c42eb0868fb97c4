#include "planner/io/graphs/symbolic_size.h"

#include <algorithm>
#include <numeric>

#include "planner/base/arithmetic.h"
#include "planner/base/limits.h"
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
  if (function == "Mod" || function == "PythonMod")
    return checked_add(x[0], checked_mul(checked_mul(floor_divide(x[0], x[1]), x[1]), -1));
  if ((function != "Pow" && function != "PowByNatural") || x[1] < 0 || x[1] > 64) return std::nullopt;
  int64_t power = 1;
  for (int64_t factor = 0; factor < x[1]; ++factor) power = checked_mul(power, x[0]);
  return power;
}

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

/// Reads both of SymPy's forms: Mul(Integer(2), Symbol('s0')), and the 2*s0 of PyTorch 2.5 and older.
class Evaluator {
 public:
  Evaluator(std::string_view expression, const DimValues& symbols)
      : whole_(expression), rest_(expression), symbols_(symbols) {}

  int64_t run() {
    const int64_t value = sum();
    if (!trim(rest_).empty()) fail();
    return value;
  }

 private:
  [[noreturn]] void fail() const {
    throw InputError("cannot evaluate the symbolic size {}; export the model with fixed sizes",
                     whole_.substr(0, 80));
  }

  bool take(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  int64_t call(std::string_view function, const std::vector<int64_t>& arguments) const {
    const std::optional<int64_t> value = call_function(function, arguments);
    if (!value) fail();
    return *value;
  }

  int64_t sum() {
    int64_t value = product();
    for (bool is_minus = false; take("+") || (is_minus = take("-")); is_minus = false)
      value = checked_add(value, checked_mul(product(), is_minus ? -1 : 1));
    return value;
  }

  int64_t product() {
    for (int64_t value = power();;) {
      const char* function = take("*") ? "Mul" : take("//") ? "FloorDiv" : take("%") ? "Mod" : nullptr;
      if (function == nullptr) return value;
      value = call(function, {value, power()});
    }
  }

  int64_t power() {
    if (++depth_ > limits::kJsonNesting) fail();
    int64_t value = take("-") ? checked_mul(power(), -1) : atom();
    if (take("**")) value = call("Pow", {value, power()});
    --depth_;
    return value;
  }

  int64_t atom() {
    rest_ = trim(rest_);
    const std::string_view start = rest_;
    const std::string_view word =
        rest_.substr(0, std::ranges::find_if_not(rest_, is_in_name) - rest_.begin());
    rest_.remove_prefix(word.size());
    if (const std::optional<int64_t> literal = parse_integer(word)) return *literal;
    if (!take("(")) return symbol(word);
    if (word == "Symbol") {
      rest_.remove_prefix(std::min(rest_.size(), rest_.find(')')));
      if (!take(")")) fail();
      return symbol(start);
    }
    std::vector<int64_t> arguments = {sum()};
    while (take(",")) arguments.push_back(sum());
    if (!take(")")) fail();
    return call(word.empty() ? "Identity" : word, arguments);
  }

  int64_t symbol(std::string_view text) const {
    const std::optional<std::string> name = symbol_name(text);
    if (!name) fail();
    if (symbols_.contains(*name)) return symbols_.at(*name);
    throw InputError("size '{0}' depends on the data and has no example value; give --dim {0}=SIZE", *name);
  }

  std::string_view whole_, rest_;
  const DimValues& symbols_;
  int depth_ = 0;
};

}  // namespace

std::optional<std::string> symbol_name(std::string_view expression) {
  constexpr std::string_view kStart = "Symbol('";
  if (expression.starts_with(kStart)) {
    expression.remove_prefix(kStart.size());
    return std::string(expression.substr(0, expression.find('\'')));
  }
  const bool is_bare = !expression.empty() && std::ranges::all_of(expression, is_in_name) &&
                       std::isdigit(static_cast<unsigned char>(expression[0])) == 0;
  return is_bare ? std::optional(std::string(expression)) : std::nullopt;
}

int64_t evaluate_size(std::string_view expression, const DimValues& symbols) {
  return Evaluator(expression, symbols).run();
}

}  // namespace dtplan::io
