#pragma once

#include <vector>

#include "planner/models/model.h"

namespace dtplan {

/// The order of a step's work, and who reads what when.
/// Views are no work. A view's reader reads the tensor that owns the storage, its root, through the views.
class OpOrder {
 public:
  /// One op, or the handing over of one output.
  struct Job {
    int node = kNone;
    int output = kNone;
  };
  struct Use {
    int job;
    int slot;         ///< Of the job's op; kNone for an output.
    TensorId tensor;  ///< The root, or a view of it.
  };
  struct ViewStep {
    int node, result;
  };

  OpOrder(const Graph& graph, const Pins& pins);

  const std::vector<Job>& jobs() const { return jobs_; }
  bool is_live(int node) const { return live_[node]; }
  TensorId root(TensorId tensor) const { return root_[tensor]; }
  /// In job order.
  const std::vector<Use>& uses(TensorId root) const { return uses_[root]; }
  /// The views that lead from the root to `tensor`.
  std::vector<ViewStep> views(TensorId tensor) const;

 private:
  const Graph& graph_;
  std::vector<bool> live_;
  std::vector<TensorId> root_;
  std::vector<Job> jobs_;
  std::vector<std::vector<Use>> uses_;
};

}  // namespace dtplan
