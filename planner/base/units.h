#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dtplan {

/// Planned times are whole nanoseconds, so that sums do not depend on their order.
using Nanoseconds = int64_t;

inline double to_microseconds(Nanoseconds time) { return static_cast<double>(time) / 1e3; }

/// Reads "70GiB", "80 GB" or "1024".
int64_t parse_bytes(std::string_view text);

std::string format_bytes(int64_t bytes);
/// Rounds up, so that parse_bytes gives at least `bytes` back.
std::string format_bytes_as_flag(int64_t bytes);
std::string format_time(Nanoseconds time);

}  // namespace dtplan
