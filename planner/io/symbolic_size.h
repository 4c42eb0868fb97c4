#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace dtplan::io {

using DimValues = std::map<std::string, int64_t>;

/// The name in "Symbol('s72', ...)"; nothing for any other expression.
std::optional<std::string> symbol_name(std::string_view expression);

/// Evaluates an integer expression as SymPy's srepr writes it, such as "Mul(Integer(2), Symbol('s72'))".
int64_t evaluate_size(std::string_view expression, const DimValues& symbols);

}  // namespace dtplan::io
