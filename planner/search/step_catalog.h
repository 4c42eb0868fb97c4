#pragma once

#include <map>
#include <mutex>

#include "planner/plan/plan.h"
#include "planner/search/layers.h"

namespace dtplan {

/// What a step takes on one GPU with unlimited memory, in one micro-batch.
struct StepSize {
  double compute = 0;  ///< In nanoseconds.
  double ops = 0;
  double weights = 0;
  double resident = 0, gradients = 0, activations = 0;  ///< Bytes, each at its own peak.
};

/// The steps that one model gives under the recipes that are open. Several threads may use it at once.
class StepCatalog {
 public:
  StepCatalog(Model source, const RecipeOptions& options, Cluster cluster);
  StepCatalog(StepPtr plain, const RecipeOptions& options, Cluster cluster);

  /// The catalog whose recipes all have these two.
  StepCatalog& variant(int loss_chunks, int key_head_copies);
  /// Of what the activations take at this level with the loss whole.
  double share_of_logits(int level);

  const Graph& source() const { return plain_->graph(); }
  const StepPtr& plain() const { return plain_; }

  /// The levels of recomputation are numbered from the one that computes least.
  int level_count() const { return count(levels_); }
  int level_of(const Recipe& recipe) const;
  int blocks();
  Recipe recipe(int level, int microbatches);
  const StepSize& size(int level);

  /// `starts` and `levels` are by stage.
  Recipe recipe(const ScheduleShape& shape, std::vector<int> starts, const std::vector<int>& levels);
  const std::vector<int>& layer_starts(bool is_fine);
  const std::vector<LayerSize>& layer_sizes(bool is_fine, int level);

  /// Of any mixture that has been raised; 0 if there is none.
  int fewest_experts() const;
  /// The batch of a training step; 1 for any other graph.
  int64_t divisible_batch() const;
  bool can_split(int microbatches);

  /// The last few are kept.
  StepPtr step(const Recipe& recipe);

 private:
  /// What the other passes start from.
  const Model& model() const { return plain_->routed ? *plain_->routed : *plain_->source; }

  StepPtr plain_;
  RecipeOptions options_;
  Cluster cluster_;
  std::vector<Recompute> levels_;
  bool separates_losses_ = false;
  std::recursive_mutex mutex_;
  std::optional<int> blocks_;
  std::map<int, bool> splits_;
  std::map<int, StepSize> sizes_;
  std::map<bool, std::vector<int>> layer_starts_;
  std::map<std::pair<bool, int>, std::vector<LayerSize>> layer_sizes_;
  std::vector<StepPtr> steps_;
  std::map<std::pair<int, int>, std::unique_ptr<StepCatalog>> variants_;
};

}  // namespace dtplan
