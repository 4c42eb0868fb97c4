#include "runtime/check/inputs.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/philox.h"
#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/step/passes/optimizer.h"
#include "planner/step/passes/structure.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

constexpr int64_t kUnbounded = INT64_MAX;

/// Lowers each integer value's bound to the size of any table that it goes on to index.
void bound_through(const Body& body, std::vector<int64_t>& bounds) {
  for (int value = count(body.equations) - 1; value >= 0; --value) {
    const Equation& equation = body.equations[value];
    const auto* gather = equation.as<prim::Gather>();
    const auto* scatter = equation.as<prim::Scatter>();
    std::vector<int64_t> wanted(equation.operands.size(),
                                is_floating(equation.type.dtype) || equation.type.dtype == DType::boolean
                                    ? kUnbounded
                                    : bounds[value]);
    if (gather != nullptr || scatter != nullptr) {
      const std::vector<int>& addressing = gather != nullptr ? gather->addressing : scatter->addressing;
      const Shape& table = (gather != nullptr ? body.equations[equation.operands[0]] : equation).type.shape;
      for (size_t dim = 0, operand = 1; dim < table.size(); ++dim) {
        if (addressing[dim] == prim::kIndexed) wanted[operand++] = table[dim];
      }
    }
    for (size_t operand = 0; operand < wanted.size(); ++operand) {
      bounds[equation.operands[operand]] = std::min(bounds[equation.operands[operand]], wanted[operand]);
    }
  }
}

std::vector<int64_t> index_bounds(const Graph& graph) {
  std::vector<int64_t> bounds(graph.tensors.size(), kUnbounded);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Body& body = node->body();
    std::vector<int64_t> inside(body.equations.size(), kUnbounded);
    for (size_t result = 0; result < body.results.size(); ++result) {
      inside[body.results[result]] = std::min(inside[body.results[result]], bounds[node->outputs[result]]);
    }
    bound_through(body, inside);
    for (size_t slot = 0; slot < node->inputs.size(); ++slot)
      bounds[node->inputs[slot]] = std::min(bounds[node->inputs[slot]], inside[slot]);
  }
  return bounds;
}

Seeding seeding_of(const ShardedStep& sharded, int index, int64_t bound) {
  const GraphInput& input = sharded.graph().inputs[index];
  const TensorType& type = sharded.graph().tensors[input.tensor].type;
  if (input.kind == InputKind::microbatch_index) return {0, 0, 0};
  double low = 0;
  double high =
      bound == kUnbounded
          ? 8
          : static_cast<double>(std::min<int64_t>(bound, size_of(type.dtype) <= 2 ? INT8_MAX : INT32_MAX));
  if (type.dtype == DType::boolean) high = 2;
  if (is_floating(type.dtype)) {
    // Weights shrink with their fan-in, so that a deep model stays finite. A buffer may be a variance.
    const bool is_matrix = input.kind == InputKind::parameter && type.rank() >= 2 && type.shape[0] > 0;
    high = is_matrix ? std::sqrt(3 * static_cast<double>(type.shape[0]) /
                                 static_cast<double>(element_count(type.shape) + 1))
                     : 1;
    const bool is_norm = std::ranges::any_of(sharded.inputs[index], [](const AxisPlacement& entry) {
      return entry.reduction.kind == Reduction::norm;
    });
    low = is_norm || input.kind == InputKind::buffer ? 0 : -high;
  }
  return {low, high, uint64_t{1} << 63 | index};  // The random ops' streams have that bit clear.
}

/// Seeds optimizer state as it would be after 100 steps, where an update depends smoothly on its gradient.
/// From zeros, AdamW's update is the gradient's sign, which rounding can flip.
Seeding state_seeding(const OptimizerState& state, int index, const std::vector<Seeding>& earlier) {
  if (state.kind == OptimizerState::master_weights) return earlier[state.parameter];
  const uint64_t stream = uint64_t{1} << 63 | index;
  if (state.kind == OptimizerState::second_moment) return {1e-4, 2e-4, stream};
  return state.kind == OptimizerState::step_count ? Seeding{100, 100, stream} : Seeding{0, 0, stream};
}

Array seeded_input(const TensorType& type, const Seeding& seeding, uint64_t seed) {
  const auto [low, high, stream] = seeding;
  std::vector<double> numbers(element_count(type.shape));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = low + (high - low) * kernels::uniform(seed, stream, i);
    if (!is_floating(type.dtype)) numbers[i] = std::floor(numbers[i]);
  }
  return array_of(type, numbers);
}

