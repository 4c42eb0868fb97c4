#include "planner/search/mesh_search.h"

#include <algorithm>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/plan/step_floor.h"
#include "planner/search/memory_limit.h"
#include "planner/search/mesh_shapes.h"
#include "planner/search/recipe_search.h"
#include "planner/step/passes/microbatches.h"

namespace dtplan {
namespace {

/// Meshes are planned so many at a time, whatever the threads, so that each is pruned by the same best time.
constexpr int kWave = 2;
/// The beam's width is this over the graph's ops, and at least 2, so that refining takes about as long for
/// any graph.
constexpr int kOpsToRefine = 30'000;
/// A recipe is planned for a gain of 1%. A mesh gets the work of a few plans of a small graph, and the best
/// gets more at the end.
constexpr RecipeSearch::Budget kEach{0.01, 150'000}, kOnce{0, 0};

/// In the units of StepPlanner::work(). It is a few seconds' up to 512 GPUs; a larger job is worth a longer
/// wait.
int64_t work_for(int gpus) {
  return 400'000 * std::llround(std::pow(std::clamp(gpus, 512, 16'384) / 512, 0.6));
}

RankedMesh ranked(const StepPlanner& planner) {
  const Program& program = planner.program();
  RankedMesh made{
      named_by_roles(planner), program.recipe(), program.summary,
      throughput(program.source_model().graph, program.summary.step_time, program.mesh, program.cluster),
      planner.memory_limit()};
  made.summary.step_floor = step_floor(program);
  return made;
}

/// Whatever their names.
bool have_one_shape(const Mesh& a, const Mesh& b) {
  return a.pipeline_size() == b.pipeline_size() &&
         std::ranges::equal(a.axes(), b.axes(), {}, &MeshAxis::size, &MeshAxis::size);
}

/// Meshes, in the order of their estimates, which are worked out only as far as it takes to find the first.
class MeshQueue {
 public:
  struct Entry {
    Mesh mesh;
    double estimate;
  };

  /// The arguments must outlive this. A mesh that the flags do not suit is left out; if all are, it throws.
  MeshQueue(const std::vector<Mesh>& meshes, StepCatalog& steps, const PlanOptions& options) {
    std::optional<InputError> obstacle;
    for (const Mesh& mesh : meshes) {
      try {
        open_.emplace_back(&mesh, std::make_unique<PipelineRecipes>(steps, mesh, options));
      } catch (const InputError& error) {
        if (!obstacle) obstacle = error;
      }
    }
    if (open_.empty() && obstacle) throw InputError(*obstacle);
  }

  /// The first, if its estimate is under `most`.
  std::optional<Entry> take(double most) {
    while (!open_.empty()) {
      const auto first =
          std::ranges::min_element(open_, {}, [](const auto& one) { return one.second->least_time(); });
      const Entry entry{*first->first, first->second->least_time()};
      if (entry.estimate >= most) break;
      if (first->second->sharpen()) continue;
      open_.erase(first);
      logging::debug("{} is estimated at {}", to_string(entry.mesh),
                     format_time(std::llround(entry.estimate)));
      return entry;
    }
    return std::nullopt;
  }

 private:
  std::vector<std::pair<const Mesh*, std::unique_ptr<PipelineRecipes>>> open_;
};

class MeshSearch {
 public:
  MeshSearch(Model model, const PlanOptions& options, const MeshSearchOptions& search)
      : options_(options),
        serial_(options),
        search_(search),
        max_leaders_(std::max(2, kOpsToRefine / (1 + count(model.graph.nodes)))),
        deadline_(options, count(model.graph.nodes)),
        steps_(std::move(model), recipes_in_step(options), options.cluster),
        shapes_(steps_, options, search) {
    serial_.threads = 1;
    serial_.on_progress = nullptr;
  }

