#include "planner/explain/replanning.h"

#include <algorithm>

#include "planner/base/parallel.h"
#include "planner/compare/following.h"
#include "planner/search/presets/presets.h"

namespace dtplan {
namespace {

/// Whether two strategies allow the same plans on this mesh.
bool are_the_same(const std::string& a, const std::string& b, const Plan& plan) {
  const auto is_preset = [](const std::string& name) { return find_preset(name) != nullptr; };
  const auto axes_of = [&](const std::string& name) {
    PresetAxes own = preset_named(name).on(plan.mesh);
    if (plan.recipe().optimizer == Optimizer::none) own.state_axes = own.gradient_axes = own.sharding_axes;
    return own;
  };
  return a == b || (is_preset(a) && is_preset(b) && axes_of(a) == axes_of(b));
}

}  // namespace

PlannedProgram plan_with_pins(const PlannedProgram& planned, const std::vector<std::string>& pins,
                              const PlanOptions& options) {
  Model model = planned.plan.source_model();
  for (const std::string& pin : pins)
    at_place([&] { return fmt::format("'{}'", pin); }, [&] { model.pin(pin); });
  return make_plan(std::move(model), planned.plan.mesh, options, {&planned});
}

std::vector<Rival> plan_rivals(const Plan& plan, const PlanOptions& options) {
  std::vector<Rival> rivals = {{{plan.strategy}, plan.summary, plan.recipe()}};
  std::vector<std::string> names = {"auto"};
  for (const Preset& preset : presets(plan.step->routed != nullptr)) names.emplace_back(preset.name);
  for (const std::string& name : names) {
    const auto same = std::ranges::find_if(
        rivals, [&](const Rival& rival) { return are_the_same(rival.strategies[0], name, plan); });
    if (same == rivals.end()) {
      rivals.push_back({{name}});
    } else if (name != plan.strategy) {
      same->strategies.push_back(name);
    }
  }
  // Much of planning is serial, so a few at once are faster; more would take too much memory.
  const int at_once = std::min(options.threads, 4);
  parallel_for(count(rivals) - 1, at_once, [&](int place) {
    Rival& rival = rivals[place + 1];
    PlanOptions own = options;
    own.strategy = rival.strategies[0];
    own.threads = options.threads / at_once;
    if (options.on_progress)
      own.on_progress = [&](const std::string& doing) { options.on_progress(own.strategy + ": " + doing); };
    try {
      const Plan made = make_plan(plan.source_model(), plan.mesh, own).plan;
      rival.summary = made.summary;
      rival.recipe = made.recipe();
    } catch (const Rejection& rejection) {
      rival.refusal = rejection.what();
    }
  });
  return rivals;
}

}  // namespace dtplan
