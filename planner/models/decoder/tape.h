#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "planner/ops/graph_builder.h"

/// Graphs of well-known models, built from their sizes alone.
namespace dtplan::models {

class Tape;

/// A tensor of the graph that a tape is writing.
struct Var {
  Tape* tape = nullptr;
  TensorId id = kNone;
  bool varies = false;  ///< Whether gradients flow back through it.

  Shape shape() const;
  DType dtype() const;
  /// A negative dim counts from the end.
  int64_t size(int dim) const;
  Var detached() const { return {tape, id}; }
};

/// A named argument, from any C++ value that an operator takes.
struct Arg : Argument {
  Arg(const char* name, Var tensor);
  Arg(const char* name, const std::vector<Var>& tensors);
  Arg(const char* name, const Shape& integers);
  Arg(const char* name, DType dtype);
  template <class Plain>
  Arg(const char* name, Plain plain) : Argument{name, {plain}} {}
};

/// Writes ATen ops into a graph, and remembers how to differentiate them, as PyTorch's autograd does.
class Tape {
 public:
  /// Gives the gradient of the operand with this index, from that of the result.
  using Rule = std::function<Var(Var gradient, int operand)>;

  explicit Tape(bool is_training) : is_recording_(is_training) {}

  bool is_training() const { return is_recording_; }
  const Graph& graph() const { return builder_.graph(); }
  /// Later ops, and their gradients' ops, belong to the module with this dotted path.
  void enter(std::string module) { module_ = std::move(module); }

  Var input(const std::string& name, const TensorType& type);
  /// `name` is within the current module.
  Var parameter(const std::string& name, const TensorType& type);

  /// No gradient flows through these by themselves.
  std::vector<Var> call(const std::string& op, const std::vector<Arg>& arguments, int results);
  Var call(const std::string& op, const std::vector<Arg>& arguments) { return call(op, arguments, 1)[0]; }
  /// Returns `result`, with gradients flowing from it to those of `operands` that vary.
  Var with_gradient(Var result, std::vector<Var> operands, Rule rule);
  /// A call whose first result has the gradient that is derived from the operator's body.
  std::vector<Var> call_with_derived_gradient(const std::string& op, const std::vector<Arg>& arguments,
                                              const std::vector<Var>& operands, int results = 1);

  /// The graph that returns `result` as `name`. In training it also returns each parameter's gradient.
  Graph finish(Var result, const std::string& name);

 private:
  struct Record {
    Var result;
    std::vector<Var> operands;
    Rule rule;
    std::string module;
  };
  std::map<TensorId, Var> gradients_of(Var loss);

  GraphBuilder builder_;
  bool is_recording_;
  std::string module_;
  std::vector<Record> records_;
  std::map<std::string, int> name_counts_;
};

}  // namespace dtplan::models
