#include <algorithm>
#include <map>

#include "planner/ops/graph_builder.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/shaping.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/rewriter.h"

namespace dtplan {
namespace {

constexpr int kHeadsDim = 1;

int slot_named(const Operation& operation, std::string_view name) {
  const auto found = std::ranges::find(operation.arguments, name, &Argument::name);
  return found == operation.arguments.end() || found->value.as<Slot>() == nullptr
             ? kNone
             : found->value.as<Slot>()->index;
}

SharedHeads heads_of(const Operation& operation) {
  if (operation.traits.kind != OpKind::attention || operation.declares_results) return {};
  std::vector<int64_t> heads;
  for (const char* name : {"query", "key", "value"}) {
    const int slot = slot_named(operation, name);
    if (slot == kNone || operation.body.equations[slot].type.rank() != 4) return {};
    heads.push_back(operation.body.equations[slot].type.shape[kHeadsDim]);
  }
  return heads[1] == heads[2] && heads[1] > 0 && heads[0] > heads[1] ? SharedHeads{heads[0], heads[1]}
                                                                     : SharedHeads{};
}

class KeyHeadCopier {
 public:
  KeyHeadCopier(const Model& model, int copies) : model_(model), copies_(copies), out_(model) {}

  Model run() {
    for (const Node& node : model_.graph.nodes) {
      const SharedHeads heads = heads_of(*node.operation);
      heads.keys > 0 && heads.queries % (heads.keys * copies_) == 0 ? rewrite(node) : out_.copy(node);
    }
    if (widened_.empty())
      throw InputError("no attention op has {} or more query heads for each key head, in equal parts",
                       copies_);
    out_.copy_outputs();
    return out_.finish();
  }

 private:
  TensorType with_copies(TensorType type) const {
    type.shape[kHeadsDim] *= copies_;
    return type;
  }

  /// The same call, traced on the copies.
  std::shared_ptr<const Operation> widened(const Node& node) const {
    const Operation& operation = *node.operation;
    GraphBuilder builder(model_.rules.registry);
    for (int slot = 0; slot < operation.body.input_count(); ++slot) {
      const TensorType& type = operation.body.equations[slot].type;
      builder.add_input(fmt::format("input{}", slot), is_copied(node, slot) ? with_copies(type) : type,
                        InputKind::input);
    }
    NodeSpec spec{operation.name, operation.arguments, {}, "", "", true};
    for (size_t result = 0; result < node.outputs.size(); ++result)
      spec.results.push_back({fmt::format("result{}", result)});
    builder.add_node(spec);
    return builder.graph().nodes.back().operation;
  }

  static bool is_copied(const Node& node, int slot) {
    return slot == slot_named(*node.operation, "key") || slot == slot_named(*node.operation, "value");
  }

  /// From a tensor of `type` to its copies, or back from their gradients to its own.
  std::shared_ptr<const Operation> copying(const TensorType& type, bool is_back) {
    const std::vector<uint64_t> key = {Hash{}(type.shape), static_cast<uint64_t>(type.dtype), is_back};
    return memoized(copyings_, key, [&] {
      Trace trace({is_back ? with_copies(type) : type});
      const Value given = trace.inputs()[0];
      const Value head = iota_along(with_copies(type).shape, kHeadsDim) / copies_;
      const std::vector<int> addressing = addressing_along(type.rank(), kHeadsDim);
      const Value made =
          is_back ? cast(scatter_combined(type.shape, addressing, {head}, widen(given), {}), type.dtype)
                  : gather(given, addressing, {head}, with_copies(type).shape);
      return derived_operation(is_back ? "dtplan.sum_head_copies" : "dtplan.copy_heads",
                               trace.finish({made}));
    });
  }

  void rewrite(const Node& node) {
    const Graph& graph = model_.graph;
    const auto add = [&](std::shared_ptr<const Operation> operation, std::vector<TensorId> inputs,
                         const std::vector<Rewriter::Result>& results) {
      return out_.add(std::move(operation), std::move(inputs), results, node.module, node.phase, node.origin);
    };
    std::vector<TensorId> inputs;
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      const TensorId input = node.inputs[slot];
      inputs.push_back(node.body().reads[slot] ? out_.use(input, node.phase) : kNone);
      if (!is_copied(node, slot) || inputs.back() == kNone) continue;
      const Tensor& tensor = graph.tensors[input];
      inputs.back() = memoized(copied_, input, [&] {
        return add(copying(tensor.type, false), {inputs.back()}, {{tensor.name + "@copies"}})[0];
      });
    }
    const std::shared_ptr<const Operation> operation =
        memoized(widened_, node.operation.get(), [&] { return widened(node); });
    const auto is_wider = [&](int result) {
      return operation->body.result_type(result) != graph.tensors[node.outputs[result]].type;
    };
    std::vector<Rewriter::Result> results;
    for (int result = 0; result < count(node.outputs); ++result) {
      results.push_back(out_.same_as(node.outputs[result]));
      if (is_wider(result)) results.back() = {results.back().name + "@copies"};
    }
    const std::vector<TensorId> made = add(operation, std::move(inputs), results);
    for (int result = 0; result < count(made); ++result) {
      const TensorId old = node.outputs[result];
      out_.bind(old, is_wider(result)
                         ? add(copying(graph.tensors[old].type, true), {made[result]}, {out_.same_as(old)})[0]
                         : made[result]);
    }
  }

  const Model& model_;
  int copies_;
  Rewriter out_;
  std::map<TensorId, TensorId> copied_;
  std::map<const Operation*, std::shared_ptr<const Operation>> widened_;
  HashMap<std::vector<uint64_t>, std::shared_ptr<const Operation>> copyings_;
};

}  // namespace

SharedHeads shared_heads(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (const SharedHeads heads = heads_of(*node.operation); heads.keys > 0) return heads;
  }
  return {};
}

Model with_key_head_copies(const Model& model, int copies) { return KeyHeadCopier(model, copies).run(); }

}  // namespace dtplan
