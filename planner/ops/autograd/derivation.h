#pragma once

#include "planner/ops/autograd/var.h"
#include "planner/ops/registry/registry.h"

namespace dtplan {

/// One forward call, as its operator's `Derivative` sees it in the backward pass.
///
/// A derivative gives the gradients that it has a formula for. Any other that is wanted is derived from the
/// operator's body, so a derivative may leave out a rare case by giving nothing.
class Derivation : public OpWriter {
 public:
  /// `gradients` has one for each result, or kNone. `wanted` are slots. `node` must outlive this.
  Derivation(const Signature& signature, const Node& node, std::vector<TensorId> gradients,
             std::vector<int> wanted);

  /// For the arguments that are not tensors.
  const Call& options() const { return options_; }
  bool is_number(std::string_view name) const { return options_.attribute(name).is_number(); }
  /// None if the argument is None or a number.
  Var operator[](std::string_view name);
  std::vector<Var> list(std::string_view name);
  /// The argument as it was given, to pass on under the name `as`.
  Arg argument(std::string_view name, const std::string& as);
  /// `others`, and these arguments under their own names.
  Args with(std::initializer_list<const char*> names, Args others);

  int result_count() const { return count(gradients_); }
  Var result(int index = 0) { return {this, node_.outputs[index]}; }
  /// Of a result. None if the loss does not depend on it.
  Var gradient(int index = 0) { return {this, gradients_[index]}; }

  bool wants(std::string_view name) const;
  /// Runs `formula` if the argument's gradient is wanted, and undoes any broadcasting and promotion.
  void give(std::string_view name, const std::function<Var()>& formula);
  /// The same for each tensor of a list, by its index.
  void give_each(std::string_view name, const std::function<Var(int)>& formula);
  /// Calls one backward op, whose results are the gradients of these arguments.
  void give_all(std::initializer_list<const char*> names, const std::string& op, const Args& arguments);

  /// The slots whose gradients are still wanted.
  const std::vector<int>& wanted() const { return wanted_; }

 protected:
  /// The input whose gradient is being written, or kNone if it is for several.
  TensorId subject() const { return subject_; }

 private:
  /// Adds `gradient` to that of the graph's tensor `input`.
  virtual void accumulate(TensorId input, TensorId gradient) = 0;

  int slot_of(std::string_view name) const;
  void give_slot(int slot, const std::function<Var()>& formula);

  const Node& node_;
  Call options_;
  std::vector<TensorId> gradients_;
  std::vector<int> wanted_;
  TensorId subject_ = kNone;
};

/// Gives PyTorch's operators their derivatives. `registry` must hold their definitions.
void define_derivatives(Registry& registry);

}  // namespace dtplan
