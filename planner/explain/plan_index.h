#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "planner/plan/memory_profile.h"
#include "planner/plan/timeline.h"
#include "planner/search/planner.h"

namespace dtplan {

/// A finished plan, indexed by tensor: who makes it, who moves it, and what people call it.
class PlanIndex {
 public:
  /// `planned` must outlive this.
  explicit PlanIndex(const PlannedProgram& planned);

  const PlannedProgram& planned() const { return planned_; }

  const Plan& plan() const { return plan_; }
  const Program& program() const { return program_; }
  const Graph& graph() const { return plan_.graph(); }
  const Timeline& timeline() const { return timeline_; }
  const MemoryProfile& memory() const { return memory_; }

  /// The tensor that owns the storage: itself, unless it is a view.
  TensorId root(TensorId tensor) const { return tensors_[tensor].root; }
  /// An index into the graph's inputs, or kNone.
  int input_of(TensorId tensor) const { return tensors_[tensor].input; }
  /// The input whose gradient the tensor is, or kNone.
  int gradient_of(TensorId tensor) const { return tensors_[root(tensor)].gradient_of; }
  /// The first command that makes the tensor; kNone for an input, and for what nothing needs.
  int command_of(TensorId tensor) const { return tensors_[tensor].command; }
  /// The commands that move a root or its views.
  const std::vector<int>& moves_of(TensorId root) const { return tensors_[root].moves; }
  /// The commands that compute from a root or its views.
  const std::vector<int>& readers_of(TensorId root) const { return tensors_[root].readers; }
  /// The moves that bring a command's operands from where they were made, in order.
  std::vector<int> moves_before(int command) const;

  /// The tensor that a command makes, moves or hands over.
  TensorId tensor_of(int command) const;
  /// The node of a command that computes; null for a view, a move or an output.
  const Node* computing_node(int command) const;
  /// As Node::phase, but it also finds the backward pass of a joint graph.
  Phase phase(int node) const { return phases_[node]; }
  /// How long a command's collectives run while compute stands still, over the whole step.
  Nanoseconds exposed(int command) const { return exposed_[command]; }

  /// An input's dotted path if it has one, else the tensor's name.
  const std::string& label(TensorId tensor) const;
  /// A joint graph puts an op with no weight in the module of its latest operand. Where that is a projection,
  /// as for attention, this gives the module around it.
  std::string module(TensorId tensor) const;
  /// What a tensor is, in words that are the same for each layer: "gradient of layers.*.fc.weight". The
  /// leading parts that the layers' paths share are left off.
  std::string folded_label(TensorId tensor) const;

 private:
  struct TensorFacts {
    TensorId root = kNone;
    int input = kNone, gradient_of = kNone, command = kNone;
    std::vector<int> moves, readers;
    std::string state_label;  ///< For an optimizer's state: its parameter's label, and which state it is.
  };
  void index_commands();
  void find_gradients_and_states();
  void find_projections();
  std::string shortened(const std::string& path) const;

  const PlannedProgram& planned_;
  const Plan& plan_;
  const Program& program_;
  Timeline timeline_;
  MemoryProfile memory_;
  std::vector<TensorFacts> tensors_;
  std::vector<int> makers_;  ///< By value.
  std::vector<Phase> phases_;
  std::vector<Nanoseconds> exposed_;
  std::unordered_set<std::string> projections_;  ///< The modules that own a matrix, and no other module.
  std::optional<std::string> layers_prefix_;     ///< "model." for "model.layers.0.fc".
};

std::string_view phase_name(Phase phase);
/// "mm" for "aten.mm.default".
std::string short_op_name(const std::string& name);

}  // namespace dtplan
