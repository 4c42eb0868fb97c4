#include "runtime/check/strategy_proof.h"

#include <algorithm>

#include "planner/base/combinations.h"
#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"
#include "planner/problem/split_catalog.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/check/runnable.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

Program program_for(const StepPtr& step, const Strategy& strategy, const Mesh& mesh) {
  const Graph& graph = step->graph();
  const Node& node = graph.nodes.back();
  Plan plan{{step, mesh, default_cluster()}};
  plan.inputs.assign(graph.inputs.size(), Placement(mesh.axis_count()));
  for (size_t slot = 0; slot < node.inputs.size(); ++slot)
    plan.inputs[node.inputs[slot]] = strategy.inputs[slot];
  plan.instructions.push_back({Instruction::Op{count(graph.nodes) - 1, strategy}});
  for (int output = 0; output < count(graph.outputs); ++output) {
    plan.outputs.push_back(strategy.outputs[graph.outputs[output].tensor - node.outputs[0]]);
    plan.instructions.push_back({Instruction::Output{output}});
  }
  return lower(plan);
}

/// A partial norm is a magnitude, so no negative value can be scattered as one.
void make_norms_positive(const Program& program, std::vector<Array>& inputs) {
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (!inputs[input].storage || std::ranges::none_of(program.inputs[input], [](const AxisPlacement& entry) {
          return entry.reduction.kind == Reduction::norm;
        }))
      continue;
    std::vector<double> numbers = numbers_of<double>(inputs[input]);
    for (double& number : numbers) number = std::abs(number);
    inputs[input] = array_of(inputs[input].type, numbers);
  }
}

std::string listing(const Graph& graph, const std::vector<Array>& inputs) {
  constexpr size_t kMaxShown = 8;
  std::vector<std::string> parts;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (!inputs[input].storage) continue;
    std::vector<std::string> numbers;
    for (const double number : numbers_of<double>(inputs[input])) {
      if (numbers.size() <= kMaxShown)
        numbers.push_back(numbers.size() < kMaxShown ? fmt::format("{:.3g}", number) : "...");
    }
    parts.push_back(fmt::format("{} = {} [{}]", graph.tensors[input].name, to_string(inputs[input].type),
                                join(numbers, ", ")));
  }
  return join(parts, "; ");
}

}  // namespace

std::vector<Strategy> strategies_of(const Node& node, const Mesh& mesh) {
  const Body& body = node.body();
  OperationSplits known(body);
  std::vector<int> ids = known.of_whole_dims();
  ids.insert(ids.begin(), OperationSplits::kReplicated);
  using enum Reduction::Kind;
  for (const Reduction reduction : {Reduction{sum}, Reduction{avg}, Reduction{max}, Reduction{min},
                                    Reduction{product}, Reduction{norm, 2}}) {
    std::vector<int> slots;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (body.reads[slot] && can_be_partial(body.equations[slot].type.dtype, reduction))
        slots.push_back(slot);
    }
    for (const int id : known.carrying_some_of(slots, reduction)) ids.push_back(id);
  }
  std::vector<std::vector<const Split*>> per_axis(mesh.axis_count());
  for (std::vector<const Split*>& splits : per_axis) {
    for (const int id : ids) splits.push_back(&known[id]);
  }
  std::vector<Strategy> strategies;
  for_each_combination(per_axis, [&](const std::vector<const Split*>& splits) {
    const std::optional<ShardedBody> sharded = combine_splits(splits, mesh);
    if (!sharded) return;
    Strategy strategy = strategy_of(body, *sharded);
    if (std::ranges::count(strategies, strategy) == 0 &&
        follows_from_operands(known.splitter(), *sharded, mesh))
      strategies.push_back(std::move(strategy));
  });
  return strategies;
}

std::string describe_strategy(const Graph& graph, const Node& node, const Strategy& strategy,
                              const Mesh& mesh) {
  const auto side = [&](const std::vector<TensorId>& tensors, const std::vector<Placement>& placements) {
    std::vector<std::string> parts;
    for (size_t index = 0; index < tensors.size(); ++index) {
      const Tensor& tensor = graph.tensors[tensors[index]];
      parts.push_back(tensor.name + " " +
                      to_string(format_placement(placements[index], tensor.type.shape, mesh)));
    }
    return join(parts, ", ");
  };
  return side(node.inputs, strategy.inputs) + " -> " + side(node.outputs, strategy.outputs);
}

StrategyProof prove_strategies(const Graph& graph, const std::vector<Mesh>& meshes, const NamedArrays& given,
                               int max_a_mesh) {
  StrategyProof proof;
  const StepPtr step = make_step(Model{graph});
  for (const Mesh& mesh : meshes) {
    const std::vector<Strategy> strategies = strategies_of(graph.nodes.back(), mesh);
    for (size_t index = 0; index < strategies.size(); index += ceil_div(count(strategies), max_a_mesh)) {
      const Program program = program_for(step, strategies[index], mesh);
      if (proof.strategies++ == 0) check_runnable(program);
      std::vector<Array> inputs = gather_inputs(program, given, {}, 0);
      make_norms_positive(program, inputs);
      std::string failure;
      try {
        const RunReport report = prove(program, inputs, {}, 0);
        if (!report.ok()) failure = report.failures.back();
      } catch (const Error& error) {
        if (index == 0) throw;  // That one is replicated, so the rule is not to blame.
        failure = error.what();
      }
      if (failure.empty()) continue;
      proof.counterexample =
          fmt::format("on mesh {}, strategy {} is wrong: {}. The inputs were {}", to_string(mesh),
                      describe_strategy(graph, graph.nodes.back(), strategies[index], mesh), failure,
                      listing(graph, inputs));
      return proof;
    }
  }
  return proof;
}

}  // namespace dtplan::runtime
