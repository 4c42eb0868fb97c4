#include <algorithm>

#include "planner/step/passes/passes.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Decides, for each tensor that the forward pass makes, whether it stays for the backward pass.
class CheckpointPolicy {
 public:
  CheckpointPolicy(const Model& model, const Recipe& recipe)
      : graph_(model.graph),
        recipe_(recipe),
        blocks_(find_blocks(graph_)),
        sources_(tensor_sources(graph_)),
        is_fusible_(fusible_nodes(graph_, recipe)),
        roots_(storage_roots(graph_)),
        layers_seen_(blocks_.count),
        is_kept_(graph_.tensors.size(), true),
        stages_(graph_.nodes.size()) {
    for (int index = 0, stage = 0; recipe.pipeline && index < count(stages_); ++index) {
      // What is made late for its first reader, such as a mask, keeps an early origin.
      if (const int origin = graph_.nodes[index].origin; origin != kNone)
        stage = std::max(stage, recipe.pipeline->stage_of_origin(origin));
      stages_[index] = stage;
    }
    mark_mlps();
    for (int index = 0; index < count(graph_.nodes) && graph_.nodes[index].phase == Phase::forward; ++index) {
      const Node& node = graph_.nodes[index];
      const bool keeps = keeps_results(index);
      for (const TensorId output : node.outputs) is_kept_[output] = keeps;
      if (node.body().is_view()) continue;
      for_each_read(node, [&](TensorId input) {
        if (keeps_operand(index, roots_[input])) is_kept_[roots_[input]] = true;
      });
    }
    for (const auto& [tensor, pin] : model.tensor_pins) is_kept_[roots_[tensor]] = true;
    for (const GraphOutput& output : graph_.outputs) is_kept_[roots_[output.tensor]] = true;
  }

  bool operator()(TensorId tensor) const { return is_kept_[roots_[tensor]]; }

 private:
  /// A block's MLP is all that follows the first matmul after its attention.
  void mark_mlps() {
    is_in_mlp_.resize(graph_.nodes.size());
    bool has_attended = false, has_projected = false;
    for (int index = 0; index < count(is_in_mlp_); ++index) {
      if (index > 0 && blocks_.of_node[index] != blocks_.of_node[index - 1])
        has_attended = has_projected = false;
      is_in_mlp_[index] = has_projected;
      const Body& body = graph_.nodes[index].body();
      has_projected = has_projected || (has_attended && body.contains<prim::Contract>());
      has_attended = has_attended || body.is_attention;
    }
  }

  Recompute level(int node) const {
    const int block = blocks_.of_node[node];
    if (block == kNone) return Recompute::none;
    const Recompute own = recipe_.pipeline                    ? recipe_.pipeline->recompute[stages_[node]]
                          : block < recipe_.recomputed_blocks ? recipe_.recompute
                                                              : recipe_.others;
    return own != Recompute::mlp ? own : is_in_mlp_[node] ? Recompute::full : Recompute::none;
  }

  /// The size of its first result over that of its largest operand.
  static double growth(const Body& body) {
    int64_t largest = 1;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (body.reads[slot]) largest = std::max(largest, element_count(body.equations[slot].type.shape));
    }
    return static_cast<double>(element_count(body.result_type(0).shape)) / static_cast<double>(largest);
  }

  bool keeps_results(int index) {
    const Node& node = graph_.nodes[index];
    const Recompute at = level(index);
    if (at == Recompute::none) return !recipe_.is_fused || !is_fusible_[index] || growth(node.body()) < 1;
    if (at == Recompute::full || !is_heavy(node.body())) return false;
    const bool reads_weight =
        std::ranges::any_of(node.inputs, [&](TensorId input) { return sources_[input] == kFromWeights; });
    // The scores of an unfused attention are far larger than what they are made from.
    if (!reads_weight) return growth(node.body()) <= 2;
    if (node.is(OpKind::expert_matmul)) return at == Recompute::pointwise;  // Its rows are several a token.
    return at == Recompute::pointwise || layers_seen_[blocks_.of_node[index]]++ % 2 == 0;
  }

  bool keeps_operand(int reader, TensorId root) const {
    const int producer = graph_.tensors[root].producer;
    if (producer == kNone || blocks_.of_node[producer] != blocks_.of_node[reader] ||
        stages_[producer] != stages_[reader])
      return true;
    // No contraction can make its operand inside its own kernel.
    return level(reader) == Recompute::none && !is_fusible_[reader];
  }

  const Graph& graph_;
  const Recipe& recipe_;
  Blocks blocks_;
  std::vector<Sources> sources_;
  std::vector<bool> is_fusible_, is_in_mlp_;
  std::vector<TensorId> roots_;
  std::vector<int> layers_seen_;  ///< By block.
  std::vector<bool> is_kept_;     ///< By root.
  std::vector<int> stages_;       ///< By forward node.
};

class Recomputation {
 public:
  Recomputation(const Model& model, const Recipe& recipe)
      : graph_(model.graph), is_kept_(model, recipe), out_(model), is_remade_(graph_.nodes.size()) {}

  Model run() {
    const std::vector<bool> live = live_nodes(graph_);
    for (int index = 0; index < count(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      // A view that only the backward pass uses must not start the recomputation early.
      if (!live[index] || node.body().is_view()) continue;
      if (node.phase != Phase::forward) remake_operands(node);
      out_.copy(node);
    }
    out_.copy_outputs();
    return out_.finish();
  }

 private:
  /// Adds the forward nodes that `node` needs and that have not been run again.
  void list_missing(const Node& node, std::vector<int>& missing) {
    for_each_read(node, [&](TensorId input) {
      const int producer = graph_.tensors[input].producer;
      if (is_kept_(input) || is_remade_[producer]) return;
      is_remade_[producer] = true;
      missing.push_back(producer);
    });
  }

  void remake_operands(const Node& reader) {
    std::vector<int> missing;
    list_missing(reader, missing);
    for (size_t next = 0; next < missing.size(); ++next) list_missing(graph_.nodes[missing[next]], missing);
    std::ranges::sort(missing);
    for (const int index : missing) remake(graph_.nodes[index]);
  }

  void remake(const Node& node) {
    std::vector<TensorId> inputs;
    for (int slot = 0; slot < count(node.inputs); ++slot)
      inputs.push_back(node.body().reads[slot] ? out_.use(node.inputs[slot], Phase::recomputation) : kNone);
    std::vector<Rewriter::Result> results;
    for (const TensorId output : node.outputs)
      results.push_back({graph_.tensors[output].name + "@recomputed"});
    const std::vector<TensorId> made =
        out_.add(node.operation, std::move(inputs), results, node.module, Phase::recomputation, node.origin);
    for (size_t result = 0; result < made.size(); ++result) {
      if (!is_kept_(node.outputs[result])) out_.bind(node.outputs[result], made[result]);
    }
  }

  const Graph& graph_;
  CheckpointPolicy is_kept_;
  Rewriter out_;
  std::vector<bool> is_remade_;
};

}  // namespace

Model with_recomputation(const Model& model, const Recipe& recipe) {
  return Recomputation(model, recipe).run();
}

}  // namespace dtplan
