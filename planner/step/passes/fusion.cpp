#include <algorithm>
#include <map>
#include <numeric>

#include "planner/base/hash.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Sorts nodes into chains. A chain stays open until something outside it reads it, so all of it can run at
/// its last member's place.
class Chains {
 public:
  Chains(const Model& model, const Recipe& recipe)
      : graph_(model.graph),
        pipeline_(recipe.pipeline),
        separates_losses_(recipe.separates_losses),
        live_(live_nodes(graph_)),
        is_fusible_(fusible_nodes(graph_, recipe)),
        sources_(tensor_sources(graph_)),
        roots_(storage_roots(graph_)),
        members_(graph_.nodes.size()),
        chain_of_(graph_.nodes.size(), kNone),
        is_open_(graph_.nodes.size()),
        may_be_partial_(graph_.nodes.size()),
        is_read_outside_(graph_.tensors.size()),
        is_pinned_(graph_.tensors.size()) {
    for (const auto& [tensor, pin] : model.tensor_pins) is_pinned_[roots_[tensor]] = true;
    for (int index = 0; index < count(graph_.nodes); ++index) {
      if (live_[index] && !graph_.nodes[index].body().is_view()) add(index);
    }
    for (int index = 0; index < count(graph_.nodes); ++index) {
      for (const TensorId root : chain_of_[index] == kNone ? std::vector<TensorId>{} : operand_roots(index))
        is_read_outside_[root] = is_read_outside_[root] || chain_of(root) != chain_of_[index];
    }
    for (const GraphOutput& output : graph_.outputs) is_read_outside_[roots_[output.tensor]] = true;
  }

  /// In order, if `node` is the last of its chain; else empty.
  const std::vector<int>& ending_at(int node) const { return members_[node]; }
  /// The last node of the chain that makes a tensor, or what it is a view of.
  int chain_of(TensorId tensor) const {
    const int producer = graph_.tensors[roots_[tensor]].producer;
    return producer == kNone ? kNone : chain_of_[producer];
  }
  bool is_read_outside(TensorId root) const { return is_read_outside_[root]; }

 private:
  std::vector<TensorId> operand_roots(int index) const {
    std::vector<TensorId> roots;
    for_each_read(graph_.nodes[index], [&](TensorId input) { roots.push_back(roots_[input]); });
    return roots;
  }

  /// Whether it only adds contractions' results, which then need one reduction between them.
  bool sums_partials(int index, const std::vector<TensorId>& operands) const {
    const auto adds = [](const Equation& equation) {
      return equation.as<prim::Map>() != nullptr && equation.as<prim::Map>()->function == prim::Function::add;
    };
    return operands.size() > 1 && std::ranges::any_of(graph_.nodes[index].body().equations, adds) &&
           std::ranges::all_of(operands, [&](TensorId root) {
             return graph_.tensors[root].producer != kNone && may_be_partial_[graph_.tensors[root].producer];
           });
  }

  bool may_join(TensorId operand, int reader) const {
    const Node& node = graph_.nodes[reader];
    const int producer = graph_.tensors[operand].producer;
    if (is_pinned_[operand] || (may_be_partial_[producer] && !may_be_partial_[reader]) ||
        (graph_.nodes[producer].phase == Phase::forward) != (node.phase == Phase::forward) ||
        (graph_.nodes[producer].phase == Phase::update) != (node.phase == Phase::update))
      return false;
    if (pipeline_ && node.phase == Phase::forward && sources_[operand] == kActivation &&
        std::min(node.origin, graph_.nodes[producer].origin) != kNone &&
        pipeline_->stage_of_origin(node.origin) != pipeline_->stage_of_origin(graph_.nodes[producer].origin))
      return false;
    // Masks and labels are small, and are cut and shifted in ways that would keep the whole chain unsharded.
    const int64_t elements = element_count(graph_.tensors[operand].type.shape);
    // A mesh axis splits only what is tied together by its dims, so it would leave the other loss whole.
    if (separates_losses_ && elements == 1) return false;
    return sources_[operand] == kActivation ||
           std::ranges::all_of(node.body().equations, [&](const Equation& equation) {
             return element_count(equation.type.shape) <= elements;
           });
  }

