#include "app/flags/pipeline_flags.h"

#include "app/flags/flag_values.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan::app {
namespace {

/// Reads "1,2x30,0".
std::vector<int> stage_layers_from(const std::string& text) {
  constexpr int kMaxLayers = 100'000;
  std::vector<int> layers;
  const std::string lower = lowercase(text);
  for (const std::string_view part : split(lower, ',')) {
    const std::vector<std::string_view> sides = split(part, 'x');
    const int64_t each = sides.empty() ? -1 : parse_count(sides[0]).value_or(-1);
    const int64_t stages = sides.size() == 2 ? parse_count(sides[1]).value_or(0) : 1;
    if (sides.size() > 2 || each < 0 || each > kMaxLayers || stages < 1 ||
        stages > kMaxStages - count(layers))
      throw InputError(
          "--stage-layers '{}': give each stage's layers, as in 7,8x3,0 for five stages; {} at most", text,
          kMaxStages);
    layers.insert(layers.end(), stages, static_cast<int>(each));
  }
  return layers;
}

bool is_pp(const MeshAxis& axis) { return lowercase(axis.name) == "pp"; }

}  // namespace

std::vector<const CLI::Option*> PipelineFlags::add_to(CLI::App& command) {
  std::vector<std::string> schedules = {"auto"};
  schedules.insert(schedules.end(), kScheduleNames.begin(), kScheduleNames.end());
  return {
      add_value(command, "--pipeline", "AXIS|none", axis_,
                "The mesh axis that holds stages; by default one named pp"),
      add_value(command, "--schedule", "NAME", schedule_, "The order of a pipeline's tasks; by default auto")
          ->transform(CLI::IsMember(schedules, CLI::ignore_case)),
      add_value(command, "--virtual-stages", "N", virtual_stages_,
                "The stages that each rank of a pipeline has")
          ->transform(count_between(1, kMaxStages)),
      add_value(
          command, "--stage-layers", "LIST", stage_layers_,
          "The layers of each stage, as 7,8x3,0; the first has the embedding too, and the last the head")};
}

void PipelineFlags::add_to(RecipeOptions& options) const {
  if (schedule_ != "auto")
    options.schedule =
        static_cast<ScheduleKind>(std::ranges::find(kScheduleNames, schedule_) - kScheduleNames.begin());
  if (virtual_stages_ > 0) options.virtual_stages = virtual_stages_;
  if (!stage_layers_.empty()) options.stage_layers = stage_layers_from(stage_layers_);
}

bool PipelineFlags::forbids_pipeline() const { return lowercase(axis_) == "none"; }

Mesh PipelineFlags::apply(const Mesh& mesh, const Mesh* old) const {
  if (forbids_pipeline()) return mesh;
  if (!axis_.empty()) return at_place([] { return "--pipeline"; }, [&] { return mesh.with_pipeline(axis_); });
  if (old != nullptr && old->has_pipeline() &&
      std::ranges::count(mesh.axes(), old->pipeline_axis().name, &MeshAxis::name) > 0)
    return mesh.with_pipeline(old->pipeline_axis().name);
  const auto shards = [](const MeshAxis& axis) { return is_pp(axis) && axis.size > 1; };
  const auto named = std::ranges::find_if(mesh.axes(), is_pp);
  if (named == mesh.axes().end() || (old != nullptr && std::ranges::any_of(old->axes(), shards))) return mesh;
  return mesh.with_pipeline(named->name);
}

}  // namespace dtplan::app
