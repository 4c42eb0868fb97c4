#include "planner/base/log.h"

#include <spdlog/spdlog.h>

#include <array>

namespace dtplan::logging {

void write(Level level, fmt::string_view format, fmt::format_args arguments) {
  const auto own =
      std::array{spdlog::level::debug, spdlog::level::warn, spdlog::level::err}[static_cast<size_t>(level)];
  spdlog::logger& logger = *spdlog::default_logger_raw();
  if (logger.should_log(own)) logger.log(own, spdlog::string_view_t(fmt::vformat(format, arguments)));
}

}  // namespace dtplan::logging