  MeshRanking run() {
    screen_all();
    if (is_cut_short_ && (leaders_.empty() || !best().fits())) deadline_.fail_for_want_of_a_plan();
    if (options_.on_progress) options_.on_progress("refining the best plan");
    refine_leaders();
    std::vector<RankedMesh> leaner;
    if (search_.traces_memory && best().fits()) leaner = leaner_plans(best());
    if (options_.time_limit_s) best().search.persist();
    std::erase_if(meshes_, [&](const RankedMesh& one) { return have_one_shape(one.mesh, best().mesh); });
    std::ranges::stable_sort(meshes_, {}, [](const RankedMesh& one) { return one.summary.step_time; });
    if (best().fits()) meshes_.insert(meshes_.begin(), ranked(best().search.best()));
    MeshRanking ranking{best().search.finish(), std::move(meshes_), std::move(leaner), std::move(dismissed_)};
    Plan& plan = ranking.best.plan;
    if (is_cut_short_ && !std::exchange(plan.is_cut_short, true) && !deadline_.is_interrupted())
      deadline_.warn_of_early_end();
    plan.mesh = ranking.best.program.mesh = ranking.meshes[0].mesh;
    ranking.meshes[0].summary = plan.summary;
    for (RankedMesh& lean : ranking.leaner) lean.mesh = plan.mesh;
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

  bool has_plan() const { return !leaders_.empty() && best().fits(); }
  double best_time() const { return has_plan() ? static_cast<double>(best().rank().second) : INFINITY; }
  bool has_work_left() const { return work_ < work_for(search_.gpus); }

  void screen_all() {
    const bool is_asked = options_.recipes.asks_for_pipeline();
    std::vector<Mesh> plain = is_asked ? std::vector<Mesh>{} : shapes_.plain();
    std::vector<Mesh> all = shapes_.pipelined();
    if (!all.empty()) {
      all.insert(all.begin(), plain.begin(), plain.end());
      screen_by_estimates(all, plain);
    }
    if (is_asked && leaders_.empty() && !is_cut_short_) {
      throw Rejection(
          "no pipeline of that kind is estimated to fit on {} GPUs; give more, or try a mesh with 'dtplan "
          "plan'",
          search_.gpus);
    }
    screen(plain);
    divide_axes();
  }

  /// Leaves in `plain` those that are still to be planned.
  void screen_by_estimates(const std::vector<Mesh>& all, std::vector<Mesh>& plain) {
    // How far an estimate may be too high. Small graphs' are the worst, as latencies rule them, so their
    // meshes with no pipeline are all planned.
    constexpr double kDoubt = 1.05;
    constexpr int kFewOps = 5000;
    MeshQueue queue(all, steps_, serial_);
    is_estimated_ = true;
    for (int waves = 0; (has_work_left() || !has_plan() || waves < 2) && !is_cut_short_; ++waves) {
      std::vector<Mesh> wave;
      while (count(wave) < kWave) {
        const std::optional<MeshQueue::Entry> next = queue.take(kDoubt * best_time());
        if (!next) break;
        wave.push_back(next->mesh);
        std::erase(plain, next->mesh);
      }
      if (wave.empty()) break;
      screen(wave);
    }
    if (!has_plan() || deadline_.is_up() || count(steps_.source().nodes) < kFewOps) return;
    // Estimates flatter pipelines, and overrate the gathers that a plan without one hides.
    constexpr double kDoubtOfPlain = 1.2;
    if (best().mesh.has_pipeline()) {
      if (const auto next = MeshQueue(plain, steps_, serial_).take(kDoubtOfPlain * best_time())) {
        std::erase(plain, next->mesh);
        screen({next->mesh});
      }
    }
    for (const Mesh& mesh : std::exchange(plain, {}))
      dismissed_.push_back({mesh, "is estimated to be slower"});
  }

  /// A free plan can treat two axes as one, so a finer mesh is worth its longer search only if it divides the
  /// best so far, and that one leaves much communication exposed.
  void divide_axes() {
    // A further axis saves only communication, so with less of the step exposed it has little to gain.
    constexpr double kLittleExposed = 0.05;
    // It makes a plan take about eight times as long, and two meshes are planned.
    constexpr int kGrowth = 16;
    for (double before = INFINITY; has_plan() && (1 + kStepTie) * best_time() < before && !is_cut_short_;) {
      const StepPlanner& planner = best().search.best();
      before = best_time();
      if (static_cast<double>(planner.summary().exposed_comm()) < kLittleExposed * before ||
          kGrowth * planner.work() > work_for(search_.gpus))
        return;
      const int64_t samples =
          std::max<int64_t>(1, batch_size(steps_.source()) / planner.recipe().microbatches);
      screen(shapes_.finer(best().mesh, samples));
    }
  }

  void screen(const std::vector<Mesh>& meshes) {
    for (int first = 0; first < count(meshes); first += kWave) {
      if (options_.on_progress) options_.on_progress("planning on " + to_string(meshes[first]));
      std::optional<Nanoseconds> to_beat;
      if (has_plan()) to_beat = best().rank().second;
      const bool is_first = leaders_.empty() && dismissed_.empty();
      std::vector<std::unique_ptr<Entrant>> wave(std::min(kWave, count(meshes) - first));
      parallel_for(count(wave), options_.threads, [&](int index) {
        const Mesh& mesh = meshes[first + index];
        const RecipeSearch::Terms terms{kEach, is_first && index == 0, {}, is_estimated_};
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
    work_ += entrant->search.work();
    is_cut_short_ = is_cut_short_ || entrant->search.is_cut_short();
    if (entrant->search.is_cut_short() && !entrant->fits()) {
      dismissed_.push_back({entrant->mesh, deadline_.is_interrupted() ? "was not planned: interrupted"
                                                                      : "was not planned: time ran out"});
      return;
    }
    if (entrant->search.is_pruned()) {
      dismissed_.push_back({entrant->mesh, "has no recipe that could be faster"});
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
    const double to_beat = best_time();
    parallel_for(std::min(count(leaders_), max_leaders_), options_.threads, [&](int index) {
      // About the most that the rest of the search has been seen to gain, beside what is exposed.
      constexpr double kMostGain = 0.05;
      RecipeSearch& search = leaders_[index]->search;
      if (index > 0 &&
          (1 - kMostGain - search.best().exposed()) * static_cast<double>(search.best().fastest()) > to_beat)
        return;
      if (search.has_plan()) search.screen_further(work_for(search_.gpus) / 3);
      search.refine();
    });
    break_ties();
    for (const std::unique_ptr<Entrant>& leader : leaders_) {
      if (!leader->fits()) continue;
      std::erase_if(dismissed_, [&](const MeshRanking::Dismissed& one) { return one.mesh == leader->mesh; });
      std::erase_if(meshes_, [&](const RankedMesh& one) { return have_one_shape(one.mesh, leader->mesh); });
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
      RecipeSearch search(steps_, best.mesh, options, deadline_, {kOnce, false, {}, is_estimated_});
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
  MeshShapes shapes_;
  int64_t work_ = 0;
  std::vector<std::unique_ptr<Entrant>> leaders_;  ///< The best so far, which are refined at the end.
  std::vector<RankedMesh> meshes_;
  std::vector<MeshRanking::Dismissed> dismissed_;
  bool is_cut_short_ = false, is_estimated_ = false;
};

}  // namespace

std::optional<MeshEstimate> estimate_best_mesh(Model model, const PlanOptions& options,
                                               const MeshSearchOptions& search) {
  model.mesh.reset();
  StepCatalog steps(std::move(model), recipes_in_step(options), options.cluster);
  const MeshShapes shapes(steps, options, search);
  std::vector<Mesh> all = shapes.pipelined();
  std::ranges::copy(shapes.plain(), std::back_inserter(all));
  const std::optional<MeshQueue::Entry> first = MeshQueue(all, steps, options).take(INFINITY);
  return first ? std::optional(MeshEstimate{first->mesh, std::llround(first->estimate)}) : std::nullopt;
}

MeshRanking search_meshes(Model model, const PlanOptions& options, const MeshSearchOptions& search) {
  if (!model.tensor_pins.empty() || !model.output_pins.empty())
    throw InputError("a pinned placement holds for one mesh only; take the pins out, or use 'dtplan plan'");
  if (options.recipes.asks_for_pipeline() && (search.pipeline_axis.empty() || search.gpus == 1))
    throw InputError(
        "--schedule, --virtual-stages and --stage-layers need a pipeline, which {} rules out; leave them out",
        search.gpus == 1 ? "one GPU" : "--pipeline none");
  model.mesh.reset();
  MeshRanking ranking = MeshSearch(model, for_graph(options, model.graph), search).run();
  // As from make_plan(), the plan's graph names its mesh.
  auto& [plan, program] = ranking.best;
  model.mesh = plan.mesh.whole();
  plan.step = program.step = make_step(std::move(model), plan.recipe());
  return ranking;
}

}  // namespace dtplan
