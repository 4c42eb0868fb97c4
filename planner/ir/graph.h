#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "planner/ir/attribute.h"
#include "planner/ir/body.h"

namespace dtplan {

using TensorId = int;
constexpr int kNone = -1;

/// What passes and backends need to know of an operator, beyond what its body shows. Its definition states
/// it.
enum class OpKind : uint8_t {
  other,
  attention,  ///< Its arguments have the names of PyTorch's, so that a library's kernel can stand in for it.
  convolution,  ///< Its arguments have PyTorch's names too, for the same reason.
  transposed_convolution,
  detach,
  contiguous,
  clone,
  expand,
  as_strided,  ///< It addresses its argument's storage, not its elements.
  cat,
  stack,
  split,
  unbind,
  redistribute,     ///< The graph itself asks for a reshard.
  take_microbatch,  ///< Made by the micro-batch pass.
  dispatch,         ///< Makes a ragged tensor. These three are made by raise_experts().
  combine,          ///< Makes an ordinary tensor of ragged ones.
  expert_matmul,
  send,  ///< Copies a tensor into another stage of a pipeline; made by with_stages().
};

enum class OpForm : uint8_t {
  forward,
  backward,          ///< PyTorch's own backward op of that kind.
  derived_backward,  ///< backward(NAME), which PyTorch does not have.
  write_back,        ///< write_back(VIEW), which PyTorch does not have either.
};

struct OpTraits {
  OpKind kind = OpKind::other;
  OpForm form = OpForm::forward;
  /// PyTorch returns the argument itself, and not a view of it, when the op has nothing to do.
  bool may_return_self = false;

  bool is_derived() const { return form == OpForm::derived_backward || form == OpForm::write_back; }
};

/// An operator with its arguments and input types. Nodes that agree in all of those share one.
struct Operation {
  std::string name;
  std::vector<Argument> arguments;
  Body body;
  /// Why the operator has no rule and runs replicated. Empty if it has one.
  std::string fallback_reason;
  /// Whether the result types were given with the node, because they differ from the inferred ones.
  bool declares_results = false;
  /// An in-place write in PyTorch: `result` is the new contents of the input in `slot`. A Graph is
  /// functional, so there the result is a new tensor, and this only records where it came from.
  struct Write {
    int slot, result;
  };
  std::vector<Write> writes{};
  bool aliases_input = false;
  /// Gradient accumulation: its result is the sum of what its body gives in every micro-batch.
  bool accumulates = false;
  OpTraits traits{};

  bool is_fallback() const { return !fallback_reason.empty(); }
};

/// The part of a training step that an op is in. Only `update` is not repeated for each micro-batch.
enum class Phase : uint8_t { forward, backward, recomputation, update };

/// How PyTorch's autograd treats an op.
enum class Autograd : uint8_t {
  tracked,
  /// Under torch.no_grad(): its results have no gradient, and a tensor that it writes keeps its history.
  no_grad,
  /// In the forward of a torch.autograd.Function, whose backward the graph does not hold.
  custom,
};

struct Node {
  std::shared_ptr<const Operation> operation;
  std::vector<TensorId> inputs;
  std::vector<TensorId> outputs;
  std::string module;  ///< The dotted path of the module that it belongs to; may be empty.
  Phase phase = Phase::forward;
  Autograd autograd = Autograd::tracked;
  /// In a TrainingStep: the node of the user's graph that this is, repeats or is a part of, whose random
  /// stream it draws from. kNone for one that a pass made up.
  int origin = kNone;

  const Body& body() const { return operation->body; }
  /// Whether it is the forward form of such an operator.
  bool is(OpKind kind) const {
    return operation->traits.kind == kind && operation->traits.form == OpForm::forward;
  }
  /// For a view: the tensor that it looks at.
  TensorId viewed() const { return inputs[body().first_read_slot()]; }
};

/// Calls `visit` with each input whose values the node reads.
template <class Visit>
void for_each_read(const Node& node, Visit&& visit) {
  for (int slot = 0; slot < count(node.inputs); ++slot) {
    if (node.body().reads[slot]) visit(node.inputs[slot]);
  }
}

struct Tensor {
  std::string name;
  TensorType type;
  int producer = kNone;  ///< A node's index, or kNone for an input.
};

/// The last is only in a graph that a Recipe has been applied to.
enum class InputKind { input, parameter, buffer, constant, optimizer_state, microbatch_index };

struct GraphInput {
  TensorId tensor = kNone;
  InputKind kind = InputKind::input;
  std::string path;           ///< The dotted name in the model, such as "layers.0.mlp.weight"; may be empty.
  bool requires_grad = true;  ///< False for a frozen parameter.
};

struct GraphOutput {
  TensorId tensor = kNone;
  int gradient_of = kNone;  ///< An index into the graph's inputs.
  int updates = kNone;      ///< The index of the input that an in-place op gave these values.
  std::string name{};       ///< Not the tensor's own if that has been written to since.
  bool is_donated = true;   ///< Whether an update may take its input's storage.

  /// The input whose placement it ends in, or kNone.
  int placed_like() const { return gradient_of != kNone ? gradient_of : updates; }
};

/// Nodes are in execution order, and each tensor is written once.
struct Graph {
  std::vector<Tensor> tensors;
  std::vector<GraphInput> inputs;
  std::vector<Node> nodes;
  std::vector<GraphOutput> outputs;
  std::unordered_map<std::string, TensorId> by_name;
  /// The number of micro-batches in one training step. Each runs the nodes once.
  int microbatches = 1;
  /// Whether its backward pass was recorded from PyTorch's autograd. Its forward ops then need not show where
  /// gradients stop, so the gradients cannot be derived again.
  bool has_recorded_backward = false;
  bool is_compiled = false;   ///< Whatever runs it fuses it.
  bool holds_update = false;  ///< Its last ops are its own optimizer's, in Phase::update.

  /// Throws, offering the nearest name, if there is no such tensor.
  TensorId find(const std::string& name) const;
  /// An input's path if it has one, else its name.
  const std::string& label(const GraphInput& input) const;
  /// "'h' = aten.mm.default", for messages.
  std::string describe(int node) const;
};

}  // namespace dtplan
