#include "planner/io/configs/expression.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"

namespace dtplan::io {
namespace {

/// Python's precedence, loosest first.
enum Level { kConditional, kOr, kAnd, kNot, kComparison, kSum, kProduct, kNegation, kPower };

struct BinaryOperator {
  std::string_view text;
  Level level;
};

constexpr std::array<BinaryOperator, 16> kBinaryOperators = {{{"or", kOr},
                                                              {"and", kAnd},
                                                              {"==", kComparison},
                                                              {"!=", kComparison},
                                                              {"<=", kComparison},
                                                              {">=", kComparison},
                                                              {"<", kComparison},
                                                              {">", kComparison},
                                                              {"in", kComparison},
                                                              {"+", kSum},
                                                              {"-", kSum},
                                                              {"*", kProduct},
                                                              {"/", kProduct},
                                                              {"//", kProduct},
                                                              {"%", kProduct},
                                                              {"**", kPower}}};

const BinaryOperator* binary_operator(std::string_view token) {
  const auto* const found = std::ranges::find(kBinaryOperators, token, &BinaryOperator::text);
  return found == kBinaryOperators.end() ? nullptr : found;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

/// The first token of `text`, which starts with no space.
std::string_view first_token(std::string_view text) {
  if (text.empty()) return text;
  if (text[0] == '\'') {
    const size_t close = text.find('\'', 1);
    if (close == std::string_view::npos) throw InputError("the string {} has no closing quote", text);
    return text.substr(0, close + 1);
  }
  if (!starts_name(text[0]) && !is_digit(text[0]))
    return text.substr(0, binary_operator(text.substr(0, 2)) != nullptr ? 2 : 1);
  const auto goes_on = [&](size_t at) {
    const bool is_exponents_sign = is_digit(text[0]) && text[at] == '-' && text[at - 1] == 'e';
    return starts_name(text[at]) || is_digit(text[at]) || text[at] == '.' || is_exponents_sign;
  };
  size_t end = 1;
  while (end < text.size() && goes_on(end)) ++end;
  return text.substr(0, end);
}

double number_in(const Term& term) {
  if (term.field) return term.field->real();
  if (!term.key.empty()) throw InputError("\"{}\" is missing; add it", term.key);
  if (!term.computed.is_number())
    throw InputError("the family computes with {}, which is not a number", compact(term.computed));
  return term.computed.get<double>();
}

/// A list whose items are all alike goes on for ever, so that --layers may go past its end.
Term item_of(const Term& whole, const Term& index) {
  if (!whole.field) {
    if (whole.key.empty()) throw InputError("only a key's list or object can be indexed");
    throw InputError("\"{}\" is missing; add it", whole.key);
  }
  if (index.json().is_string()) return {{}, (*whole.field)[index.json().get_ref<const std::string&>()]};
  const std::vector<Field> items = whole.field->items();
  const double place = number_in(index);
  if (place < 0 || place != std::floor(place)) whole.field->fail("{} is not an index of it", place);
  if (place < static_cast<double>(items.size())) return {{}, items[static_cast<size_t>(place)]};
  if (items.empty() ||
      std::ranges::any_of(items, [&](const Field& item) { return item.json() != items[0].json(); }))
    whole.field->fail("it lists {} layers, but the model has more; give an entry for each", items.size());
  return {{}, items.back()};
}

bool is_among(const Term& item, const Term& list) {
  if (list.json().is_null()) return false;
  if (!list.field) throw InputError("'in' needs a key's list on its right, not {}", compact(list.computed));
  if (!list.json().is_array() && item.json().is_string()) return list.json() == item.json();
  return std::ranges::any_of(list.field->items(),
                             [&](const Field& entry) { return entry.json() == item.json(); });
}

}  // namespace

bool Term::is_true() const {
  const Json& value = json();
  if (value.is_number()) return value.get<double>() != 0;
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

/// A precedence-climbing parser.
class Expression::Parser {
 public:
  explicit Parser(std::string_view text) : rest_(trim(text)) {}

  Expression whole() {
    Expression expression = parse(kConditional);
    if (!rest_.empty()) fail("an operator");
    return expression;
  }

 private:
  static Expression node(std::string_view op, std::vector<Expression> operands) {
    Expression made;
    made.operator_ = op;
    made.operands_ = std::move(operands);
    return made;
  }

  [[noreturn]] void fail(std::string_view wanted) const {
    throw InputError("expected {} {}", wanted,
                     rest_.empty() ? "at the end" : fmt::format("at \"{}\"", rest_));
  }

  bool accept(std::string_view token) {
    if (first_token(rest_) != token) return false;
    rest_ = trim(rest_.substr(token.size()));
    return true;
  }

  Expression closed_by(std::string_view token, int level) {
    Expression inside = parse(level);
    if (!accept(token)) fail(fmt::format("'{}'", token));
    return inside;
  }

  Expression atom() {
    if (accept("(")) return closed_by(")", kConditional);
    const std::string_view token = first_token(rest_);
    const bool is_keyword =
        token == "if" || token == "else" || token == "not" || binary_operator(token) != nullptr;
    Expression made;
    if (token.starts_with('\'')) {
      made.constant_ = std::string(token.substr(1, token.size() - 2));
    } else if (token == "true" || token == "false") {
      made.constant_ = token == "true";
    } else if (!token.empty() && starts_name(token[0]) && !is_keyword) {
      if (token != "null") made.name_ = token;
    } else if (const std::optional<double> number = parse_real(token)) {
      made.constant_ = *number;
    } else {
      fail("a name, a number or a 'string'");
    }
    accept(token);
    return made;
  }

  Expression operand(int level) {
    if (level <= kNot && accept("not")) return node("not", {parse(kNot)});
    if (accept("-")) return node("-", {Expression::parse(Json(0)), parse(kNegation)});
    Expression made = atom();
    while (accept("[")) made = node("[", {std::move(made), closed_by("]", kConditional)});
    return made;
  }

  /// The longest expression whose operators bind at least as tightly as `level`.
  Expression parse(int level) {
    Expression left = operand(level);
    bool has_compared = false;
    for (const BinaryOperator* op = nullptr;
         (op = binary_operator(first_token(rest_))) != nullptr && op->level >= level;) {
      if (op->level == kComparison && std::exchange(has_compared, true)) fail("'and' between comparisons");
      accept(op->text);
      left = node(op->text, {std::move(left), parse(op->level == kPower ? kNegation : op->level + 1)});
    }
    if (level > kConditional || !accept("if")) return left;
    return node("if", {std::move(left), closed_by("else", kOr), parse(kConditional)});
  }

  std::string_view rest_;
};

Expression Expression::parse(const Json& value) {
  constexpr size_t kLongestFormula = 400;  // Bounds the depth of the parser's recursion.
  if (!value.is_string() || !value.get_ref<const std::string&>().starts_with('=')) {
    Expression constant;
    constant.constant_ = value;
    return constant;
  }
  const std::string_view text = value.get_ref<const std::string&>();
  if (text.size() > kLongestFormula) throw InputError("a formula may have {} characters", kLongestFormula);
  return Parser(text.substr(1)).whole();
}

std::vector<std::string> Expression::names() const {
  std::vector<std::string> found;
  if (!name_.empty()) found.push_back(name_);
  for (const Expression& operand : operands_) {
    for (std::string& name : operand.names()) found.push_back(std::move(name));
  }
  return found;
}

Term Expression::evaluate(const Lookup& lookup) const {
  if (operator_.empty()) return name_.empty() ? Term{Json(constant_)} : lookup(name_);
  const auto operand = [&](int index) { return operands_[index].evaluate(lookup); };
  if (operator_ == "if") return operand(operand(1).is_true() ? 0 : 2);
  if (operator_ == "not") return {!operand(0).is_true()};
  if (operator_ == "and" || operator_ == "or") {
    Term left = operand(0);
    return left.is_true() == (operator_ == "or") ? std::move(left) : operand(1);
  }
  const Term left = operand(0);
  const Term right = operand(1);
  if (operator_ == "[") return item_of(left, right);
  if (operator_ == "in") return {is_among(left, right)};
  if (operator_ == "==" || operator_ == "!=") return {(left.json() == right.json()) == (operator_ == "==")};
  return arithmetic(left, right);
}

Term Expression::arithmetic(const Term& left, const Term& right) const {
  const double a = number_in(left);
  const double b = number_in(right);
  if (operator_[0] == '<') return {a < b || (operator_ == "<=" && a == b)};
  if (operator_[0] == '>') return {a > b || (operator_ == ">=" && a == b)};
  double result = a * b;
  if (operator_ == "+") result = a + b;
  if (operator_ == "-") result = a - b;
  if (operator_ == "/") result = a / b;
  if (operator_ == "//") result = std::floor(a / b);
  if (operator_ == "%") result = a - b * std::floor(a / b);
  if (operator_ == "**") result = std::pow(a, b);
  if (std::isfinite(result)) return {result};
  const std::string problem =
      fmt::format("the family computes {} {} {}, which has no value", a, operator_, b);
  if (const Term& cause = right.field ? right : left; cause.field) cause.field->fail("{}", problem);
  throw InputError("{}", problem);
}

}  // namespace dtplan::io
