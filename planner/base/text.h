#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtplan {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Splits at each `separator` that is outside brackets, and trims the parts. Blank text has no parts.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Both give nothing unless the whole text, once trimmed, is one number.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);

/// `*` matches any run of characters and `?` any one; everything else stands for itself.
bool glob_matches(std::string_view pattern, std::string_view text);

/// "; did you mean 'x'?" for the nearest of `names`, or "" if none is near.
std::string did_you_mean(std::string_view typed, const std::vector<std::string>& names);

}  // namespace dtplan