  void add(int index) {
    // A chain's strategies are derived from its whole body, so this bounds the work for one op.
    constexpr size_t kMaxMembers = 48;
    const Node& node = graph_.nodes[index];
    const std::vector<TensorId> operands = operand_roots(index);
    const bool fuses = is_fusible_[index];
    may_be_partial_[index] = fuses ? sums_partials(index, operands) : node.body().contains<prim::Contract>();
    for (const TensorId root : operands) {
      if (chain_of(root) != kNone && !(fuses && may_join(root, index))) is_open_[chain_of(root)] = false;
    }
    std::vector<int> members = {index};
    for (const TensorId root : operands) {
      const int chain = chain_of(root);
      if (chain == kNone || !is_open_[chain]) continue;
      is_open_[chain] = false;
      if (members.size() + members_[chain].size() > kMaxMembers) continue;
      members.insert(members.end(), members_[chain].begin(), members_[chain].end());
      members_[chain].clear();
    }
    std::ranges::sort(members);
    for (const int member : members) chain_of_[member] = index;
    members_[index] = std::move(members);
    is_open_[index] = fuses;
  }

  const Graph& graph_;
  const std::optional<Pipeline>& pipeline_;
  bool separates_losses_;
  std::vector<bool> live_, is_fusible_;
  std::vector<Sources> sources_;
  std::vector<TensorId> roots_;
  std::vector<std::vector<int>> members_;
  std::vector<int> chain_of_;
  std::vector<bool> is_open_, may_be_partial_, is_read_outside_, is_pinned_;
};

/// One chain as a list of nodes, views included, and the tensors that enter and leave it.
class Kernel {
 public:
  Kernel(const Graph& graph, const Chains& chains, int last) : graph_(graph), chains_(chains), last_(last) {
    for (const int member : chains.ending_at(last)) {
      include(member);
      for (const TensorId output : graph.nodes[member].outputs) {
        if (chains.is_read_outside(output)) results_.push_back(output);
      }
    }
    for (const TensorId result : results_) key_.push_back(places_.at(result));
  }

  const std::vector<TensorId>& operands() const { return operands_; }
  const std::vector<TensorId>& results() const { return results_; }
  /// Equal for chains that have the same body.
  const std::vector<uint64_t>& key() const { return key_; }

  Body body() const {
    Body body;
    std::map<TensorId, int> values;
    for (const TensorId operand : operands_) {
      values[operand] = count(body.equations);
      body.equations.push_back({prim::Input{count(body.equations)}, {}, graph_.tensors[operand].type});
    }
    for (const int index : nodes_) {
      const Node& node = graph_.nodes[index];
      const Body& part = node.body();
      std::vector<int> ids;
      for (int slot = 0; slot < part.input_count(); ++slot)
        ids.push_back(part.reads[slot] ? values.at(node.inputs[slot]) : kNone);
      for (int value = part.input_count(); value < count(part.equations); ++value) {
        ids.push_back(count(body.equations));
        for (int& operand : body.equations.emplace_back(part.equations[value]).operands)
          operand = ids[operand];
      }
      for (const ValueDim& whole : part.whole_dims) {
        if (ids[whole.value] != kNone) body.whole_dims.push_back({ids[whole.value], whole.dim});
      }
      for (int result = 0; result < count(node.outputs); ++result)
        values[node.outputs[result]] = ids[part.results[result]];
    }
    for (const TensorId result : results_) body.results.push_back(values.at(result));
    body.prune(count(operands_));
    return body;
  }

