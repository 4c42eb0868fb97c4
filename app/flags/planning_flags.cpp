#include "app/flags/planning_flags.h"

#include "app/flags/flag_values.h"
#include "app/flags/model_flags.h"
#include "app/output/plan_results.h"
#include "planner/base/parallel.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"
#include "planner/compare/reordering.h"
#include "planner/search/presets/presets.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/structure.h"
#include "planner/trainers/layout_search.h"

namespace dtplan::app {
namespace {

std::string check_memory(const std::string& text) {
  if (memory_lacks_unit(text))
    return fmt::format("'{}' needs a unit; write the limit as 80GiB, 80GB or 512B, or leave it out", text);
  try {
    if (!text.empty() && lowercase(text) != "none") parse_bytes(text);
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

}  // namespace

void PlanningFlags::add_to(CLI::App& command) {
  std::vector<std::string> strategies = {"auto", "eager", "random"};
  for (const Preset& preset : presets(true)) strategies.emplace_back(preset.name);
  // Any other subcommand would go on to use the plan, which is not what Ctrl-C means.
  keeps_best_on_interrupt_ = command.get_name() == "plan" || command.get_name() == "search";
  threads_ = available_threads();
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return add_value(command, name, type, value, help)->allow_extra_args(false);
  };
  search_flags_ = {
      add("--mesh", mesh_, "AXES|FILE",
          "The device mesh, as dp=8,tp=8 or 8x8; the last axis is the innermost"),
      add("--cluster", cluster_, "NAME|FILE",
          "A GPU such as h100 (the default), with a fabric as in a100+efa, or a cluster file"),
      add("--memory", memory_, "SIZE|none",
          "A limit on a rank's tensors, as 70GiB; by default the plan fits the GPU")
          ->check(check_memory),
      add("--pin", pins_, "GLOB=PLACEMENT",
          "Fixes the tensors that match, as '*q_proj.weight=R,S(0)'; may be repeated"),
      add("--strategy", strategy_, "NAME", "Searches freely (auto), or within a hand-written layout")
          ->transform(CLI::IsMember(strategies))
          ->transform([](const std::string& typed) { return usual_strategy_name(typed); }),
      add("--rules", rules_, "FILE", "Adds or overrides operators; may be repeated"),
      command.add_flag("--train", train_,
                       "Adds the backward pass to a graph whose first output is a scalar loss"),
      command.add_flag("--explicit", explicit_, "Lets only the graph's own redistribute ops communicate"),
      add("--target", target_, "NAME",
          "Keeps to what can run the plan: dtplan's own runtime, PyTorch through the bridge, JAX, or a "
          "trainer")
          ->transform(CLI::IsMember({"dtplan", "torch", "jax", "torchtitan", "megatron"}, CLI::ignore_case)),
      add("--time-limit", time_limit_, "TIME", "Improves the plan for this long, as 10s, and no longer")
          ->transform(seconds_up_to()),
  };
  for (const CLI::Option* flag : recipe_.add_to(command)) search_flags_.push_back(flag);
  for (const CLI::Option* flag : pipeline_.add_to(command)) search_flags_.push_back(flag);
  for (const CLI::Option* flag : framework_.add_to(command)) search_flags_.push_back(flag);
  for (const CLI::Option* flag : trainer_.add_to(command)) search_flags_.push_back(flag);
  command.add_flag("--trace", trace_,
                   "Shows each op with its placements, its local shapes and the moves before it");
  add("--dim", dims_, "NAME=SIZE", "Gives a symbolic size of an export its value; may be repeated");
  add("--seed", seed_, "N", "For --strategy random, seeded inputs and random ops")
      ->transform(count_between(0, INT64_MAX));
  add_threads_flag(command, threads_, "Threads for planning; the plan does not depend on it");
  add_model_flags(command, step_);
  command.get_option("--train")->excludes("--forward");
}

io::Document PlanningFlags::open(const io::Path& path) const {
  io::DimValues dims;
  for (const std::string& dim : dims_) {
    const std::vector<std::string_view> sides = split(dim, '=');
    const std::optional<int64_t> size = sides.size() == 2 ? parse_count(sides[1]) : std::nullopt;
    if (!size || *size < 1)
      throw InputError("--dim '{}': write NAME=SIZE with a positive size, as in s72=8", dim);
    dims[std::string(sides[0])] = *size;
  }
  io::ModelStep step = step_;
  if (const io::SettingsFile* settings = trainer_.settings(target_))
    std::tie(step.usual_batch, step.usual_length) =
        std::pair(settings->launch().batch, settings->launch().length);
  step.is_for_trainer = trainer().has_value();
  return io::open_document(path, {dims, io::open_rules(rules_), step});
}

void PlanningFlags::prepare(Model& model, const io::Path& path) const {
  // A graph that was built from a config has its backward pass already.
  if (train_ && !step_.is_given() && !(trainer() && has_gradients(model.graph)))
    io::in_file(path, [&] { add_backward_pass(model); });
  for (const std::string& pin : pins_)
    at_place([&] { return fmt::format("--pin '{}'", pin); }, [&] { model.pin(pin); });
}

PlanOptions PlanningFlags::options(ProgressLine& progress, const Cluster& cluster) const {
  PlanOptions options{cluster_.empty() ? cluster : io::open_cluster(cluster_), std::nullopt, strategy_,
                      seed(), threads_};
  options.fits_gpu = memory_.empty();
  if (!options.fits_gpu && lowercase(memory_) != "none") options.memory_limit = parse_bytes(memory_);
  options.is_explicit = explicit_;
  options.recipes = recipe_.options();
  pipeline_.add_to(options.recipes);
  options.is_optimizer_outside = !recipe_.names_optimizer();
  options.is_for_pytorch = target_ == "torch";
  if (const std::optional<Trainer> own = trainer()) {
    options = for_trainer(*own, std::move(options));
    // Either trainer can, and a search always wants it to.
    options.cluster.framework.overlaps[static_cast<size_t>(Overlap::matmuls)] = true;
  }
  if (target_ == "jax" && !options.cluster.framework.is_annotated) set_framework("jax", options.cluster);
  framework_.apply(options.cluster, options.is_for_pytorch);
  if (target_ == "jax" && !options.cluster.framework.is_annotated)
    throw InputError("--target jax takes no other --framework");
  if (trainer() && (options.cluster.framework.name != to_string(*trainer()) || explicit_ || !pins_.empty()))
    throw InputError("{} takes no pins, no --explicit and no other --framework", to_string(*trainer()));
  if (time_limit_ > 0) options.time_limit_s = time_limit_;
  options.start = start_;
  if (keeps_best_on_interrupt_) options.stop = &stop_on_interrupt();
  options.on_progress = [&](const std::string& doing) { progress.show(doing); };
  return options;
}

PlannedProgram PlanningFlags::plan(Model model, const io::Path& path, ProgressLine& progress,
                                   ProblemObserver on_problem, const Guide& guide) const {
  const Plan* repriced = guide.where == Guide::Where::possible ? &guide.old->plan : nullptr;
  if (trainer_.gpus() > 0 && !trainer_.has_settings())
    throw InputError("--gpus is for --settings; give --mesh, or choose one with 'dtplan search'");
  if (repriced != nullptr && !model.mesh) model.mesh = repriced->mesh.whole();
  if (!mesh_.empty()) model.mesh = io::open_mesh(mesh_);
  if (!model.mesh && !trainer_.has_settings())
    throw InputError("{} has no mesh; give one, as in --mesh dp=8,tp=8", path.string());
  std::optional<Mesh> mesh;
  if (!trainer_.has_settings())
    mesh = pipeline_.apply(*model.mesh, guide.old != nullptr ? &guide.old->plan.mesh : nullptr);
  std::optional<Model> forward = train_ && guide.old != nullptr ? std::optional(model) : std::nullopt;
  prepare(model, path);
  if (forward && adopt_forward_order(*forward, model, guide.old->plan.source_model())) {
    model = std::move(*forward);
    prepare(model, path);
  }
  PlanOptions chosen = repriced != nullptr ? options(progress, repriced->cluster) : options(progress);
  if (guide.keeps_prices) chosen.cluster = guide.old->plan.cluster;
  chosen.on_problem = std::move(on_problem);
  if (const std::optional<TrainerLayout> layout = given_layout(model, chosen)) {
    mesh = layout->mesh();
    chosen = layout->applied_to(std::move(chosen));
  }
  return io::in_file(path, [&] {
    if (trainer() && !trainer_.has_settings())
      return search_layouts(std::move(model), *trainer(), chosen, {mesh->gpu_count()}, mesh).best;
    return guide.old == nullptr || trainer() ? make_plan(std::move(model), *mesh, chosen)
                                             : make_plan(std::move(model), *mesh, chosen, guide);
  });
}

int PlanningFlags::gpus() const {
  const io::SettingsFile* settings = trainer_.settings(target_);
  return settings != nullptr ? static_cast<int>(settings->launch().degrees.gpus()) : trainer_.gpus();
}

std::optional<TrainerLayout> PlanningFlags::given_layout(const Model& model,
                                                         const PlanOptions& options) const {
  io::SettingsFile* settings = trainer_.settings(target_);
  if (settings == nullptr) return std::nullopt;
  return settings->layout(DecoderFacts(*make_step(model)), options, trainer_.ignored());
}

void PlanningFlags::trace(const PlannedProgram& planned, bool is_json) const {
  if (!trace_) return;
  const std::string text = trace_text(planned.program) + "\n";
  if (is_json) {
    std::fputs(text.c_str(), stderr);
  } else {
    print(text);
  }
}

void PlanningFlags::refuse_for_finished_plan(const io::Path& path) const {
  for (const CLI::Option* flag : search_flags_) {
    if (flag->count() == 0) continue;
    throw InputError("{} is a plan already, so {} cannot change it; leave the flag out, or name the graph",
                     path.string(), flag->get_name());
  }
}

}  // namespace dtplan::app
