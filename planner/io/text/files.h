#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "planner/base/error.h"

namespace dtplan::io {

using Path = std::filesystem::path;

/// Whatever reads a file takes this for standard input.
constexpr std::string_view kStandardInput = "-";

bool is_there(const Path& path);
/// Standard input, a pipe or a device.
bool is_stream(const Path& path);
/// `path`, or for a stream a copy of at least its first `wanted_bytes`, which can be opened again and sought
/// in.
Path rereadable(const Path& path, size_t wanted_bytes = std::string::npos);
/// How a file in `folder` refers to `path`; kStandardInput for a stream.
std::string relative_to(const Path& folder, const Path& path);

/// At most `most_bytes` from the start of a file.
std::string read_file(const Path& path, size_t most_bytes = std::string::npos);

/// The same, after unpacking it if it is gzipped. It is empty if the file cannot be read.
std::string read_start(const Path& path, int most_bytes);

/// A JSON file's text as UTF-8, whether it is gzipped, UTF-16 or led by a byte-order mark.
std::string read_text(const Path& path);

/// write_atomically(), gzipped if the name ends in .gz.
void write_text(const Path& path, std::string_view text);
/// The file ends up whole or as it was, whatever happens to the process or the disk.
void write_atomically(const Path& path, std::string_view contents);

/// Throws if `path`, as given with `flag`, is a folder or is in none, or if it names a file with something in
/// it that `holds_one` does not take for a `kind`: "plan", "solution" and so on.
void check_destination(const Path& path, std::string_view kind, const std::function<bool()>& holds_one,
                       std::string_view flag = "-o");

/// Runs `work`, and names the file in any error.
template <class Work>
decltype(auto) in_file(const Path& path, Work&& work) {
  return at_place([&] { return path.string(); }, std::forward<Work>(work));
}

}  // namespace dtplan::io