 private:
  void include(int index) {
    const Node& node = graph_.nodes[index];
    for_each_read(node, [&](TensorId input) {
      if (!places_.contains(input) && chains_.chain_of(input) == last_) {
        include(graph_.tensors[input].producer);
      } else if (places_.emplace(input, places_.size()).second) {
        operands_.push_back(input);
      }
      key_.push_back(places_.at(input));
    });
    nodes_.push_back(index);
    key_.push_back(std::bit_cast<uintptr_t>(node.operation.get()));
    for (const TensorId output : node.outputs) places_.emplace(output, places_.size());
  }

  const Graph& graph_;
  const Chains& chains_;
  int last_;
  std::vector<int> nodes_;
  std::vector<TensorId> operands_, results_;
  std::map<TensorId, uint64_t> places_;  ///< In the order in which the tensors were met.
  std::vector<uint64_t> key_;
};

}  // namespace

std::vector<bool> fusible_nodes(const Graph& graph, const Recipe& recipe) {
  const std::vector<Sources> sources = tensor_sources(graph);
  const std::optional<TensorId> logits =
      recipe.fuses_loss && recipe.fuses_model ? std::nullopt : logits_of(graph);
  const auto is_over_vocabulary = [&](const Equation& equation) {
    return equation.type.rank() > 1 && equation.type.shape.back() == graph.tensors[*logits].type.shape.back();
  };
  std::vector<bool> fusible;
  for (const Node& node : graph.nodes)
    fusible.push_back(is_fusible(node, sources) &&
                      (logits && std::ranges::any_of(node.body().equations, is_over_vocabulary)
                           ? recipe.fuses_loss
                           : recipe.fuses_model));
  return fusible;
}

bool has_several_losses(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph);
  const std::vector<Sources> sources = tensor_sources(graph);
  const auto is_scalar = [&](TensorId tensor) {
    return element_count(graph.tensors[tensor].type.shape) == 1;
  };
  int losses = 0;
  for (int index = 0; index < count(graph.nodes) && graph.nodes[index].phase == Phase::forward; ++index) {
    const Node& node = graph.nodes[index];
    bool reduces = false;
    for_each_read(node, [&](TensorId input) {
      reduces = reduces || (sources[input] == kActivation && !is_scalar(input));
    });
    losses += live[index] && reduces && is_scalar(node.outputs[0]) ? 1 : 0;
  }
  return losses > 1;
}

Model with_fused_chains(const Model& model, const Recipe& recipe) {
  const Graph& graph = model.graph;
  const Chains chains(model, recipe);
  Rewriter out(model);
  HashMap<std::vector<uint64_t>, std::shared_ptr<const Operation>> operations;
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& last = graph.nodes[index];
    if (chains.ending_at(index).size() == 1) out.copy(last);
    if (chains.ending_at(index).size() <= 1) continue;
    const Kernel kernel(graph, chains, index);
    const std::shared_ptr<const Operation>& operation =
        memoized(operations, kernel.key(), [&] { return derived_operation("dtplan.fused", kernel.body()); });
    // A kernel that makes any gradient is part of the backward pass, though it may end with a recomputed op.
    const auto is_backward = [&](int member) { return graph.nodes[member].phase == Phase::backward; };
    const Phase phase =
        std::ranges::any_of(chains.ending_at(index), is_backward) ? Phase::backward : last.phase;
    std::vector<TensorId> inputs;
    for (const TensorId operand : kernel.operands()) inputs.push_back(out.use(operand, phase));
    std::vector<Rewriter::Result> results;
    for (const TensorId result : kernel.results()) results.push_back(out.same_as(result));
    const std::vector<TensorId> made =
        out.add(operation, std::move(inputs), results, last.module, phase, last.origin);
    for (size_t result = 0; result < made.size(); ++result) out.bind(kernel.results()[result], made[result]);
  }
  out.copy_outputs();
  return out.finish();
}

}  // namespace dtplan
