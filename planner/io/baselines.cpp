#include "planner/io/baselines.h"

#include <algorithm>
#include <set>

#include "planner/base/text.h"
#include "planner/io/text/json.h"
#include "planner/io/text/json_text.h"

namespace dtplan::io {
namespace {

namespace fs = std::filesystem;

/// A file that never names the plan format is parsed only if it is smaller than this, to see whether it is
/// what is left of one. A plan names its format early, so a longer remnant would have kept the name.
constexpr size_t kLongestRemnant = size_t{1} << 16;

bool has_json_name(const Path& path) {
  const std::string name = lowercase(path.filename().string());
  return name.ends_with(".json") || name.ends_with(".json.gz");
}

/// Only sound JSON of another kind is known not to be a baseline.
bool may_hold_a_plan(const Path& path) {
  // The shell has just emptied it, for this command's report.
  std::error_code ignored;
  if (fs::is_empty(path, ignored) && (is_same_file(path, "/dev/stdout") || is_same_file(path, "/dev/stderr")))
    return false;
  try {
    std::string text = read_text(path);
    if (text.size() > kLongestRemnant && text.find("dtplan.plan") == std::string::npos &&
        text.find("\"steps\"") == std::string::npos)
      return other_format_of(text) != nullptr;
    const Json json = parse_json(std::move(text));
    if (json.empty() || (json.contains("steps") && json.contains("graph"))) return true;
    return json.contains("format") && compact(json["format"]).starts_with("\"dtplan.plan/");
  } catch (const InputError&) {
    return true;
  }
}

/// `visited` has the real paths of the folders seen so far, since links may form a loop.
void add_plans_in(const Path& folder, std::set<Path>& visited, std::vector<Path>& plans) {
  std::error_code error;
  if (!visited.insert(fs::canonical(folder, error)).second) return;
  std::vector<Path> entries;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.')) entries.push_back(entry->path());
  }
  if (error) throw InputError("cannot list {}: {}; check its permissions", folder.string(), error.message());
  // A folder that is also reached by a link goes by its own name, where the two are side by side.
  std::ranges::sort(entries, {},
                    [&](const Path& path) { return std::pair(fs::is_symlink(path, error), path); });
  for (const Path& path : entries) {
    const fs::file_status status = fs::status(path, error);
    if (fs::is_directory(status)) {
      add_plans_in(path, visited, plans);
    } else if (!fs::exists(status)) {  // A link to nothing may have stood for a baseline, or for a folder.
      if (has_json_name(path) || !path.has_extension()) plans.push_back(path);
    } else if (fs::is_regular_file(status) && has_json_name(path) && may_hold_a_plan(path)) {
      plans.push_back(path);
    }
  }
}

std::vector<Path> plans_in(const Path& folder) {
  std::set<Path> visited;
  std::vector<Path> plans;
  add_plans_in(folder, visited, plans);
  if (plans.empty())
    throw InputError("{}: it holds no plan; write one there with 'dtplan plan GRAPH -o FILE.json'",
                     folder.string());
  std::ranges::sort(plans);
  return plans;
}

}  // namespace

std::vector<Path> find_baselines(const std::vector<std::string>& files_or_folders) {
  std::vector<Path> baselines;
  std::set<Path> seen;
  for (const Path path : files_or_folders) {
    std::error_code ignored;
    for (const Path& plan : fs::is_directory(path, ignored) ? plans_in(path) : std::vector{path}) {
      const Path folder = fs::weakly_canonical(fs::absolute(plan, ignored).parent_path(), ignored);
      if (seen.insert(folder / plan.filename()).second) baselines.push_back(plan);
    }
  }
  return baselines;
}

}  // namespace dtplan::io
