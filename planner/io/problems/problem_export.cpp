#include "planner/io/problems/problem_export.h"

#include <zlib.h>

#include <array>
#include <memory>

#include "planner/base/text.h"
#include "planner/io/text/gzip.h"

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
