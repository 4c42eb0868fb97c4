#include "planner/ir/graph.h"

#include "planner/base/text.h"

namespace dtplan {

TensorId Graph::find(const std::string& name) const {
  if (const auto found = by_name.find(name); found != by_name.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const Tensor& tensor : tensors) names.push_back(tensor.name);
  const std::string hint = did_you_mean(name, names);
  throw InputError("there is no tensor named '{}'{}", name,
                   hint.empty() ? "; name an input, or a result of an op" : hint);
}

const std::string& Graph::label(const GraphInput& input) const {
  return input.path.empty() ? tensors[input.tensor].name : input.path;
}

std::string Graph::describe(int node) const {
  const Node& described = nodes[node];
  if (described.outputs.empty()) return described.operation->name;
  return fmt::format("'{}' = {}", tensors[described.outputs[0]].name, described.operation->name);
}

}  // namespace dtplan
