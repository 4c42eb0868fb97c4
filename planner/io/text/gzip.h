#pragma once

#include <zlib.h>

#include <span>
#include <string>
#include <string_view>

namespace dtplan::io {

inline bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

std::string gzip(std::string_view text);

/// Unpacks gzipped bytes piece by piece, and passes any others through. It is gzread() over memory.
class GzipReader {
 public:
  explicit GzipReader(std::string_view bytes);
  ~GzipReader() { inflateEnd(&stream_); }
  GzipReader(const GzipReader&) = delete;
  GzipReader& operator=(const GzipReader&) = delete;

  /// Fills `out`, which is under 4 GiB, unless the text ends first. Returns how many bytes it wrote.
  size_t read(std::span<char> out);

 private:
  std::string_view rest_;
  bool is_packed_;
  z_stream stream_{};
};

}  // namespace dtplan::io
