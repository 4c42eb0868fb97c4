#include "planner/explain/subjects.h"

#include <algorithm>
#include <map>

#include "planner/base/error.h"
#include "planner/base/text.h"
#include "planner/explain/layer_names.h"

namespace dtplan {
namespace {

/// The inputs and the first results of ops, if they pass. Views are left out.
template <class Passes>
std::vector<TensorId> subjects_where(const PlanIndex& index, Passes&& passes) {
  std::vector<TensorId> found;
  for (const GraphInput& input : index.graph().inputs) found.push_back(input.tensor);
  for (int command = 0; command < count(index.program().commands); ++command) {
    if (index.computing_node(command) != nullptr) found.push_back(index.tensor_of(command));
  }
  std::erase_if(found, [&](TensorId tensor) { return !passes(tensor); });
  return found;
}

[[noreturn]] void refuse(const PlanIndex& index, const std::string& glob) {
  std::vector<std::string> names;
  for (TensorId tensor = 0; tensor < count(index.graph().tensors); ++tensor) {
    names.push_back(index.graph().tensors[tensor].name);
    names.push_back(index.input_of(tensor) == kNone ? index.module(tensor) : index.label(tensor));
  }
  std::erase(names, "");
  const std::string hint = did_you_mean(glob, names);
  throw InputError("'{}' matches no tensor, module or operator{}", glob,
                   hint.empty() ? "; a glob must match a whole name, so try '*' at both ends" : hint);
}

/// By node: how many nodes of its module before it do the very same.
std::vector<int> places_in_modules(const Graph& graph) {
  std::map<std::pair<const Operation*, std::string_view>, int> seen;
  std::vector<int> places;
  places.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) places.push_back(seen[{node.operation.get(), node.module}]++);
  return places;
}

void add_moves(const PlanIndex& index, const std::vector<int>& commands, std::vector<uint64_t>& key) {
  key.push_back(commands.size());
  for (const int command : commands) {
    const auto& move = *index.program().commands[command].as<Instruction::Redistribution>();
    key.insert(key.end(), {Hash{}(move.from), Hash{}(move.to)});
  }
}

std::vector<uint64_t> likeness(const PlanIndex& index, const std::vector<int>& places, TensorId tensor) {
  const Tensor& own = index.graph().tensors[tensor];
  std::vector<uint64_t> key = {Hash{}(own.type.shape), static_cast<uint64_t>(own.type.dtype)};
  if (const int input = index.input_of(tensor); input != kNone) {
    key.insert(key.end(), {Hash{}(fold_layers(index.label(tensor))), Hash{}(index.plan().inputs[input])});
    add_moves(index, index.moves_of(tensor), key);
    return key;
  }
  const Node& node = index.graph().nodes[own.producer];
  key.insert(key.end(),
             {Hash{}(fold_layers(node.module)), std::bit_cast<uintptr_t>(node.operation.get()),
              static_cast<uint64_t>(places[own.producer]),
              static_cast<uint64_t>(std::ranges::find(node.outputs, tensor) - node.outputs.begin())});
  if (const int command = index.command_of(tensor); command != kNone) {
    const Strategy& strategy = index.program().commands[command].as<Instruction::Op>()->strategy;
    key.insert(key.end(), {Hash{}(strategy.inputs), Hash{}(strategy.outputs)});
    add_moves(index, index.moves_before(command), key);
    for (const TensorId output : node.outputs) add_moves(index, index.moves_of(output), key);
  }
  return key;
}

std::vector<TensorId> find_matches(const PlanIndex& index, const std::string& glob) {
  const Graph& graph = index.graph();
  if (const auto named = graph.by_name.find(glob); named != graph.by_name.end()) return {named->second};
  std::vector<bool> is_output(graph.tensors.size());
  for (const GraphOutput& output : graph.outputs)
    is_output[output.tensor] = is_output[output.tensor] || glob_matches(glob, output.name);
  std::vector<TensorId> found;
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    if (is_output[tensor] || glob_matches(glob, graph.tensors[tensor].name) ||
        glob_matches(glob, index.label(tensor)))
      found.push_back(tensor);
  }
  if (!found.empty()) return found;
  found = subjects_where(index, [&](TensorId tensor) {
    const std::string module = index.module(tensor);
    return !module.empty() && (glob_matches(glob, module) || glob_matches(glob + ".*", module));
  });
  if (!found.empty()) return found;
  return subjects_where(index, [&](TensorId tensor) {
    if (index.input_of(tensor) != kNone) return false;
    const std::string& name = graph.nodes[graph.tensors[tensor].producer].operation->name;
    return glob_matches(glob, name) || glob_matches(glob + ".*", name) ||
           glob_matches(glob, short_op_name(name));
  });
}

}  // namespace

std::vector<TensorId> tensors_matching(const PlanIndex& index, const std::string& glob) {
  std::vector<TensorId> found = find_matches(index, glob);
  if (found.empty()) found = find_matches(index, "*." + glob);
  if (found.empty()) refuse(index, glob);
  return found;
}

std::vector<std::vector<TensorId>> group_alike(const PlanIndex& index, const std::vector<TensorId>& tensors) {
  const std::vector<int> places = places_in_modules(index.graph());
  std::vector<std::vector<TensorId>> groups;
  HashMap<std::vector<uint64_t>, int> ids;
  for (const TensorId tensor : tensors) {
    const int id = memoized(ids, likeness(index, places, tensor), [&] {
      groups.emplace_back();
      return count(groups) - 1;
    });
    groups[id].push_back(tensor);
  }
  return groups;
}

}  // namespace dtplan
