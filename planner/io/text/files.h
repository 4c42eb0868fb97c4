#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "planner/base/error.h"

namespace dtplan::io {

using Path = std::filesystem::path;

/// Whatever reads a file takes this for standard input, and whatever writes one for standard output.
constexpr std::string_view kStandardInput = "-";

bool is_there(const Path& path);
/// Standard input, a pipe or a device.
bool is_stream(const Path& path);
/// Whether both lead to one regular file, through any hard or symbolic links.
bool is_same_file(const Path& one, const Path& other);
/// Where a symbolic link leads, which need not exist. It stops at the name of a file descriptor.
Path link_target(const Path& path);
/// The file descriptor that "-", /dev/stdout, /dev/fd/3 or a link to one of those stands for.
std::optional<int> output_descriptor(const Path& path);
/// What the paths inside an output are relative to. For a stream it is empty: the working folder.
Path folder_of_output(const Path& path);
/// How a file in `folder` refers to `path`; kStandardInput for a stream.
std::string relative_to(const Path& folder, const Path& path);

/// A file's bytes. A regular file is mapped, so only the pages that are looked at are read.
class FileBytes {
 public:
  /// A stream may be endless, so it is read only until it has given `wanted_bytes`. Asking the same stream
  /// for more invalidates earlier views of it.
  explicit FileBytes(const Path& path, size_t wanted_bytes = std::string::npos);
  std::string_view view() const { return view_; }

 private:
  std::shared_ptr<void> mapping_;
  std::string_view view_;
};

inline std::string read_file(const Path& path) { return std::string(FileBytes(path).view()); }
/// At most `max_bytes` from the start of a file, after unpacking it if it is gzipped.
std::string read_start(const Path& path, size_t max_bytes);
/// A file's text as UTF-8, whether it is gzipped, UTF-16, UTF-32 or led by a byte-order mark.
std::string read_text(const Path& path);
/// The offset of the text after any byte-order mark; nothing if `bytes` start as UTF-16 or UTF-32.
std::optional<size_t> utf8_start(std::string_view bytes);

/// write_atomically(), gzipped if the name ends in .gz.
void write_text(const Path& path, std::string_view text);
/// The file ends up whole or as it was, whatever happens to the process or the disk. A stream is
/// written from where it stands.
void write_atomically(const Path& path, std::string_view contents);

/// Runs `work`, and names the file in any error.
template <class Work>
decltype(auto) in_file(const Path& path, Work&& work) {
  return at_place([&] { return path.string(); }, std::forward<Work>(work));
}

}  // namespace dtplan::io
