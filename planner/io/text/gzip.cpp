#include "planner/io/text/gzip.h"

#include <zlib.h>

#include <algorithm>
#include <memory>

#include "planner/base/error.h"
#include "planner/io/text/json_text.h"

namespace dtplan::io {
namespace {

/// Keeps the first `max_kept` bytes, and counts on until `max_counted` is passed.
size_t inflate_into(std::string& text, std::string_view packed, size_t max_kept, size_t max_counted) {
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.avail_in = static_cast<uInt>(packed.size());
  std::string chunk(size_t{1} << 18, '\0');
  size_t size = 0;
  PackedJsonMeter meter(packed.size());
  while (size <= max_counted) {
    stream.next_out = reinterpret_cast<Bytef*>(chunk.data());
    stream.avail_out = static_cast<uInt>(chunk.size());
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END)
      throw InputError("the gzip data is cut short or damaged; copy the file again");
    size += chunk.size() - stream.avail_out;
    meter.add(std::string_view(chunk).substr(0, chunk.size() - stream.avail_out));
    if (size <= max_kept) text.append(chunk, 0, chunk.size() - stream.avail_out);
    if (status != Z_STREAM_END) continue;
    // A file may be several members, one after another.
    if (!is_gzip(packed.substr(packed.size() - stream.avail_in))) break;
    inflateReset(&stream);
  }
  return size;
}

}  // namespace

std::string gzip(std::string_view text) {
  constexpr size_t kChunk = size_t{1} << 20;
  constexpr int kMemoryLevel = 8;
  z_stream stream{};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, MAX_WBITS + 16, kMemoryLevel, Z_DEFAULT_STRATEGY) !=
      Z_OK)
    throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, deflateEnd);
  std::string packed;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    if (stream.avail_in == 0) {
      stream.next_in = reinterpret_cast<const Bytef*>(text.data());
      stream.avail_in = static_cast<uInt>(std::min(kChunk, text.size()));
      text.remove_prefix(stream.avail_in);
    }
    packed.resize(packed.size() + kChunk);
    stream.next_out = reinterpret_cast<Bytef*>(packed.data() + packed.size() - kChunk);
    stream.avail_out = kChunk;
    status = deflate(&stream, text.empty() ? Z_FINISH : Z_NO_FLUSH);
    packed.resize(packed.size() - stream.avail_out);
  }
  return packed;
}

std::optional<std::string> gunzip(std::string_view packed, size_t max_bytes) {
  constexpr size_t kKeptOnTrust = size_t{1} << 25;
  std::string text;
  const size_t size = inflate_into(text, packed, kKeptOnTrust, max_bytes);
  if (size > max_bytes) return std::nullopt;
  if (size > text.size()) {
    text.clear();
    text.reserve(size);
    inflate_into(text, packed, size, size);
  }
  return text;
}

}  // namespace dtplan::io
