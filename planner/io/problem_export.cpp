#include "planner/io/problem_export.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>
#include <memory>

#include "planner/base/text.h"

namespace dtplan::io {
namespace {

struct Format {
  bool is_mps, is_packed;
};

Format format_of(const Path& path) {
  const bool is_packed = lowercase(path.extension().string()) == ".gz";
  const std::string ending = lowercase((is_packed ? path.stem() : path).extension().string());
  if (ending != ".json" && ending != ".mps")
    throw InputError("{}: the name must say the format; end it in .json, .mps, .json.gz or .mps.gz",
                     path.string());
  return {ending == ".mps", is_packed};
}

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

bool starts_as_an_export(const Path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file(gzopen(path.c_str(), "rbe"), gzclose);
  std::array<char, 32> start{};
  if (!file || gzread(file.get(), start.data(), start.size() - 1) < 0) return false;
  const std::string_view text = start.data();
  return text.empty() || text.starts_with("NAME dtplan") ||
         text.starts_with(R"({"problem":{"name":"dtplan")");
}

}  // namespace

void check_problem_destination(const Path& path) {
  format_of(path);
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path, ignored) && !starts_as_an_export(path)) {
    throw InputError(
        "{} is not a problem that dtplan wrote, so it was left alone; name another file with "
        "--export-problem",
        path.string());
  }
}

void export_problem(const Path& path, const solver::Problem& problem, double limit) {
  const Format format = format_of(path);
  std::string text = format.is_mps ? mps_text(problem, limit) : iopddl_text(problem, limit);
  write_atomically(path, format.is_packed ? gzip(text) : std::move(text));
}

}  // namespace dtplan::io
