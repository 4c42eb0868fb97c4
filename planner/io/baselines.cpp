#include "planner/io/baselines.h"

#include <algorithm>

#include "planner/base/text.h"
#include "planner/io/plans/origin_json.h"
#include "planner/io/plans/plan_json.h"

namespace dtplan::io {
namespace {

namespace fs = std::filesystem;

bool holds_a_plan(const Path& path) {
  const std::string name = lowercase(path.filename().string());
  if (!name.ends_with(".json") && !name.ends_with(".json.gz")) return false;
  try {
    std::string text = read_text(path);
    if (text.find("\"dtplan.plan/") == std::string::npos) return false;
    const Json json = parse_json(std::move(text));
    return json.contains("format") && compact(json["format"]).starts_with("\"dtplan.plan/");
  } catch (const InputError&) {
    return true;
  }
}

std::vector<Path> plans_in(const Path& folder) {
  std::vector<Path> plans;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(ignored) && holds_a_plan(entry->path())) {
      plans.push_back(entry->path());
    }
  }
  if (error) throw InputError("cannot list it: {}; check its permissions", error.message());
  if (plans.empty())
    throw InputError("it holds no plan; write one there with 'dtplan plan GRAPH -o FILE.json'");
  std::ranges::sort(plans);
  return plans;
}

}  // namespace

std::vector<Path> find_baselines(const std::vector<std::string>& files_or_folders) {
  std::vector<Path> baselines;
  for (const Path path : files_or_folders) {
    std::error_code ignored;
    for (const Path& plan : fs::is_directory(path, ignored) ? in_file(path, [&] { return plans_in(path); })
                                                            : std::vector{path}) {
      if (std::ranges::count(baselines, plan.lexically_normal(), &Path::lexically_normal) == 0)
        baselines.push_back(plan);
    }
  }
  return baselines;
}

Document open_old_plan(const Path& path) {
  try {
    return open_plan(path);
  } catch (const Rejection&) {
    return in_file(path, [&]() -> Document {
      Json json = parse_json(read_text(path));
      const Field document(json);
      if (document.find("summary") && json["summary"].is_object()) {
        for (const char* derived : kDerivedSummaryKeys) json["summary"].erase(derived);
      }
      return {plan_from_json(document), {}, open_origin(path)};
    });
  }
}

Origin open_origin(const Path& plan) {
  return in_file(plan, [&] {
    const Json json = parse_json(read_text(plan));
    const Field document(json);
    document["format"];  // Throws if it is left out, which expect_format() allows.
    document.expect_format("dtplan.plan/1");
    const std::optional<Field> origin = document.find("origin");
    return origin ? origin_from_json(*origin, plan.parent_path()) : Origin{};
  });
}

void check_report_destination(const Path& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return;
  const std::string text = in_file(path, [&] { return read_text(path); });
  const bool is_data = trim(text).starts_with('{') || text.starts_with("PK");
  if (is_data && !text.starts_with("{\n  \"ok\": ") && !text.starts_with("{\n  \"before\": "))
    throw InputError("{} is not a report, so it was left alone; name another file", path.string());
}

}  // namespace dtplan::io
