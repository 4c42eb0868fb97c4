#include "planner/trainers/layout_search.h"

#include <cmath>
#include <list>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/presets.h"
#include "planner/search/recipe_search.h"

namespace dtplan {
namespace {

std::vector<int> divisors_of(int64_t number, int64_t most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

class LayoutSearch {
 public:
  LayoutSearch(Model model, Trainer trainer, const PlanOptions& options)
      : trainer_(trainer), options_(options), plain_(make_step(std::move(model))), facts_(*plain_) {
    options_.threads = 1;
    options_.on_progress = nullptr;
    options_.stop = nullptr;
    options_.time_limit_s.reset();
    options_.recipes.balances_microbatches = facts_.experts > 0;
    const RecipeOptions& given = options.recipes;
    check_fp8(options);
    // torchtitan is compiled, and either overlaps its matmuls, unless the schedule rules that out.
    options_.recipes.is_fused = given.is_fused || !given.schedule || *given.schedule < ScheduleKind::zb_v;
    options_.cluster.framework.overlaps[static_cast<size_t>(Overlap::matmuls)] &= options_.recipes.is_fused;
    levels_ = {Recompute::none, trainer == Trainer::torchtitan ? Recompute::selective : Recompute::mlp,
               Recompute::full};
    if (trainer == Trainer::megatron && facts_.experts > 0)
      levels_.insert(levels_.begin() + 1, Recompute::pointwise);
    if (given.recompute) levels_ = {*given.recompute};
    for (const Recompute level : levels_) {
      RecipeOptions recipes = options_.recipes;
      recipes.recompute = level;
      catalogs_.push_back(std::make_unique<StepCatalog>(plain_, recipes, options_.cluster));
    }
  }

  MeshRanking run(const MeshSearchOptions& search, const std::optional<Mesh>& mesh,
                  const PlanOptions& given) {
    const int gpus = search.gpus;
    has_mesh_ = mesh.has_value();
    for (const Degrees& degrees :
         mesh ? std::vector{degrees_of(*mesh, facts_.experts > 0)} : all_degrees(gpus)) {
      if (degrees.pp > 1 && search.pipeline_axis.empty()) continue;
      for (const Sharding sharding : shardings_for(degrees)) add({trainer_, degrees, sharding}, 0, 0);
    }
    // A trial takes about half a second for each 10,000 ops. The estimates are seldom wrong by more than a
    // few places.
    const int most = std::clamp(80'000 / count(plain_->graph().nodes), 4, 12);
    while (count(fitting_) < most && count(trials_) < (fitting_.empty() ? 3 : 2) * most) {
      std::vector<Trial*> wave;
      while (count(wave) < 2 && take()) wave.push_back(&trials_.back());
      if (wave.empty()) break;
      if (given.on_progress) given.on_progress("planning on " + to_string(wave[0]->family->mesh));
      parallel_for(count(wave), given.threads, [&](int index) { screen(*wave[index]); });
      for (Trial* trial : wave) enter(*trial);
      if (!fitting_.empty() && given.stop != nullptr && *given.stop) break;
    }
    if (fitting_.empty()) fail(gpus, mesh);
    return finish(given.threads);
  }

 private:
  /// Layouts that differ only in micro-batches, schedule and stages.
  struct Family {
    TrainerLayout layout;
    int level;
    double time;  ///< No proposal of it is estimated to take less.
    Mesh mesh;
    PlanOptions options{};
    std::optional<PipelineRecipes> recipes{};
    int plans = 0;
    double room = 1;  ///< See rooms_.
  };
  struct Trial {
    Trial(Family* of, PlanOptions given, double time, double bytes)
        : family(of), options(std::move(given)), estimate(time), estimated_bytes(bytes) {}

    Family* family;
    PlanOptions options;
    double estimate, estimated_bytes;
    std::optional<Deadline> deadline{};
    std::optional<RecipeSearch> search{};
    std::optional<PlannedProgram> planned{};

    double time() const { return static_cast<double>(search->best().summary().step_time); }
    /// What it may take once its buckets are tuned. That has won back most of a short wait for weights and
    /// gradients, and under half of a long one.
    double promise() const {
      const double exposed = search->best().exposed();
      return time() * (1 - std::min(0.75 * exposed, 0.03 + 0.45 * exposed));
    }
  };

  std::vector<Degrees> all_degrees(int gpus) const {
    // With fewer tokens on a rank, matmuls are too small. No published run has fewer.
    constexpr int64_t kLeastContext = 2048;
    constexpr int kMostTensor = 16;
    const int domain = options_.cluster.levels.front().gpus;
    std::vector<Degrees> all;
    for (const int pp : divisors_of(gpus, facts_.layers)) {
      if (options_.recipes.asks_for_pipeline() && pp == 1) continue;
      for (const int tp : divisors_of(gpus / pp, std::min(kMostTensor, domain == 0 ? gpus : domain))) {
        for (const int cp :
             divisors_of(gpus / pp / tp, std::max<int64_t>(1, facts_.length / kLeastContext))) {
          const int data = gpus / pp / tp / cp;
          for (const int ep : divisors_of(gpus / pp, std::max<int64_t>(1, facts_.experts))) {
            all.push_back({pp, 1, data, cp, tp, ep});
            // Hybrid sharding keeps FSDP's gathers in a node, or in a few.
            for (const int group : {domain, 8 * domain}) {
              const int dp = group / (cp * tp);
              if (trainer_ == Trainer::torchtitan && pp == 1 && dp > 0 && dp < data && data % dp == 0)
                all.push_back({pp, data / dp, dp, cp, tp, ep});
            }
          }
        }
      }
    }
    return all;
  }

  std::vector<Sharding> shardings_for(const Degrees& degrees) const {
    if (const Preset* preset = find_preset(options_.strategy)) return {sharding_of(*preset)};
    if (degrees.gpus() == 1) return {Sharding::none};
    if (degrees.pp > 1) return {Sharding::optimizer};
    if (trainer_ == Trainer::torchtitan) return {Sharding::parameters, Sharding::gradients};
    return {Sharding::optimizer, Sharding::parameters};
  }

  void add(TrainerLayout layout, int level, double time) {
    layout.recipe = options_.recipes;
    layout.recipe.recompute = levels_[level];
    layout.framework = options_.cluster.framework;
    // Experts' overlap is for the layouts that have it.
    layout.framework.overlaps[static_cast<size_t>(Overlap::experts)] &= layout.degrees.ep > 1;
    if (const std::string obstacle = layout.obstacle(facts_); !obstacle.empty()) {
      if (obstacle_.empty()) obstacle_ = obstacle;
      return;
    }
    const Mesh mesh = layout.mesh();
    families_.push_back({std::move(layout), level, time, mesh});
  }

  /// Starts its estimates. The next level of recomputation is no faster than its first.
  void open(Family& family) {
    family.options = family.layout.applied_to(options_);
    family.options.recipes.allows = [&family, this](const ScheduleShape& shape) {
      TrainerLayout layout = family.layout;
      layout.recipe.microbatches = shape.microbatches;
      layout.recipe.schedule = shape.kind;
      // With several samples in a micro-batch, cp would gain more as dp.
      return (layout.degrees.cp == 1 || has_mesh_ || layout.microbatch_size(facts_) == 1 ||
              options_.recipes.microbatches) &&
             layout.obstacle(facts_).empty();
    };
    try {
      family.time =
          family.recipes.emplace(*catalogs_[family.level], family.mesh, family.options).least_time();
    } catch (const InputError& error) {
      if (obstacle_.empty()) obstacle_ = error.what();
      family.time = INFINITY;
    }
  }

  /// Layouts with the same kinds of parallelism are misjudged alike.
  static int kind_of(const Family& family) {
    const auto& [pp, replicas, dp, cp, tp, ep] = family.layout.degrees;
    return (pp > 1 ? 1 : 0) + (cp > 1 ? 2 : 0) + (tp > 1 ? 4 : 0) + (ep > 1 ? 8 : 0) +
           (family.layout.sharding == Sharding::parameters ? 16 : 0);
  }

  /// Its estimate, corrected by the trials so far.
  double expected_time(const Family& family) const {
    const auto own = ratios_.find(kind_of(family));
    // Near the least that simulated steps have been of their estimates. Sends and context cost more.
    const Degrees& degrees = family.layout.degrees;
    // A reduction that runs once is estimated as if none of it were hidden.
    const bool reduces_once = family.layout.sharding != Sharding::parameters;
    const double usual = (degrees.pp > 1 ? 1.02 : reduces_once ? 0.9 : 0.96) * (degrees.cp > 1 ? 1.05 : 1);
    return family.time * (own != ratios_.end() ? own->second : usual);
  }

  /// Adds the next trial, if any may still win.
  bool take() {
    // How far an estimate may be too high, beside what the trials so far have shown.
    constexpr double kDoubt = 1.03;
    constexpr int kMostOfAFamily = 2;
    while (!families_.empty()) {
      Family& first =
          *std::ranges::min_element(families_, {}, [&](const Family& one) { return expected_time(one); });
      if (std::isinf(first.time) ||
          (!fitting_.empty() && expected_time(first) > kDoubt * fitting_[0]->time()))
        break;
      if (!first.recipes) {
        open(first);
        continue;
      }
      if (first.plans == 0 && !opened_deeper_.contains(&first) && first.level + 1 < count(levels_)) {
        opened_deeper_.insert(&first);
        // Recomputing anything takes about this much longer.
        constexpr double kLeastCost = 1.03;
        add(first.layout, first.level + 1, kLeastCost * first.time);
      }
      if (const auto room = rooms_.find(kind_of(first)); room != rooms_.end() && room->second < first.room)
        first.recipes->scale_room(room->second / std::exchange(first.room, room->second));
      if (first.recipes->sharpen()) {
        first.time = first.recipes->least_time();
        continue;
      }
      const std::optional<PipelineRecipes::Proposal> next = first.recipes->next();
      first.time = next && ++first.plans < kMostOfAFamily ? first.recipes->least_time() : INFINITY;
      if (!next) continue;
      if (const std::optional<TrainerLayout> layout = completed(first.layout, next->recipe)) {
        trials_.emplace_back(&first, layout->applied_to(options_), next->step_time, next->bytes);
        return true;
      }
    }
    return false;
  }

  std::optional<TrainerLayout> completed(TrainerLayout layout, const Recipe& recipe) const {
    layout.recipe.microbatches = recipe.microbatches;
    if (recipe.pipeline) {
      layout.recipe.schedule = recipe.pipeline->kind;
      layout.recipe.virtual_stages = recipe.pipeline->virtual_stages();
      layout.recipe.stage_layers = layers_by_stage(*recipe.pipeline, catalogs_[0]->layer_starts(false));
    }
    const bool is_whole = !recipe.pipeline || !layout.recipe.stage_layers.empty();
    return is_whole && layout.obstacle(facts_).empty() ? std::optional(std::move(layout)) : std::nullopt;
  }

  void screen(Trial& trial) const {
    const Deadline& deadline = trial.deadline.emplace(trial.options, count(plain_->graph().nodes));
    trial.search
        .emplace(*catalogs_[trial.family->level], trial.family->mesh, trial.options, deadline,
                 RecipeSearch::Terms{RecipeSearch::kUsual, true})
        .screen();
  }

  void enter(Trial& trial) {
    const Mesh& mesh = trial.family->mesh;
    if (!trial.search->has_plan()) {
      dismissed_.push_back(
          {mesh, fmt::format("needs {} a rank, as {} with recompute {}",
                             format_bytes(trial.search->best().least_memory()), trial.options.strategy,
                             to_string(levels_[trial.family->level]))});
      // With some slack, so that what barely fits is still tried.
      const double room =
          1.04 * trial.estimated_bytes / static_cast<double>(trial.search->best().least_memory());
      rooms_.emplace(kind_of(*trial.family), std::clamp(room, 0.75, 1.0));
      trial.search.reset();
      return;
    }
    logging::debug("{} was estimated at {}, and takes {}", to_string(mesh),
                   format_time(std::llround(trial.estimate)), format_time(std::llround(trial.time())));
    const double ratio = trial.promise() / trial.estimate;
    double& own = ratios_.emplace(kind_of(*trial.family), ratio).first->second;
    own = std::min(own, ratio);
    fitting_.insert(std::ranges::upper_bound(fitting_, trial.time(), {}, &Trial::time), &trial);
  }

  /// Refines the fastest, and the most promising of the others, as make_plan() would.
  MeshRanking finish(int threads) {
    std::vector<Trial*> leaders = {fitting_[0]};
    const auto other = std::ranges::min_element(fitting_.begin() + 1, fitting_.end(), {}, &Trial::promise);
    if (other != fitting_.end() && (*other)->promise() < fitting_[0]->time()) leaders.push_back(*other);
    parallel_for(count(leaders), threads, [&](int index) {
      leaders[index]->search->refine();
      leaders[index]->search->break_ties();
    });
    Trial& best = **std::ranges::min_element(leaders, {}, &Trial::time);
    std::vector<RankedMesh> ranked;
    std::erase(fitting_, &best);
    std::ranges::stable_sort(fitting_, {}, &Trial::time);
    fitting_.insert(fitting_.begin(), &best);
    parallel_for(count(fitting_), threads,
                 [&](int index) { fitting_[index]->planned = fitting_[index]->search->finish(); });
    for (const Trial* trial : fitting_) {
      const Plan& plan = trial->planned->plan;
      ranked.push_back({trial->family->mesh, plan.recipe(), plan.summary, throughput(plan), plan.memory_limit,
                        plan.strategy});
    }
    // As from make_plan(), the plan's graph names its mesh.
    auto& [plan, program] = best.planned.value();
    Model model = *plain_->source;
    model.mesh = plan.mesh.whole();
    plan.step = program.step = make_step(std::move(model), plan.recipe());
    return {std::move(*best.planned), std::move(ranked), {}, std::move(dismissed_), best.estimate};
  }

  [[noreturn]] void fail(int gpus, const std::optional<Mesh>& mesh) const {
    const std::string where = mesh ? to_string(*mesh) : fmt::format("{} GPUs", gpus);
    if (std::ranges::none_of(families_, [](const Family& one) { return one.recipes.has_value(); }))
      throw Rejection("{} cannot run this on {}: {}", to_string(trainer_), where, obstacle_);
    throw Rejection(
        "nothing that {} can run fits on {}; give more GPUs or shorter sequences, or plan without --target",
        to_string(trainer_), where);
  }

  Trainer trainer_;
  PlanOptions options_;
  StepPtr plain_;
  DecoderFacts facts_;
  std::vector<Recompute> levels_;
  std::vector<std::unique_ptr<StepCatalog>> catalogs_;  ///< By level.
  std::list<Family> families_;
  std::set<const Family*> opened_deeper_;
  std::string obstacle_;
  bool has_mesh_ = false;
  std::list<Trial> trials_;
  std::vector<Trial*> fitting_;   ///< The fastest first.
  std::map<int, double> ratios_;  ///< By kind, the least that a simulated step has been of its estimate.
  std::map<int, double> rooms_;   ///< By kind, the share of the memory that estimates may count on.
  std::vector<MeshRanking::Dismissed> dismissed_;
};

}  // namespace

MeshRanking search_layouts(Model model, Trainer trainer, const PlanOptions& options,
                           const MeshSearchOptions& search, const std::optional<Mesh>& mesh) {
  if (options.strategy != "auto" && find_preset(options.strategy) == nullptr)
    throw InputError("{} has no strategy {}; leave --strategy out", to_string(trainer), options.strategy);
  if (!model.tensor_pins.empty() || !model.output_pins.empty())
    throw InputError("{} takes no pinned placements; take them out of the graph", to_string(trainer));
  model.mesh.reset();
  return LayoutSearch(std::move(model), trainer, options).run(search, mesh, options);
}

PlanOptions without_trainers_limits(PlanOptions options) {
  RecipeOptions& recipes = options.recipes;
  recipes.is_fused = recipes.fuses_model = true;
  recipes.recomputed_share = 1;
  recipes.microbatches = recipes.virtual_stages = recipes.loss_chunks = recipes.key_head_copies =
      std::nullopt;
  recipes.recompute.reset();
  recipes.schedule.reset();
  recipes.stage_layers.clear();
  options.strategy = "auto";
  options.cluster.framework.context = ContextMethod::any;
  options.on_problem = nullptr;
  return options;
}

}  // namespace dtplan
