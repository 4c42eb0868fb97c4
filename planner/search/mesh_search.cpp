#include "planner/search/mesh_search.h"

#include <algorithm>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/presets.h"
#include "planner/search/recipe_search.h"

namespace dtplan {
namespace {

/// Meshes are planned so many at a time, whatever the threads, so that each is pruned by the same best time.
constexpr int kWave = 2;
/// The beam's width is this over the graph's ops, and at least 2, so that refining takes about as long for
/// any graph.
constexpr int kOpsToRefine = 30'000;
/// A recipe is planned for a gain of one tie. Later meshes get fewer plans, as they have a time to beat, and
/// a free search on three axes gets one, as each is slow.
constexpr RecipeSearch::Budget kFirst{0.005, 4}, kLater{0.005, 3}, kOnce{0, 1};

Mesh mesh_of(const std::vector<int>& sizes) {
  if (sizes.size() == 1) return Mesh({{"all", sizes[0]}});
  if (sizes.size() == 2) return Mesh({{"outer", sizes[0]}, {"inner", sizes[1]}});
  return Mesh({{"outer", sizes[0]}, {"middle", sizes[1]}, {"inner", sizes[2]}});
}

std::vector<int> proper_divisors(int number) {
  std::vector<int> divisors;
  for (int divisor = 2; divisor < number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

RankedMesh ranked(const ShardedStep& plan, const Summary& summary, std::optional<int64_t> memory_limit) {
  return {plan.mesh, plan.recipe(), summary,
          throughput(plan.source_model().graph, summary.step_time, plan.mesh, plan.cluster), memory_limit};
}

RankedMesh ranked(const StepPlanner& planner) {
  return ranked(planner.setting(), planner.summary(), planner.memory_limit());
}

class MeshSearch {
 public:
  MeshSearch(Model model, const PlanOptions& options, const MeshSearchOptions& search)
      : options_(options),
        serial_(options),
        search_(search),
        max_leaders_(std::max(2, kOpsToRefine / (1 + count(model.graph.nodes)))),
        deadline_(options, count(model.graph.nodes)),
        steps_(std::move(model), recipes_in_step(options), options.cluster) {
    serial_.threads = 1;
    serial_.on_progress = nullptr;
    const int domain = options.cluster.levels.front().gpus;
    domain_ = domain == 0 ? search.gpus : domain;
    const Preset* preset = find_preset(options.strategy);
    wanted_axes_ = preset != nullptr ? preset->axes_needed() : kNone;
    splits_experts_ = preset != nullptr && preset->has_expert_axis;
  }

  MeshRanking run() {
    screen_all();
    if (is_cut_short_ && (leaders_.empty() || !best().fits())) deadline_.fail_for_want_of_a_plan();
    if (options_.on_progress) options_.on_progress("refining the best plan");
    refine_leaders();
    std::vector<RankedMesh> leaner;
    if (search_.traces_memory && best().fits()) leaner = leaner_plans(best());
    if (options_.time_limit_s) best().search.persist();
    MeshRanking ranking{best().search.finish(), std::move(meshes_), std::move(leaner), std::move(dismissed_)};
    Plan& plan = ranking.best.plan;
    if (is_cut_short_ && !std::exchange(plan.is_cut_short, true) && !deadline_.is_interrupted())
      deadline_.warn_of_early_end();
    *std::ranges::find(ranking.meshes, plan.mesh, &RankedMesh::mesh) =
        ranked(plan, plan.summary, plan.memory_limit);
    std::ranges::stable_sort(ranking.meshes, {}, [&](const RankedMesh& one) {
      return std::pair(one.mesh != plan.mesh, one.summary.step_time);
    });
    return ranking;
  }

 private:
  /// A search refers to its mesh, so they are kept together.
  struct Entrant {
    Entrant(Mesh own, StepCatalog& steps, const PlanOptions& options, const Deadline& deadline,
            const RecipeSearch::Terms& terms)
        : mesh(std::move(own)), search(steps, mesh, options, deadline, terms) {}
    bool fits() const { return search.has_plan(); }
    /// Those that fit come first.
    std::pair<bool, int64_t> rank() const {
      return {!fits(), fits() ? search.best().summary().step_time : search.best().least_memory()};
    }
    Mesh mesh;
    RecipeSearch search;
    bool has_broken_ties = false;
  };

  struct Estimated {
    Mesh mesh;
    double step_time;
  };

  void screen_all() {
    // The estimates' error. Meshes of the other kind are planned if they are estimated to be this near.
    constexpr double kNear = 1.1;
    std::vector<Estimated> pipelines = best_estimates(pipelined_meshes());
    const auto screen_pipelines = [&] {
      std::vector<Mesh> meshes;
      for (const auto& [mesh, time] : std::exchange(pipelines, {})) {
        if (leaders_.empty() || !best().fits() || time < static_cast<double>(best().rank().second))
          meshes.push_back(mesh);
      }
      screen(meshes);
    };
    if (options_.recipes.asks_for_pipeline()) {
      if (pipelines.empty())
        throw Rejection(
            "no pipeline of that kind is estimated to fit on {} GPUs; give more, or try a mesh with 'dtplan "
            "plan'",
            search_.gpus);
      return screen_pipelines();
    }
    std::vector<Mesh> coarse = wanted_axes_ == 3 ? std::vector<Mesh>{} : coarse_meshes();
    if (!pipelines.empty() && best_estimates(coarse, kNear * pipelines[0].step_time).empty()) {
      screen_pipelines();
      if (!leaders_.empty() && best().fits()) {
        for (const Mesh& mesh : coarse) dismissed_.push_back({mesh, "is estimated to be over 10% slower"});
        return;
      }
    }
    screen(coarse);
    if (search_.max_axes >= 3 && (wanted_axes_ == kNone || wanted_axes_ == 3)) screen(fine_meshes());
    screen_pipelines();
    if (leaders_.empty() && !is_cut_short_) screen({mesh_of({search_.gpus})});
  }

  /// The pipeline is outermost, since it sends the least. Inside it is a data axis, and perhaps one for
  /// tensors or for experts.
  std::vector<Mesh> pipelined_meshes() {
    const bool is_asked = options_.recipes.asks_for_pipeline();
    if (search_.pipeline_axis.empty() || options_.is_explicit ||
        (!is_asked && (search_.gpus <= domain_ || wanted_axes_ != kNone || options_.strategy != "auto" ||
                       steps_.divisible_batch() < 2)))
      return {};
    const int experts = steps_.fewest_experts();
    std::vector<Mesh> meshes;
    for (int ranks = 2; ranks <= std::min(search_.gpus, count(steps_.layer_starts(is_asked))); ++ranks) {
      const int rest = search_.gpus / ranks;
      for (int inner = 1; inner <= std::min(rest, std::max(experts, domain_)) && search_.gpus % ranks == 0;
           ++inner) {
        if (rest % inner != 0 || (experts > 0 && experts % inner != 0)) continue;
        std::vector<MeshAxis> axes = {
            {search_.pipeline_axis, ranks}, {"dp", rest / inner}, {experts > 0 ? "ep" : "tp", inner}};
        std::erase_if(axes, [](const MeshAxis& axis) { return axis.size == 1; });
        if (count(axes) <= search_.max_axes)
          meshes.push_back(Mesh(axes).with_pipeline(search_.pipeline_axis));
      }
    }
    return meshes;
  }

  /// A wave of the fastest, in order, of those that are estimated to take less than `to_beat`.
  std::vector<Estimated> best_estimates(const std::vector<Mesh>& meshes, double to_beat = INFINITY) {
    std::vector<std::pair<const Mesh*, std::unique_ptr<PipelineRecipes>>> open;
    std::optional<InputError> obstacle;
    for (const Mesh& mesh : meshes) {
      try {
        open.emplace_back(&mesh, std::make_unique<PipelineRecipes>(steps_, mesh, serial_));
      } catch (const InputError& error) {  // The flags do not suit so many ranks.
        if (!obstacle) obstacle = error;
      }
    }
    if (open.empty() && obstacle && options_.recipes.asks_for_pipeline()) throw InputError(*obstacle);
    std::ranges::stable_sort(open, {}, [](const auto& one) { return one.second->least_time(); });
    std::vector<Estimated> best;
    for (const auto& [mesh, recipes] : open) {
      const auto proposal = deadline_.is_up() && !best.empty()
                                ? std::nullopt
                                : recipes->next(count(best) == kWave ? best.back().step_time : to_beat);
      if (!proposal) continue;
      logging::debug("{} is estimated at {}", to_string(*mesh),
                     format_time(std::llround(proposal->step_time)));
      best.insert(std::ranges::upper_bound(best, proposal->step_time, {}, &Estimated::step_time),
                  {*mesh, proposal->step_time});
      if (count(best) > kWave) best.pop_back();
    }
    return best;
  }

  /// Those whose inner axis is nearest to a node come first, as the likeliest to win.
  std::vector<Mesh> coarse_meshes() const {
    std::vector<int> inners = search_.max_axes > 1 && (wanted_axes_ != 1 || splits_experts_)
                                  ? proper_divisors(search_.gpus)
                                  : std::vector<int>{};
    std::ranges::stable_sort(inners, {},
                             [&](int inner) { return std::max(inner, domain_) / std::min(inner, domain_); });
    std::vector<Mesh> meshes;
    for (const int inner : inners) meshes.push_back(mesh_of({search_.gpus / inner, inner}));
    if (wanted_axes_ != 2 || preset_named(options_.strategy).is_pure_tp() || meshes.empty())
      meshes.insert(meshes.begin() + std::min(1, count(meshes)), mesh_of({search_.gpus}));
    if (const int experts = steps_.fewest_experts(); splits_experts_ && experts > 0 && meshes.size() > 1)
      std::erase_if(meshes, [&](const Mesh& mesh) { return mesh.axes().back().size > experts; });
    return meshes;
  }

  /// A free plan can treat two axes as one, so a finer mesh is worth its longer search only if it divides the
  /// best so far, and that one leaves much communication exposed.
  std::vector<Mesh> fine_meshes() const {
    // A third axis saves only communication, so with less of the step exposed it has little to gain.
    constexpr double kLittleExposed = 0.05;
    std::vector<Mesh> meshes;
    if (wanted_axes_ == 3) {
      for (const int inner : proper_divisors(search_.gpus)) {
        for (const int middle : inner <= domain_ ? proper_divisors(search_.gpus / inner) : std::vector<int>{})
          meshes.push_back(mesh_of({search_.gpus / inner / middle, middle, inner}));
      }
      return meshes;
    }
    if (leaders_.empty() || !best().fits() || best().mesh.axis_count() != 2 || best().mesh.has_pipeline())
      return meshes;
    const Summary& summary = best().search.best().summary();
    if (static_cast<double>(summary.exposed_comm()) < kLittleExposed * static_cast<double>(summary.step_time))
      return meshes;
    const int outer = best().mesh.size(0);
    const int inner = best().mesh.size(1);
    if (const std::vector<int> parts = proper_divisors(outer); !parts.empty())
      meshes.push_back(mesh_of({outer / parts[parts.size() / 2], parts[parts.size() / 2], inner}));
    if (const std::vector<int> parts = proper_divisors(inner); !parts.empty()) {
      const int part = inner > domain_ && inner % domain_ == 0 ? domain_ : parts[0];
      meshes.push_back(mesh_of({outer, inner / part, part}));
    }
    return meshes;
  }

  void screen(const std::vector<Mesh>& meshes) {
    for (int first = 0; first < count(meshes); first += kWave) {
      if (options_.on_progress) options_.on_progress("planning on " + to_string(meshes[first]));
      std::optional<Nanoseconds> to_beat;
      if (!leaders_.empty() && best().fits()) to_beat = best().rank().second;
      const bool is_first = leaders_.empty() && dismissed_.empty();
      std::vector<std::unique_ptr<Entrant>> wave(std::min(kWave, count(meshes) - first));
      parallel_for(count(wave), options_.threads, [&](int index) {
        const Mesh& mesh = meshes[first + index];
        const bool is_costly = (mesh.axis_count() > 2 || mesh.has_pipeline()) && wanted_axes_ == kNone;
        const RecipeSearch::Terms terms{is_costly ? kOnce
                                        : to_beat ? kLater
                                                  : kFirst,
                                        is_first && index == 0};
        wave[index] = std::make_unique<Entrant>(mesh, steps_, serial_, deadline_, terms);
        wave[index]->search.screen(to_beat);
      });
      for (std::unique_ptr<Entrant>& entrant : wave) enter(std::move(entrant));
      // If the inputs alone are too large, one mesh says as much about the memory needed as all would.
      if (steps_.size(0).resident / search_.gpus >
          static_cast<double>(tensor_limit(options_, 0).value_or(INT64_MAX)))
        return;
    }
  }

  void enter(std::unique_ptr<Entrant> entrant) {
    is_cut_short_ = is_cut_short_ || entrant->search.is_cut_short();
    if (entrant->search.is_cut_short() && !entrant->fits()) {
      dismissed_.push_back({entrant->mesh, deadline_.is_interrupted() ? "was not planned: interrupted"
                                                                      : "was not planned: time ran out"});
      return;
    }
    if (entrant->search.is_pruned()) {
      dismissed_.push_back(
          {entrant->mesh, "computes for at least " + format_time(entrant->search.least_compute())});
      return;
    }
    const StepPlanner& planner = entrant->search.best();
    if (entrant->fits()) {
      meshes_.push_back(ranked(planner));
    } else {
      dismissed_.push_back({entrant->mesh, "needs " + format_bytes(planner.least_memory()) + " a rank"});
    }
    leaders_.push_back(std::move(entrant));
    sort_leaders();
    // One that ties with the best is kept, since breaking the best's ties may put it ahead.
    const auto ties = [&](const Entrant& one) {
      return static_cast<double>(one.rank().second) <=
             (1 + kStepTie) * static_cast<double>(best().rank().second);
    };
    while (leaders_.size() > 1 &&
           (!leaders_.back()->fits() || (count(leaders_) > max_leaders_ && !ties(*leaders_.back()))))
      leaders_.pop_back();
  }

  Entrant& best() const { return *leaders_.front(); }
  void sort_leaders() { std::ranges::stable_sort(leaders_, {}, &Entrant::rank); }

  void break_ties() {
    for (sort_leaders(); !std::exchange(best().has_broken_ties, true); sort_leaders())
      best().search.break_ties();
  }

  void refine_leaders() {
    parallel_for(std::min(count(leaders_), max_leaders_), options_.threads,
                 [&](int index) { leaders_[index]->search.refine(); });
    break_ties();
    for (const std::unique_ptr<Entrant>& leader : leaders_) {
      if (!leader->fits()) continue;
      std::erase_if(dismissed_, [&](const MeshRanking::Dismissed& one) { return one.mesh == leader->mesh; });
      std::erase_if(meshes_, [&](const RankedMesh& one) { return one.mesh == leader->mesh; });
      meshes_.push_back(ranked(leader->search.best()));
    }
    leaders_.resize(1);
  }

  std::vector<RankedMesh> leaner_plans(const Entrant& best) {
    // Of the best plan's memory: two points that sketch the trade of time for memory, at one plan each.
    constexpr std::array kShares = {0.7, 0.4};
    if (options_.on_progress) options_.on_progress("planning in less memory");
    std::array<std::optional<RankedMesh>, kShares.size()> plans;
    parallel_for(count(plans), options_.threads, [&](int index) {
      PlanOptions options = serial_;
      options.fits_gpu = false;
      options.memory_limit = static_cast<int64_t>(
          kShares[index] * static_cast<double>(best.search.best().summary().tensor_bytes()));
      RecipeSearch search(steps_, best.mesh, options, deadline_, {kOnce});
      search.screen();
      if (search.has_plan()) plans[index] = ranked(search.best());
    });
    std::vector<RankedMesh> found;
    for (const std::optional<RankedMesh>& plan : plans) {
      if (plan) found.push_back(*plan);
    }
    return found;
  }

  const PlanOptions& options_;
  PlanOptions serial_;
  MeshSearchOptions search_;
  int max_leaders_;
  Deadline deadline_;
  StepCatalog steps_;
  int domain_;
  bool splits_experts_;                            ///< A preset does, along the last axis.
  int wanted_axes_;                                ///< By a preset; kNone for any other.
  std::vector<std::unique_ptr<Entrant>> leaders_;  ///< The best so far, which are refined at the end.
  std::vector<RankedMesh> meshes_;
  std::vector<MeshRanking::Dismissed> dismissed_;
  bool is_cut_short_ = false;
};

}  // namespace

MeshRanking search_meshes(Model model, const PlanOptions& options, const MeshSearchOptions& search) {
  if (!model.tensor_pins.empty() || !model.output_pins.empty())
    throw InputError("a pinned placement holds for one mesh only; take the pins out, or use 'dtplan plan'");
  model.mesh.reset();
  MeshRanking ranking = MeshSearch(model, options, search).run();
  // As from make_plan(), the plan's graph names its mesh.
  auto& [plan, program] = ranking.best;
  model.mesh = plan.mesh.whole();
  plan.step = program.step = make_step(std::move(model), plan.recipe());
  return ranking;
}

}  // namespace dtplan
