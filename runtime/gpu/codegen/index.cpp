#include "runtime/gpu/codegen/index.h"

#include <algorithm>
#include <tuple>

namespace dtplan::runtime::gpu {

Index Index::variable(std::string text, int64_t range, Variation variation) {
  Index index;
  if (range > 1) index.terms_.push_back({{std::move(text), range, variation}, 1, range, 1});
  return index;
}

bool Index::join_two_terms() {
  for (Term& low : terms_) {
    for (auto other = terms_.begin(); other != terms_.end(); ++other) {
      if (&low == &*other || low.variable.text != other->variable.text) continue;
      if (other->unit == low.unit && other->range == low.range) {
        low.factor += other->factor;
      } else if (other->unit == low.unit * low.range && other->factor == low.factor * low.range) {
        low.range *= other->range;
      } else {
        continue;
      }
      terms_.erase(other);
      return true;
    }
  }
  return false;
}

void Index::simplify() {
  std::erase_if(terms_, [](const Term& term) { return term.factor == 0 || term.range == 1; });
  while (join_two_terms()) {
  }
  const auto whole_sum = std::ranges::find_if(
      terms_, [](const Term& term) { return term.variable.sum && term.unit == 1 && term.reaches_top(); });
  if (whole_sum != terms_.end()) {
    const Index parts = *whole_sum->variable.sum * whole_sum->factor;
    terms_.erase(whole_sum);
    *this = *this + parts;
  }
  std::ranges::sort(terms_, {},
                    [](const Term& term) { return std::tie(term.variable.text, term.unit, term.range); });
}

Index Index::operator+(const Index& other) const {
  Index sum = *this;
  sum.terms_.insert(sum.terms_.end(), other.terms_.begin(), other.terms_.end());
  sum.constant_ += other.constant_;
  sum.simplify();
  return sum;
}

Index Index::operator*(int64_t factor) const {
  if (factor == 0) return 0;
  Index product = *this;
  for (Term& term : product.terms_) term.factor *= factor;
  product.constant_ *= factor;
  return product;
}

std::pair<Index, Index> Index::divide(int64_t divisor) const {
  Index quotient = constant_ / divisor;
  Index rest = constant_ % divisor;
  for (const auto& [variable, unit, range, factor] : terms_) {
    const int64_t below = divisor / factor;
    if (factor % divisor == 0) {
      quotient.terms_.push_back({variable, unit, range, factor / divisor});
    } else if (divisor % factor == 0 && below < range &&
               (range % below == 0 || unit * range >= variable.range)) {
      quotient.terms_.push_back({variable, unit * below, ceil_div(range, below), 1});
      rest.terms_.push_back({variable, unit, below, factor});
    } else {
      rest.terms_.push_back({variable, unit, range, factor});
    }
  }
  rest.simplify();
  if (const int64_t range = rest.largest() + 1; range > divisor) {
    const Variable sum{"(" + rest.text() + ")", range, rest.variation(), std::make_shared<const Index>(rest)};
    quotient.terms_.push_back({sum, divisor, ceil_div(range, divisor), 1});
    rest = 0;
    rest.terms_.push_back({sum, 1, divisor, 1});
  }
  quotient.simplify();
  return {quotient, rest};
}

Index::Variation Index::variation() const {
  Variation most = with_row;
  for (const Term& term : terms_) most = std::max(most, term.variable.variation);
  return most;
}

int64_t Index::largest() const {
  int64_t total = constant_;
  for (const Term& term : terms_)
    total += term.factor * std::min(term.range - 1, (term.variable.range - 1) / term.unit);
  return total;
}

std::string Index::text() const {
  std::string text;
  for (const Term& term : terms_) {
    text += (text.empty() ? "" : " + ") + term.variable.text;
    if (term.unit > 1) text += fmt::format(" / {}", term.unit);
    if (!term.reaches_top()) text += fmt::format(" % {}", term.range);
    if (term.factor > 1) text += fmt::format(" * {}", term.factor);
  }
  if (text.empty()) return std::to_string(constant_);
  return constant_ == 0 ? text : fmt::format("{} + {}", text, constant_);
}

bool Index::is_aligned_run(int lanes) const {
  const auto is_lane = [&](const Term& term) {
    return term.variable.text == "lane" && term.range == lanes && term.factor == 1;
  };
  return constant_ % lanes == 0 && std::ranges::any_of(terms_, is_lane) &&
         std::ranges::all_of(terms_, [&](const Term& term) {
           return is_lane(term) || (term.variable.variation != with_lane && term.factor % lanes == 0);
         });
}

Index Index::at_first_lane() const {
  Index first = *this;
  std::erase_if(first.terms_, [](const Term& term) { return term.variable.text == "lane"; });
  return first;
}

std::optional<int64_t> Index::fixed_remainder(int64_t divisor) const {
  if (std::ranges::any_of(terms_, [&](const Term& term) { return term.factor % divisor != 0; }))
    return std::nullopt;
  return constant_ % divisor;
}

Index offset_of(const Position& position, const Shape& strides) {
  Index offset;
  for (size_t dim = position.size(); dim-- > 0;) offset = offset + position[dim] * strides[dim];
  return offset;
}

Position position_in(const Shape& shape, Index flat) {
  Position position(shape.size());
  const auto outermost = std::ranges::find_if(shape, [](int64_t size) { return size > 1; }) - shape.begin();
  for (auto dim = std::ssize(shape) - 1; dim > outermost; --dim)
    std::tie(flat, position[dim]) = flat.divide(shape[dim]);
  if (outermost < std::ssize(shape)) position[outermost] = flat;
  return position;
}

}  // namespace dtplan::runtime::gpu
