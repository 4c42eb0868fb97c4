#include "planner/plan/pytorch_limits.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "planner/ops/graph_builder.h"

namespace dtplan {
namespace {

constexpr std::string_view kRemedy = "plan it with --target torch";

bool is_sharded(const Placement& placement) {
  return std::ranges::any_of(placement, &AxisPlacement::is_shard);
}

bool splits_dim(const Placement& placement, int dim) {
  return std::ranges::any_of(
      placement, [&](const AxisPlacement& entry) { return entry.is_shard() && entry.sub_dim.dim == dim; });
}

bool splits_indexed_dim(const std::vector<int>& addressing, const Placement& table) {
  for (int dim = 0; dim < count(addressing); ++dim) {
    if (addressing[dim] == prim::kIndexed && splits_dim(table, dim)) return true;
  }
  return false;
}

/// Whether a rank must know which shard it has, or hear from other ranks, to evaluate the equation.
bool depends_on_rank(const Body& body, const ShardedBody& sharded, int index) {
  const Equation& equation = body.equations[index];
  const ShardedBody::Entry& entry = sharded.values[index];
  if (entry.reduced_axes != 0 || equation.as<prim::Random>() != nullptr ||
      equation.as<prim::Route>() != nullptr)
    return true;
  for (const int operand : equation.operands) {
    if ((entry.filled_axes & axes_of_kind(sharded.values[operand].held(), AxisPlacement::replicate)) != 0)
      return true;
  }
  if (const auto* slice = equation.as<prim::Slice>()) return splits_dim(entry.made, slice->dim);
  if (const auto* scatter = equation.as<prim::Scatter>())
    return splits_indexed_dim(scatter->addressing, entry.made);
  if (const auto* gather = equation.as<prim::Gather>())
    return splits_indexed_dim(gather->addressing, sharded.values[equation.operands[0]].made);
  return equation.as<prim::Iota>() != nullptr && is_sharded(entry.made);
}

TensorType stretched(TensorType type, const Placement& placement, int factor) {
  for (const AxisPlacement& entry : placement) {
    if (entry.is_shard()) type.shape[entry.sub_dim.dim] *= factor;
  }
  return type;
}

bool is_same_equation(const Equation& a, const Equation& b) {
  if (a.primitive.index() != b.primitive.index() || a.operands != b.operands) return false;
  if (const auto* slice = a.as<prim::Slice>()) return slice->start == b.as<prim::Slice>()->start;
  if (const auto* map = a.as<prim::Map>()) return map->function == b.as<prim::Map>()->function;
  const auto* constant = a.as<prim::Constant>();
  return constant == nullptr ||
         (constant->integer == b.as<prim::Constant>()->integer &&
          std::bit_cast<uint64_t>(constant->real) == std::bit_cast<uint64_t>(b.as<prim::Constant>()->real));
}

/// Traces the op again, with its split dims `factor` times as long. A size in an argument, a count such as a
/// mean's, or a pass's change then shows as another body. Shorter dims would not do: bodies treat a dim of
/// size 1 apart.
bool traces_alike(const Model& model, const Node& node, const ShardedBody& sharded, int factor) {
  const Body& body = node.body();
  const auto type_of = [&](int value) {
    return stretched(body.equations[value].type, sharded.values[value].made, factor);
  };
  GraphBuilder builder(model.rules.registry);
  const Operation& operation = *node.operation;
  // The slots of its arguments are the ids of the inputs below.
  NodeSpec spec{operation.name, operation.arguments, {}, "", operation.fallback_reason, true};
  int slots = 0;
  for (Argument& argument : spec.arguments) for_each_slot(argument.value, [&](int) { ++slots; });
  if (slots != body.input_count()) return false;
  for (const int result : body.results)
    spec.results.push_back({fmt::format("result{}", spec.results.size()), type_of(result)});
  try {
    for (int slot = 0; slot < body.input_count(); ++slot)
      builder.add_input(fmt::format("input{}", slot), type_of(slot), InputKind::input);
    builder.add_node(spec);
  } catch (const InputError&) {
    return false;
  }
  const Body& again = builder.graph().nodes.back().body();
  if (again.equations.size() != body.equations.size() || again.results != body.results) return false;
  for (int value = 0; value < count(body.equations); ++value) {
    if (!is_same_equation(body.equations[value], again.equations[value]) ||
        again.equations[value].type != type_of(value))
      return false;
  }
  return true;
}

/// A window inside a matmul, as in a convolution, counts positions from the start of the whole dim. PyTorch's
/// fused kernels count from the start of what they are given. The bridge gives them attention in blocks.
template <class IsSharded>
bool splits_fused_positions(const Body& body, IsSharded&& is_value_sharded) {
  if (!body.contains<prim::Contract>() || body.is_attention) return false;
  for (int value = 0; value < count(body.equations); ++value) {
    if (body.equations[value].as<prim::Iota>() != nullptr && is_value_sharded(value)) return true;
  }
  return false;
}

bool needs_own_kernel(const Body& body) {
  return body.contains<prim::Linalg>() || body.contains<prim::Custom>() || body.contains<prim::Opaque>();
}

void check_op(const Model& model, const Node& node, const ShardedBody& sharded) {
  const Body& body = node.body();
  if (body.contains<prim::Route>())
    throw Rejection("PyTorch has no such operator; export the model with dtplan.export");
  if (splits_fused_positions(body, [&](int value) { return is_sharded(sharded.values[value].made); }))
    throw Rejection("PyTorch's kernel cannot be split by position; {}", kRemedy);
  if (needs_own_kernel(body) && !is_plain_call(model, node, sharded))
    throw Rejection("PyTorch's kernel cannot run it on these shards; pin its inputs to R");
}

void check_boundary(const Program& program, TensorId id, const Placement& placement,
                    const std::string& label) {
  if (!as_plain(placement, program.graph().tensors[id].type.shape, program.mesh) ||
      axes_of_kind(placement, AxisPlacement::partial) != 0) {
    throw Rejection(
        "'{}' is pinned to {}, but PyTorch takes and gives tensors only in R and S(d); change the pin", label,
        to_string(program.text(id, placement)));
  }
}

}  // namespace

bool is_plain_call(const Model& model, const Node& node, const ShardedBody& sharded) {
  const Body& body = node.body();
  if (node.operation->traits.is_derived()) return false;
  for (int index = 0; index < count(body.equations); ++index) {
    if (depends_on_rank(body, sharded, index)) return false;
  }
  // One length proves nothing: a mean over one of two micro-batches has the count of twice its length.
  return traces_alike(model, node, sharded, 1) && traces_alike(model, node, sharded, 2);
}

bool is_attention_by_position(const Model& model, const Node& node, const ShardedBody& sharded) {
  const Body& body = node.body();
  if (node.operation->traits.kind != OpKind::attention || node.operation->traits.is_derived()) return false;
  for (int index = 0; index < count(body.equations); ++index) {
    if (body.equations[index].as<prim::Iota>() == nullptr && depends_on_rank(body, sharded, index))
      return false;
  }
  return traces_alike(model, node, sharded, 1);
}

bool pytorch_can_split(const Body& body, const Split& split) {
  if (body.contains<prim::Linalg>())
    return std::ranges::all_of(split.values, &AxisPlacement::is_replicate, &Split::Entry::made);
  return !splits_fused_positions(body, [&](int value) { return split.values[value].made.is_shard(); });
}

void check_pytorch_can_run(const Program& program) {
  const Graph& graph = program.graph();
  if (program.recipe().optimizer != Optimizer::none)
    throw Rejection("it holds an optimizer step, which is left to PyTorch; {}", kRemedy);
  if (program.recipe().fp8 != Fp8::none)
    throw Rejection("it is priced in fp8, and the bridge runs no matmul so; plan it without --fp8");
  if (const Framework& framework = program.cluster.framework;
      framework.overlaps_more() || framework.causal_balance > 0 || framework.uses_copy_engines) {
    throw Rejection(
        "it is priced with overlaps that only another trainer makes; plan it with no other "
        "--framework than torch");
  }
  for (const Program::Value& value : program.values) {
    if (axes_of_kind(value.placement, AxisPlacement::single) == 0) continue;
    throw Rejection("'{}' is on a submesh, in {}, which PyTorch cannot run; take out the pins to At(i)",
                    graph.tensors[value.tensor].name, to_string(program.text(value.tensor, value.placement)));
  }
  for (int input = 0; input < count(graph.inputs); ++input)
    check_boundary(program, graph.inputs[input].tensor, program.inputs[input],
                   graph.label(graph.inputs[input]));
  for (int output = 0; output < count(graph.outputs); ++output)
    check_boundary(program, graph.outputs[output].tensor, program.outputs[output],
                   graph.outputs[output].name);
  std::unordered_set<const ShardedBody*> checked;
  for (int index = 0; index < count(program.commands); ++index) {
    const auto* op = program.commands[index].as<Instruction::Op>();
    const ShardedBody* sharded = program.commands[index].sharded.get();
    if (op == nullptr || !checked.insert(sharded).second) continue;
    at_place([&] { return describe_command(program, index); },
             [&] { check_op(program.model(), graph.nodes[op->node], *sharded); });
  }
}

}  // namespace dtplan
