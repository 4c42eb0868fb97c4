#pragma once

#include <cmath>
#include <map>

#include "planner/search/planner.h"
#include "planner/search/stage_balance.h"
#include "planner/search/step_catalog.h"

namespace dtplan {

/// Proposes recipes for a mesh with a pipeline: the micro-batches, the schedule, the stages, and what each
/// recomputes. It is a best-first search. Every shape of schedule starts with the time that it would take
/// with even stages and ample memory, and is balanced only when it comes first.
///
/// The layers' loads are estimates. They take the outer axes to split the samples, and the others to split
/// each sample as tensor parallelism does. What is proposed is then planned and simulated. A mesh with no
/// pipeline is estimated as one stage, to compare with.
class PipelineRecipes {
 public:
  struct Proposal {
    Recipe recipe;
    double step_time;  ///< Estimated, in nanoseconds.
    double bytes;      ///< The least that its fullest rank is estimated to need.
  };

  /// The arguments must outlive this. Throws if the flags ask for a pipeline that cannot be.
  PipelineRecipes(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options);

  /// The fastest that is estimated to fit, and that has not been proposed.
  std::optional<Proposal> next();
  /// No proposal is estimated to take less.
  double least_time() const { return std::ranges::min_element(entries_, {}, &Entry::time)->time; }
  /// Balances the shape that has that time. Returns false if it had been, so that the time is final.
  bool sharpen();
  /// Of each schedule, the one that needs the least memory, whatever the limit. The leanest come first.
  std::vector<Recipe> leanest();
  /// From now on, takes a rank to have so many times the room.
  void scale_room(double factor);

 private:
  struct Entry {
    ScheduleShape shape;
    AxisSet data_axes;  ///< Those that split the samples.
    double time = 0;
    std::optional<Balance> balance{};
  };

  std::vector<AxisSet> data_axes_for(int microbatches) const;
  std::vector<ScheduleShape> shapes_for(int microbatches, std::string& obstacle);
  void list_entries();
  bool is_fine(const ScheduleShape& shape);
  /// The first layer of each stage, if the user gave them.
  std::vector<int> given_firsts(bool is_fine);
  const std::vector<LayerLoad>& loads(const Entry& entry, int level);
  LayerLoad load_of(const LayerSize& size, const Entry& entry) const;
  double optimistic_time(const Entry& entry);
  Balance balance(const Entry& entry, double room);
  Recipe recipe_of(const ScheduleShape& shape, const Balance& balance);
  /// Drops the entries whose micro-batches the graph does not take, if this is one.
  bool drops(int microbatches);

  StepCatalog& steps_;
  const Mesh& mesh_;
  const PlanOptions& options_;
  CostModel costs_;
  double room_;
  std::optional<OutsideState> outside_state_;
  std::vector<Entry> entries_;
  std::vector<Recipe> proposed_;
  std::map<std::array<int64_t, 4>, std::vector<LayerLoad>> loads_;
  mutable std::map<std::array<int64_t, 4>, double> all_to_alls_;
};

}  // namespace dtplan
