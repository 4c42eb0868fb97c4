#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ops/registry.h"

namespace dtplan {

struct ResultSpec {
  std::string name;
  std::optional<TensorType> type{};  ///< Needed only where the operator has no definition.
};

/// One op as a file gives it.
struct NodeSpec {
  std::string op;
  std::vector<Argument> arguments;  ///< Here a Slot holds a TensorId.
  std::vector<ResultSpec> results;
  std::string module{};
  /// If set, the op is not looked up, and this says why.
  std::string fallback_reason{};
};

/// Makes a well-formed graph: it checks names and arguments, and infers each result's type.
class GraphBuilder {
 public:
  explicit GraphBuilder(const Registry& registry = Registry::built_in()) : registry_(registry) {}

  const Graph& graph() const { return graph_; }
  Graph finish() { return std::move(graph_); }

  TensorId add_input(const std::string& name, const TensorType& type, InputKind kind, std::string path = "");
  /// Leaves the graph unchanged if it throws.
  void add_node(const NodeSpec& spec);
  void add_output(TensorId tensor, int gradient_of = kNone);

 private:
  TensorId add_tensor(const std::string& name, const TensorType& type, int producer);
  void check_new_name(const std::string& name) const;
  Operation trace(const NodeSpec& spec, const Resolution& resolution, std::vector<Argument> arguments,
                  const std::vector<TensorId>& inputs) const;

  const Registry& registry_;
  Graph graph_;
  std::unordered_map<std::string, std::shared_ptr<const Operation>> operations_;
};

}  // namespace dtplan
