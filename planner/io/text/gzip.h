#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace dtplan::io {

inline bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

std::string gzip(std::string_view text);

/// Nothing if it unpacks to more than `max_bytes`. Finding that out takes little memory. Throws if it
/// holds more JSON values than a file of its size may.
std::optional<std::string> gunzip(std::string_view packed, size_t max_bytes);

}  // namespace dtplan::io
