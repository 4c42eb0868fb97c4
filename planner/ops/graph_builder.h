#pragma once

#include <string>
#include <unordered_map>

#include "planner/ops/aliases.h"
#include "planner/ops/registry/registry.h"

namespace dtplan {

/// In the order of the parameters and without the ignored ones, so that equal calls look equal.
std::vector<Argument> normal_arguments(const std::vector<Argument>& given, const Signature& signature);

/// Makes a well-formed graph: it checks names and arguments, infers each result's type, and turns in-place
/// ops into ops that make new tensors.
class GraphBuilder {
 public:
  /// Goes on from `start`, whose tensors count as distinct whatever views made them.
  explicit GraphBuilder(std::shared_ptr<const Registry> registry = Registry::built_in(), Graph start = {});
  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  const Registry& registry() const { return *registry_; }
  const Graph& graph() const { return graph_; }
  Graph finish() { return std::move(graph_); }

  TensorId add_input(const std::string& name, const TensorType& type, InputKind kind, std::string path = "",
                     bool requires_grad = true);
  /// Results that are only written to an argument may be left unnamed.
  void add_node(const NodeSpec& spec);
  /// Returns the latest values of `output.tensor`. One that is a new version of an input `updates` it.
  void add_output(GraphOutput output);

  /// The tensor that an in-place op wrote `tensor` to, or `tensor` itself.
  TensorId original(TensorId tensor) const { return aliases_.original(tensor); }
  /// These four forward to Aliases, which documents them.
  bool was_written(TensorId tensor) const { return aliases_.was_written(tensor); }
  TensorId contents_of(TensorId owner) const { return aliases_.contents_of(owner); }
  Aliases::Storage storage_of(TensorId tensor) { return aliases_.storage_of(tensor); }
  void declare_layout(TensorId tensor, Strided layout) { aliases_.declare_layout(tensor, std::move(layout)); }
  /// `stem` with a suffix that no tensor has.
  std::string fresh_name(const std::string& stem);

 private:
  TensorId add_tensor(const std::string& name, const TensorType& type, int producer);
  void check_new_name(const std::string& name) const;
  void add_resolved(const NodeSpec& spec, const Resolution& resolution);
  Operation trace(const NodeSpec& spec, const Resolution& resolution, std::vector<Argument> arguments,
                  const std::vector<TensorId>& inputs) const;

  std::shared_ptr<const Registry> registry_;
  Graph graph_;
  Aliases aliases_;
  std::unordered_map<std::string, std::shared_ptr<const Operation>> operations_;
  int fresh_names_ = 0;
};

}  // namespace dtplan