void check_names(const Graph& graph, const NamedArrays& given) {
  std::vector<std::string> names;
  for (const GraphInput& input : graph.inputs)
    names.insert(names.end(), {graph.tensors[input.tensor].name, graph.label(input)});
  const std::set<std::string> known(names.begin(), names.end());
  for (const auto& [name, array] : given) {
    if (!known.contains(name))
      throw InputError("--inputs has '{}', which is not an input of the graph{}", name,
                       did_you_mean(name, names));
  }
}

const Array* find_in(const NamedArrays& arrays, const std::string& name) {
  const auto found = arrays.find(name);
  return found == arrays.end() ? nullptr : &found->second;
}

}  // namespace

std::vector<Seeding> input_seedings(const ShardedStep& sharded) {
  const std::vector<GraphInput>& inputs = sharded.graph().inputs;
  std::vector<int64_t> bounds = index_bounds(sharded.graph());
  for (int index = 0; index < count(inputs); ++index) {
    int64_t& bound = bounds[inputs[sharded.step->original_input(index)].tensor];
    bound = std::min(bound, bounds[inputs[index].tensor]);
  }
  std::vector<Seeding> seedings;
  for (int index = 0; index < count(sharded.inputs); ++index) {
    const GraphInput& input = inputs[index];
    const int original = sharded.step->original_input(index);
    seedings.push_back(original != index ? Seeding(seedings[original])
                       : input.kind == InputKind::optimizer_state
                           ? state_seeding(optimizer_state(sharded.graph(), index), index, seedings)
                           : seeding_of(sharded, index, bounds[input.tensor]));
  }
  return seedings;
}

std::vector<Array> gather_inputs(const ShardedStep& sharded, const NamedArrays& given,
                                 const NamedArrays& weights, uint64_t seed) {
  const Graph& graph = sharded.graph();
  check_names(graph, given);
  const std::vector<bool> needed = needed_tensors(graph);
  const std::vector<Seeding> seedings = input_seedings(sharded);
  std::vector<Array> inputs(graph.inputs.size());
  std::vector<bool> is_copied(inputs.size());
  for (int index = 0; index < count(inputs); ++index) {
    if (sharded.step->original_input(index) != index) is_copied[sharded.step->original_input(index)] = true;
  }
  std::vector<std::string> seeded_weights;
  for (int index = 0; index < count(inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    const Tensor& tensor = graph.tensors[input.tensor];
    if (const int original = sharded.step->original_input(index); original != index) {
      inputs[index] = inputs[original];
      continue;
    }
    if (!needed[input.tensor] && !is_copied[index]) continue;
    const bool is_derived = index >= count(sharded.source_model().graph.inputs);
    const Array* found = find_in(given, tensor.name);
    if (found == nullptr) found = find_in(given, graph.label(input));
    if (found == nullptr) found = find_in(weights, graph.label(input));
    // Widening loses nothing, and is what a gradient check in float64 needs.
    if (found != nullptr && tensor.type.dtype == DType::float64 && is_floating(found->type.dtype) &&
        found->shape() == tensor.type.shape) {
      inputs[index] = array_of(tensor.type, numbers_of<double>(*found));
      continue;
    }
    if (found != nullptr && found->type != tensor.type) {
      throw InputError("'{}' is given as {}, but the graph takes {}", tensor.name, to_string(found->type),
                       to_string(tensor.type));
    }
    if (found == nullptr && input.kind == InputKind::input && !given.empty()) {
      throw InputError("--inputs lacks '{}' ({}); add it, or leave --inputs out for seeded values",
                       tensor.name, to_string(tensor.type));
    }
    if (found == nullptr && input.kind == InputKind::optimizer_state) {
      const OptimizerState state = optimizer_state(graph, index);
      if (state.kind == OptimizerState::master_weights && inputs[state.parameter].storage) {
        inputs[index] = array_of(tensor.type, numbers_of<double>(inputs[state.parameter]));
        continue;
      }
    }
    if (found == nullptr && input.kind != InputKind::input && !is_derived)
      seeded_weights.push_back(graph.label(input));
    inputs[index] = found != nullptr ? *found : seeded_input(tensor.type, seedings[index], seed);
  }
  if (!seeded_weights.empty() && !(given.empty() && weights.empty())) {
    logging::warn("{} weights have no values and were seeded, first '{}'", seeded_weights.size(),
                  seeded_weights[0]);
  }
  return inputs;
}

}  // namespace dtplan::runtime
