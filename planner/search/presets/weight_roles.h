#pragma once

#include <map>
#include <set>

#include "planner/problem/search_space.h"
#include "planner/search/presets/presets.h"

namespace dtplan {

/// What a graph's structure says about how people shard it by hand. No name is looked at.
class WeightRoles {
 public:
  /// `space` must outlive this.
  explicit WeightRoles(SearchSpace& space);

  /// The split of `node` that follows the batch dim of the graph's inputs; null if it has none.
  const Split* batch_split(int node) const;

  /// The dim along which tensor parallelism splits a parameter, as Megatron-LM does: a projection by columns,
  /// the next one, which reads those columns, by rows, and an embedding by vocabulary. kNone if it stays
  /// whole.
  int parallel_dim(TensorId parameter) const;
  /// The same dim in a view of the parameter; kNone if there is none.
  int parallel_dim_in_view(TensorId tensor) const;
  /// The parameter that a tensor is, or is the summed gradient, the state or the new value of; else kNone.
  TensorId parameter_of(TensorId tensor) const { return parameter_of_[tensor]; }
  /// Of a batch. If a loop takes it in micro-batches, its first dim counts those.
  int sample_dim(TensorId input) const { return scanned_.contains(input) ? 1 : 0; }
  /// Not the dim that counts stacked layers, nor one that a compiler could not split evenly.
  bool may_store_along(TensorId parameter, int dim, AxisSet axes) const;
  /// Whether dim 0 of a parameter counts experts.
  bool is_of_experts(TensorId parameter) const { return of_experts_.contains(parameter); }
  bool has_experts() const { return !of_experts_.empty(); }
  /// Whether the node has a dim that counts experts.
  bool follows_experts(int node) const { return !experts_.splits(node).empty(); }
  /// The preset's, or else the mesh's. Ragged rows are never split by columns, so with neither the tensor
  /// axis splits their experts.
  int expert_axis(const PresetAxes& preset) const {
    if (preset.expert_axis != kNone || !space_.step().recipe.expert_imbalance) return preset.expert_axis;
    const int named = named_expert_axis(space_.step(), space_.mesh());
    return named != kNone ? named : preset.tensor_axis;
  }

  /// That axis, and those inside it if the framework folds experts onto them.
  AxisSet expert_axes(const PresetAxes& preset) const {
    const int axis = expert_axis(preset);
    if (axis == kNone) return 0;
    return space_.costs().framework().folds_experts ? axis_bit(space_.mesh().axis_count()) - axis_bit(axis)
                                                    : axis_bit(axis);
  }

 private:
  bool is_parameter(TensorId tensor) const { return is_parameter_[space_.op_order().root(tensor)]; }
  int dim_in_view(TensorId tensor, int root_dim) const;
  const Split* choose_weight_split(int node) const;
  void assign(int node, const Split& split);
  void follow_columns(int node);
  void note_experts(TensorId weights);

  SearchSpace& space_;
  CutPropagation batch_, experts_;
  std::vector<bool> is_parameter_;
  std::vector<TensorId> parameter_of_;
  std::map<TensorId, int> parallel_dims_;
  std::set<TensorId> of_experts_;
  std::set<TensorId> scanned_;  ///< A loop reads them a row at a time.
  std::vector<uint32_t>
      column_dims_;  ///< By tensor: a bit for each dim that a column-parallel weight splits.
};

}  // namespace dtplan
