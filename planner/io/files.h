#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "planner/base/error.h"

namespace dtplan::io {

using Path = std::filesystem::path;

/// At most `most_bytes` from the start of a file.
std::string read_file(const Path& path, size_t most_bytes = std::string::npos);

/// A JSON file's text as UTF-8, whether it is gzipped, UTF-16 or led by a byte-order mark.
std::string read_text(const Path& path);

/// The file ends up whole or as it was, whatever happens to the process or the disk.
void write_atomically(const Path& path, std::string_view contents);

/// Runs `work`, and names the file in any error.
template <class Work>
decltype(auto) in_file(const Path& path, Work&& work) {
  return at_place([&] { return path.string(); }, std::forward<Work>(work));
}

}  // namespace dtplan::io
