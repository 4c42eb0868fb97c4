#pragma once

#include <string>
#include <vector>

#include "planner/ir/graph.h"

/// Writes operator calls into a graph, in the manner of PyTorch's tensor methods.
///
/// Every call adds a node, and C++ leaves the order of an operator's operands open. So give an expression at
/// most one operand that adds nodes, or the graph would depend on the compiler.
namespace dtplan {

class OpWriter;
struct Var;

/// A named argument, from any C++ value that an operator takes.
struct Arg : Argument {
  Arg(std::string name, Attribute value) : Argument{std::move(name), std::move(value)} {}
  Arg(const char* name, bool flag) : Argument{name, {flag}} {}
  Arg(const char* name, int integer) : Argument{name, {int64_t{integer}}} {}
  Arg(const char* name, int64_t integer) : Argument{name, {integer}} {}
  Arg(const char* name, double real) : Argument{name, {real}} {}
  Arg(const char* name, const char* text) : Argument{name, {std::string(text)}} {}
  Arg(const char* name, DType dtype);
  Arg(const char* name, const Shape& integers);
  Arg(const char* name, const Var& tensor);
  Arg(const char* name, const std::vector<Var>& tensors);
};
using Args = std::vector<Arg>;

/// A tensor of the graph that is being written, or None. A negative dim counts from the end.
struct Var {
  OpWriter* writer = nullptr;
  TensorId id = kNone;

  explicit operator bool() const { return id != kNone; }
  Shape shape() const;
  DType dtype() const;
  int rank() const { return count(shape()); }
  int64_t size(int dim) const;

  /// Calls `op` with this as its `self`.
  Var call(const std::string& op, Args arguments = {}) const;
  std::vector<Var> call(const std::string& op, Args arguments, int results) const;

  /// These three add no node if there is nothing to do. `widened` gives at least float32.
  Var view(const Shape& shape) const;
  Var to(DType dtype) const;
  Var widened() const;

  Var transpose(int first, int second) const;
  Var unsqueeze(int dim) const { return call("unsqueeze", {{"dim", dim}}); }
  Var sum(const Shape& dims, bool keeps_dims = false) const;
  Var pow(double exponent) const { return call("pow.Tensor_Scalar", {{"exponent", exponent}}); }
  /// These two cut the last dim.
  Var slice(int64_t start, int64_t end, int64_t step = 1) const;
  std::vector<Var> split(const Shape& sizes) const;

  Var operator-() const { return call("neg"); }
  Var operator+(Var other) const { return call("add.Tensor", {{"other", other}}); }
  Var operator-(Var other) const { return call("sub.Tensor", {{"other", other}}); }
  Var operator*(Var other) const { return call("mul.Tensor", {{"other", other}}); }
  Var operator/(Var other) const { return call("div.Tensor", {{"other", other}}); }
  Var operator+(double number) const { return call("add.Scalar", {{"other", number}}); }
  Var operator*(double number) const { return call("mul.Scalar", {{"other", number}}); }
  Var operator/(double number) const { return call("div.Scalar", {{"other", number}}); }
};

/// Where calls go. It decides their results' names and their module.
class OpWriter {
 public:
  OpWriter() = default;
  OpWriter(const OpWriter&) = delete;
  OpWriter& operator=(const OpWriter&) = delete;
  virtual ~OpWriter() = default;

  virtual const Graph& graph() const = 0;

  std::vector<Var> call(const std::string& op, const Args& arguments, int results);
  Var call(const std::string& op, const Args& arguments) { return call(op, arguments, 1)[0]; }
  /// Joins along the last dim.
  Var cat(const std::vector<Var>& parts) { return call("cat", {{"tensors", parts}, {"dim", -1}}); }

 private:
  /// Appends the node to the graph. A Slot of `arguments` holds a TensorId.
  virtual void add_node(const std::string& op, std::vector<Argument> arguments, int results) = 0;
};

}  // namespace dtplan
