#include "app/flags/flag_values.h"

#include <fmt/core.h>

#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan::app {

CLI::Validator count_between(int64_t least, int64_t most) {
  const auto rewrite = [least, most](std::string& text) -> std::string {
    const std::optional<int64_t> count = parse_count(text);
    if (!count || *count < least || *count > most)
      return fmt::format("'{}' is not a whole number from {} to {}", text, least, most);
    text = std::to_string(*count);
    return "";
  };
  return {rewrite, ""};
}

CLI::Validator seconds_up_to(double most) {
  const auto rewrite = [most](std::string& text) -> std::string {
    const double seconds = parse_seconds(text).value_or(0);
    if (seconds <= 0)
      return fmt::format("'{}' is not a time above zero; write it as 10s, 500ms, 2m or 00:10:00", text);
    if (seconds > most) return fmt::format("'{}' is too long; give at most {}s", text, most);
    text = fmt::format("{}", seconds);
    return "";
  };
  return {rewrite, ""};
}

CLI::Validator percentage() {
  const auto rewrite = [](std::string& text) -> std::string {
    std::string_view number = trim(text);
    if (number.ends_with('%')) number.remove_suffix(1);
    const double percent = parse_amount(number).value_or(-1);
    if (percent < 0 || percent > 100) return fmt::format("'{}' is not a percentage from 0 to 100", text);
    text = fmt::format("{}", percent);
    return "";
  };
  return {rewrite, ""};
}

void add_threads_flag(CLI::App& command, int& threads, const char* help) {
  add_value(command, "--threads", "N", threads, help)->transform(count_between(1, 1024));
}

bool memory_lacks_unit(const std::string& text) {
  // Every GPU's memory in GB is below this, and every model's in bytes is above it.
  constexpr double kMinBareBytes = 1024;
  const std::optional<double> amount = parse_amount(text);
  return text.ends_with('%') || (amount && *amount >= 0 && *amount < kMinBareBytes);
}

}  // namespace dtplan::app
