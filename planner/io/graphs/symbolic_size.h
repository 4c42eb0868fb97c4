#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace dtplan::io {

using DimValues = std::map<std::string, int64_t>;

/// The name in "Symbol('s72', ...)", or a bare "s72"; nothing for any other expression.
std::optional<std::string> symbol_name(std::string_view expression);

/// An integer expression in either of SymPy's forms: "Mul(Integer(2), Symbol('s72'))" or "2*s72".
int64_t evaluate_size(std::string_view expression, const DimValues& symbols);

}  // namespace dtplan::io
