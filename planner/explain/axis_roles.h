#pragma once

#include <array>
#include <vector>

#include "planner/explain/plan_index.h"

namespace dtplan {

/// What a mesh axis does to an op or a weight, in the field's words.
enum class AxisRole : uint8_t {
  replicated,
  batch,
  sequence,
  features,  ///< Split on a dim that is neither: heads, channels, a bias.
  partial,
  submesh,
  // These are said of weights, and all but `gathered` of the ops that read them.
  gathered,  ///< Stored in shards, and whole for use.
  column,
  row,
  vocabulary,
  expert,
};
constexpr std::array<std::string_view, 11> kAxisRoleNames = {
    "replicated", "batch",  "sequence", "features",   "partial", "submesh",
    "gathered",   "column", "row",      "vocabulary", "expert"};

inline std::string_view to_string(AxisRole role) { return kAxisRoleNames[static_cast<size_t>(role)]; }
constexpr bool is_model_parallel(AxisRole role) { return role >= AxisRole::column; }

/// The dim of an input of this type that is its batch or its sequence, as `role` says; else kNone.
int input_dim(const TensorType& type, AxisRole role);

/// Reads roles from a plan's placements and its graph's structure. No tensor's name is looked at.
class AxisRoles {
 public:
  /// The first op of the forward pass that multiplies by a parameter, or else that reads it. Casts and views
  /// are looked through.
  struct Use {
    int command = kNone;
    int slot = kNone;
  };

  /// `index` must outlive this.
  explicit AxisRoles(const PlanIndex& index);

  const PlanIndex& index() const { return index_; }
  Use use(int input) const { return uses_[input]; }

  AxisRole of_input(int input, int axis) const;
  /// For a command that is an op or a view.
  AxisRole of_op(int command, int axis) const;
  /// Like of_op(), but it looks only at what is not a weight.
  AxisRole of_activations(int command, int axis) const;
  /// What the axis does to the activations in most of the forward pass's time.
  AxisRole of_compute(int axis) const;
  /// By axis, for an input or for the op that makes a tensor. Empty if nothing makes it.
  std::vector<AxisRole> of_tensor(TensorId tensor) const;

 private:
  void follow_input_dims();
  void find_uses();
  AxisRole of_entry(TensorId tensor, const AxisPlacement& entry) const;
  AxisRole of_split_weight(int input, int axis) const;

  const PlanIndex& index_;
  std::vector<std::vector<SubDim>> batch_cuts_, sequence_cuts_;  ///< By tensor.
  std::vector<int> weights_;  ///< By tensor: the parameter that it is a view or a cast of, or kNone.
  std::vector<Use> uses_;     ///< By input.
  std::vector<int64_t> table_rows_;
  int last_matmul_ = kNone;  ///< The last command of the forward pass that multiplies by a weight.
};

}  // namespace dtplan
