#pragma once

#include <string>
#include <vector>

#include "planner/models/model.h"

namespace dtplan {

/// Builds one model out of another, node by node. It starts with the same inputs, and pins follow their
/// tensors. An "old" id is the source's.
class Rewriter {
 public:
  /// A result of a new node.
  struct Result {
    std::string name;
    TensorId like = kNone;  ///< The old tensor whose pin it takes.
  };

  /// `source` must outlive this.
  explicit Rewriter(const Model& source);

  const Graph& graph() const { return model_.graph; }
  Phase last_phase() const { return graph().nodes.empty() ? Phase::forward : graph().nodes.back().phase; }
  void bind(TensorId old, TensorId made) { new_ids_[old] = made; }
  /// The counterpart of an old tensor. Views are copied when they are first used.
  TensorId use(TensorId old, Phase phase);
  /// Copies an old node as it is, and binds its results.
  void copy(const Node& old);

  /// `inputs` has kNone for a slot that is not read. A name that is taken is changed after an '@'.
  std::vector<TensorId> add(std::shared_ptr<const Operation> operation, std::vector<TensorId> inputs,
                            const std::vector<Result>& results, std::string module, Phase phase,
                            int origin = kNone);
  /// Returns its index among the inputs.
  int add_input(const std::string& name, TensorType type, InputKind kind);
  void pin(TensorId made, PlacementText placement) { model_.tensor_pins[made] = std::move(placement); }
  /// `pin` may be null.
  void add_output(GraphOutput output, const PlacementText* pin);
  /// Hands over the counterpart of each old output.
  void copy_outputs();
  Result same_as(TensorId old) const { return {source_.graph.tensors[old].name, old}; }

  Model finish() { return std::move(model_); }

 private:
  TensorId add_tensor(const Result& result, TensorType type, int producer);

  const Model& source_;
  Model model_;
  std::vector<TensorId> new_ids_;
};

/// An operation that only a pass can make.
std::shared_ptr<const Operation> derived_operation(std::string name, Body body, OpKind kind = OpKind::other);
/// The same operator, computing `body`.
std::shared_ptr<const Operation> with_body(const Operation& operation, Body body);

}  // namespace dtplan
