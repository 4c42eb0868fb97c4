#pragma once

#include <fmt/core.h>

/// Messages, which go to spdlog's default logger. Its header stays out of sight, since using it adds several
/// seconds to the time that a source takes to compile.
namespace dtplan::logging {

enum class Level { debug, warning, error };

void write(Level level, fmt::string_view format, fmt::format_args arguments);

/// Shown with --verbose.
template <class... Args>
void debug(fmt::format_string<Args...> format, const Args&... args) {
  write(Level::debug, format, fmt::make_format_args(args...));
}
template <class... Args>
void warn(fmt::format_string<Args...> format, const Args&... args) {
  write(Level::warning, format, fmt::make_format_args(args...));
}
template <class... Args>
void error(fmt::format_string<Args...> format, const Args&... args) {
  write(Level::error, format, fmt::make_format_args(args...));
}

}  // namespace dtplan::logging
