#include "planner/io/text/gzip.h"

#include <algorithm>
#include <memory>

#include "planner/base/error.h"

namespace dtplan::io {

std::string gzip(std::string_view text) {
  constexpr size_t kChunk = size_t{1} << 20;
  constexpr int kMemoryLevel = 8;  // zlib's default.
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

GzipReader::GzipReader(std::string_view bytes) : rest_(bytes), is_packed_(is_gzip(bytes)) {
  if (inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
}

size_t GzipReader::read(std::span<char> out) {
  stream_.next_out = reinterpret_cast<Bytef*>(out.data());
  stream_.avail_out = static_cast<uInt>(out.size());
  while (is_packed_ && stream_.avail_out > 0) {
    stream_.next_in = reinterpret_cast<const Bytef*>(rest_.data());
    stream_.avail_in = static_cast<uInt>(std::min<size_t>(rest_.size(), UINT32_MAX));
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END)
      throw InputError("the gzip data is cut short or damaged; copy the file again");
    rest_.remove_prefix(reinterpret_cast<const char*>(stream_.next_in) - rest_.data());
    if (status != Z_STREAM_END) continue;
    // A file may be several members, one after another. Anything else that follows is ignored, as by gzip.
    is_packed_ = is_gzip(rest_);
    if (!is_packed_) rest_ = "";
    inflateReset(&stream_);
  }
  const size_t plain = rest_.copy(out.data(), is_packed_ ? 0 : out.size());
  rest_.remove_prefix(plain);
  return plain + out.size() - stream_.avail_out;
}

}  // namespace dtplan::io
