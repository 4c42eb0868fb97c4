#include "app/output/output_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "planner/io/graphs/safetensors.h"
#include "planner/io/text/json.h"

namespace dtplan::app {
namespace {

namespace fs = std::filesystem;

/// Every mark that is looked for lies within this many bytes of the start.
constexpr int kHeadBytes = 512;

bool starts_with(const io::Path& path, std::string_view start) {
  return io::read_start(path, kHeadBytes).starts_with(start);
}

bool has_near_start(const io::Path& path, std::string_view mark) {
  return io::read_start(path, kHeadBytes).find(mark) != std::string::npos;
}

bool has_keys(const io::Path& path, std::initializer_list<const char*> keys) {
  const io::Json json = io::parse_json(io::read_text(path));
  return std::ranges::all_of(keys, [&](const char* key) { return json.contains(key); });
}

bool has_format(const io::Path& path, std::string_view name) {
  const std::string format = fmt::format("\"dtplan.{}/", name);
  // A file that dtplan wrote says what it is at once, which saves parsing it.
  if (starts_with(path, "{\n  \"format\": " + format)) return true;
  const io::Json json = io::parse_json(io::read_text(path));
  return json.contains("format") && io::compact(json["format"]).starts_with(format);
}

bool is_problem(const io::Path& path) {
  return starts_with(path, "NAME dtplan") || starts_with(path, R"({"problem":{"name":"dtplan")");
}

bool is_comparison(const io::Path& path) {
  return has_keys(path, {"ok", "tolerance_percent", "baselines"}) ||
         has_keys(path, {"before", "after", "moved", "changes"});
}

bool is_junit(const io::Path& path) {
  return starts_with(path, "<?xml") && has_near_start(path, R"(<testsuites name="dtplan check")");
}

struct Recognizer {
  const char* noun;
  bool (*recognizes)(const io::Path&);
};

/// By Output::Kind.
constexpr std::array<Recognizer, 13> kRecognizers = {{
    {"plan", [](const io::Path& path) { return has_format(path, "plan"); }},
    {"graph", [](const io::Path& path) { return has_format(path, "graph"); }},
    {"cluster", [](const io::Path& path) { return has_format(path, "cluster"); }},
    {"problem that dtplan wrote", is_problem},
    {"solution",
     [](const io::Path& path) {
       return has_keys(path, {"solution", "cost"});
     }},
    {"safetensors file that dtplan wrote",
     [](const io::Path& path) { return has_near_start(path, io::kSavedRunMark); }},
    {"timeline", [](const io::Path& path) { return starts_with(path, "{\"traceEvents\": [\n"); }},
    {"report",
     [](const io::Path& path) {
       return has_near_start(path, R"(<meta name="generator" content="dtplan">)");
     }},
    {"report of check or diff", is_comparison},
    {"JUnit report of check", is_junit},
    {"Markdown report of check",
     [](const io::Path& path) { return starts_with(path, "### dtplan check, "); }},
    {"table of bench", [](const io::Path& path) { return starts_with(path, "# dtplan bench"); }},
    {"report of bench",
     [](const io::Path& path) {
       return has_keys(path, {"collectives", "kernels"});
     }},
}};

void check_is_own_kind(const Output& output) {
  const Recognizer& kind = kRecognizers.at(static_cast<size_t>(output.kind));
  try {
    if (kind.recognizes(output.path)) return;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): what cannot be read is of no kind.
  }
  throw InputError("{} is not a {}, so it was left alone; name another file with {}", output.path.string(),
                   kind.noun, output.flag);
}

void check_can_replace(const Output& output) {
  const auto refuse = [&](std::string_view cause) {
    throw InputError("{} {}; name another file with {}", output.path.string(), cause, output.flag);
  };
  const io::Path target = io::link_target(output.path);
  const io::Path folder = target.has_parent_path() ? target.parent_path() : ".";
  std::error_code ignored;
  if (fs::is_directory(target, ignored)) refuse("is a folder");
  if (!fs::is_directory(folder, ignored))
    throw InputError("there is no folder {}; make it, or name another file with {}", folder.string(),
                     output.flag);
  if (fs::is_other(target, ignored)) return;
  if (::access(folder.c_str(), W_OK) != 0) refuse("is in a folder that you cannot write to");
  if (!fs::exists(target, ignored)) return;
  if (::access(target.c_str(), W_OK) != 0) refuse("is read-only, so it was left alone");
  if (fs::file_size(target, ignored) == 0) return;
  if (io::is_same_file(target, "/dev/stdout") || io::is_same_file(target, "/dev/stderr"))
    refuse("is the log that this command appends to, so it was left alone");
  check_is_own_kind(output);
}

/// The shell's redirection stands for a stream.
io::Path behind(const io::Path& path, const char* stream) {
  return path == io::kStandardInput ? io::Path(stream) : path;
}

bool collide(const io::Path& one, const io::Path& other) {
  if (io::output_descriptor(one) && io::output_descriptor(other)) return false;
  if (io::is_same_file(behind(one, "/dev/stdout"), behind(other, "/dev/stdout"))) return true;
  if (io::is_there(one) || io::is_there(other)) return false;
  std::error_code ignored;
  const auto resolved = [&](const io::Path& path) {
    return fs::weakly_canonical(fs::absolute(io::link_target(path)), ignored);
  };
  return resolved(one) == resolved(other);
}

}  // namespace

void guard_outputs(const std::vector<Output>& outputs, const std::vector<io::Path>& inputs) {
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (output->path.empty()) continue;
    if (const std::optional<int> descriptor = io::output_descriptor(output->path)) {
      const int mode = ::fcntl(*descriptor, F_GETFL);
      if (mode < 0 || (mode & O_ACCMODE) == O_RDONLY)
        throw InputError("{} is not open for writing; name a file with {}", output->path.string(),
                         output->flag);
    } else {
      check_can_replace(*output);
    }
    for (const io::Path& input : inputs) {
      if (!io::is_same_file(behind(output->path, "/dev/stdout"), behind(input, "/dev/stdin"))) continue;
      throw InputError("{} is also read by this command{}, so it was left alone; name another file with {}",
                       output->path.string(), input == output->path ? "" : ", as " + input.string(),
                       output->flag);
    }
    for (auto earlier = outputs.begin(); earlier != output; ++earlier) {
      if (earlier->path.empty() || !collide(earlier->path, output->path)) continue;
      throw InputError("{} and {} would both write {}; give each a file of its own", earlier->flag,
                       output->flag, output->path.string());
    }
  }
}

}  // namespace dtplan::app
