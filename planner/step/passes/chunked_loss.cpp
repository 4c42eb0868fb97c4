#include <algorithm>
#include <map>
#include <set>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/shaping.h"
#include "planner/step/passes/microbatch_body.h"
#include "planner/step/passes/passes.h"
#include "planner/step/passes/rewriter.h"

namespace dtplan {
namespace {

/// The forward ops that make logits: the last matmul of a weight, and any others that are the same op.
std::vector<int> head_nodes(const Graph& graph) {
  const std::vector<Sources> sources = tensor_sources(graph);
  std::vector<int> heads;
  for (int index = count(graph.nodes) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    if (node.phase != Phase::forward || !node.body().contains<prim::Contract>()) continue;
    bool reads_weight = false, widens = true;
    const Shape& shape = graph.tensors[node.outputs[0]].type.shape;
    for_each_read(node, [&](TensorId input) {
      reads_weight = reads_weight || sources[input] == kFromWeights;
      widens = widens && (sources[input] != kActivation ||
                          element_count(graph.tensors[input].type.shape) < element_count(shape));
    });
    if (!reads_weight || sources[node.outputs[0]] != kActivation) continue;
    if (heads.empty() && (!widens || shape.size() < 2)) break;
    if (heads.empty() ||
        (node.operation == graph.nodes[heads[0]].operation && node.module == graph.nodes[heads[0]].module))
      heads.push_back(index);
  }
  return heads;
}

/// A tensor is large if it has the tokens' dim, and as many elements as the logits. The ops that read or make
/// one are cut into chunks, which act as one more mesh axis. Those with a small result are sinks. Consecutive
/// sinks share one loop over the chunks, in which the large tensors that they need are made; a sink whose
/// result is read ends the loop.
class LossChunker {
 public:
  LossChunker(const Model& model, int chunks)
      : graph_(model.graph),
        chunks_(chunks),
        sources_(tensor_sources(graph_)),
        live_(live_nodes(graph_)),
        out_(model) {
    const std::vector<int> heads = head_nodes(graph_);
    if (heads.empty() || !has_gradients(graph_))
      throw InputError("the graph trains no head whose logits are larger than its input");
    for (const int head : heads) {
      const TensorId logits = graph_.nodes[head].outputs[0];
      const Shape& shape = graph_.tensors[logits].type.shape;
      if (shape.end()[-2] % chunks != 0)
        throw InputError("that does not divide the {} rows of the logits", shape.end()[-2]);
      elements_ = element_count(shape);
      large_[logits] = AxisPlacement::sharded({count(shape) - 2, chunks, 1});
    }
    while (spread()) {
    }
    for (const GraphOutput& output : graph_.outputs) {
      if (large_.contains(output.tensor))
        throw InputError("the graph returns '{}', which is as large as the logits", output.name);
    }
    for (const auto& [tensor, pin] : model.tensor_pins) {
      if (large_.contains(tensor)) throw InputError("'{}' is pinned", graph_.tensors[tensor].name);
    }
  }

  Model run() {
    const std::vector<TensorId> roots = storage_roots(graph_);
    for (int index = 0; index < count(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      if (!live_[index] || (node.body().is_view() && !cuts_.contains(index))) continue;
      bool ends_loop = (node.phase == Phase::forward) != (phase_ == Phase::forward);
      for_each_read(node, [&](TensorId input) {
        const int producer = graph_.tensors[roots[input]].producer;
        ends_loop = ends_loop || (!large_.contains(input) && std::ranges::count(sinks_, producer) > 0);
      });
      if (ends_loop) run_loop();
      phase_ = node.phase == Phase::forward ? Phase::forward : Phase::backward;
      if (!cuts_.contains(index)) {
        out_.copy(node);
      } else if (!std::ranges::all_of(node.outputs,
                                      [&](TensorId output) { return large_.contains(output); })) {
        sinks_.push_back(index);
      }
    }
    run_loop();
    out_.copy_outputs();
    return out_.finish();
  }

 private:
  struct Cut {
    std::shared_ptr<const Operation> operation;
    std::vector<MicrobatchBody::Operand> operands;
    std::vector<std::pair<int, AxisPlacement>> results;  ///< Those of the node's that differ by chunk.
  };

  /// Cuts the nodes that touch a large tensor. Returns whether there were new ones.
  bool spread() {
    const size_t known = cuts_.size();
    for (int index = 0; index < count(graph_.nodes); ++index) {
      if (!live_[index] || cuts_.contains(index)) continue;
      const Node& node = graph_.nodes[index];
      const Body& body = node.body();
      std::vector<std::pair<TensorId, int>> operands;
      for (int slot = 0; slot < body.input_count(); ++slot) {
        if (body.reads[slot]) operands.emplace_back(node.inputs[slot], slot);
      }
      for (int result = 0; result < count(node.outputs); ++result)
        operands.emplace_back(node.outputs[result], body.results[result]);
      std::vector<Demand> demands;
      for (const auto& [tensor, value] : operands) {
        if (large_.contains(tensor)) demands.push_back({value, large_[tensor]});
      }
      if (demands.empty()) continue;
      const std::optional<Split> split = Splitter(body).split(demands);
      if (!split || !add_cut(index, *split)) throw InputError("{} mixes the tokens", graph_.describe(index));
      for (const auto& [tensor, value] : operands) {
        const Tensor& own = graph_.tensors[tensor];
        if (split->values[value].held().is_shard() && own.producer != kNone &&
            element_count(own.type.shape) >= elements_)
          large_.emplace(tensor, split->values[value].held());
      }
    }
    return cuts_.size() > known;
  }

  bool add_cut(int index, const Split& split) {
    const Node& node = graph_.nodes[index];
    Cut cut;
    std::vector<int> values;
    for (int result = 0; result < count(node.outputs); ++result) {
      const int value = node.body().results[result];
      if (split.values[value].held().is_replicate()) continue;
      values.push_back(value);
      cut.results.emplace_back(result, split.values[value].held());
    }
    // Each chunk would draw the same numbers.
    if (values.empty() || node.body().contains<prim::Random>()) return false;
    std::optional<MicrobatchBody> made =
        microbatch_body(node.body(), split, value_sources(node, sources_), values, chunks_);
    if (!made) return false;
    cut.operation = with_body(*node.operation, std::move(made->body));
    cut.operands = std::move(made->operands);
    cuts_[index] = std::move(cut);
    return true;
  }

  TensorId add(const Node& node, std::shared_ptr<const Operation> operation, std::vector<TensorId> inputs,
               const Rewriter::Result& result) {
    return out_.add(std::move(operation), std::move(inputs), {result}, node.module, phase_, node.origin)[0];
  }

  /// A value of the node's body that needs all the tokens, such as a count of labels.
  TensorId of_all_tokens(int index, int value, const Rewriter::Result& result) {
    return memoized(wholes_, {index, value}, [&] {
      const Node& node = graph_.nodes[index];
      Body body = node.body();
      body.results = {value};
      body.prune(body.input_count());
      std::vector<TensorId> inputs;
      for (int slot = 0; slot < count(node.inputs); ++slot) {
        if (body.reads[slot] && large_.contains(node.inputs[slot]))
          throw InputError("{} mixes the tokens", graph_.describe(index));
        inputs.push_back(body.reads[slot] ? out_.use(node.inputs[slot], phase_) : kNone);
      }
      return add(node, derived_operation("dtplan.part_of." + node.operation->name, std::move(body)), inputs,
                 result);
    });
  }

  TensorId chunk_of(const Node& reader, TensorId whole, const AxisPlacement& placement) {
    if (!placement.is_shard()) return whole;
    const Tensor tensor = out_.graph().tensors[whole];
    const SubDim& cut = placement.sub_dim;
    Trace trace({tensor.type});
    const Value apart = unflatten(trace.inputs()[0], cut.dim, {-1, chunks_, cut.unit});
    Shape shape = tensor.type.shape;
    shape[cut.dim] /= chunks_;
    const Value taken = copy(reshape(slice(apart, cut.dim + 1, chunk_, chunk_ + 1), shape));
    return add(reader, derived_operation("dtplan.take_chunk", trace.finish({taken})), {whole},
               chunk_name(tensor));
  }

  Rewriter::Result chunk_name(const Tensor& tensor) const {
    return {fmt::format("{}@chunk{}", tensor.name, chunk_)};
  }

  /// Runs the node on this chunk, after whatever makes its large operands.
  void run_chunk(int index) {
    if (!is_run_.insert(index).second) return;
    const Node& node = graph_.nodes[index];
    const Cut& cut = cuts_.at(index);
    std::vector<TensorId> inputs;
    for (int slot = 0; slot < count(cut.operands); ++slot) {
      const auto& [value, placement] = cut.operands[slot];
      if (!cut.operation->body.reads[slot]) {
        inputs.push_back(kNone);
      } else if (value >= count(node.inputs)) {
        const std::string name = graph_.tensors[node.outputs[0]].name + "@of_tokens";
        inputs.push_back(chunk_of(node, of_all_tokens(index, value, {name}), placement));
      } else if (const TensorId input = node.inputs[value]; large_.contains(input)) {
        run_chunk(graph_.tensors[input].producer);
        inputs.push_back(in_chunk_.at(input));
      } else {
        inputs.push_back(chunk_of(node, out_.use(input, phase_), placement));
      }
    }
    std::vector<Rewriter::Result> results;
    for (const auto& [result, placement] : cut.results)
      results.push_back(chunk_name(graph_.tensors[node.outputs[result]]));
    const Phase phase = node.phase == phase_ ? phase_ : Phase::recomputation;
    const std::vector<TensorId> made =
        out_.add(cut.operation, inputs, results, node.module, phase, node.origin);
    for (size_t at = 0; at < made.size(); ++at) in_chunk_[node.outputs[cut.results[at].first]] = made[at];
  }

  /// Adds this chunk's part of a small result to `parts`, and after the last makes the whole of them.
  void collect(const Node& node, TensorId tensor, const AxisPlacement& placement,
               std::vector<TensorId>& parts) {
    parts.push_back(in_chunk_.at(tensor));
    const bool is_last = chunk_ + 1 == chunks_;
    if (placement.is_shard() ? !is_last : chunk_ == 0) return;
    Trace trace(std::vector(parts.size(), out_.graph().tensors[parts[0]].type));
    std::vector<Value> values = trace.inputs();
    const SubDim& cut = placement.sub_dim;
    for (size_t at = 0; placement.is_shard() && at < values.size(); ++at)
      values[at] = unflatten(values[at], cut.dim, {-1, 1, cut.unit});
    const Value whole = placement.is_shard()
                            ? reshape(concat(values, cut.dim + 1), graph_.tensors[tensor].type.shape)
                            : values[0] + values[1];
    const char* const name = placement.is_shard() ? "dtplan.join_chunks" : "dtplan.add_chunk";
    parts = {add(node, derived_operation(name, trace.finish({whole})), parts,
                 is_last ? out_.same_as(tensor) : Rewriter::Result{graph_.tensors[tensor].name + "@so_far"})};
    if (is_last) out_.bind(tensor, parts[0]);
  }

  void run_loop() {
    for (const int sink : sinks_) {
      const Node& node = graph_.nodes[sink];
      for (int result = 0; result < count(node.outputs); ++result) {
        if (std::ranges::count(cuts_.at(sink).results, result, &std::pair<int, AxisPlacement>::first) == 0)
          out_.bind(node.outputs[result],
                    of_all_tokens(sink, node.body().results[result], out_.same_as(node.outputs[result])));
      }
    }
    std::map<TensorId, std::vector<TensorId>> parts;
    for (chunk_ = 0; chunk_ < chunks_ && !sinks_.empty(); ++chunk_) {
      is_run_.clear();
      for (const int sink : sinks_) {
        const Node& node = graph_.nodes[sink];
        run_chunk(sink);
        for (const auto& [result, placement] : cuts_.at(sink).results) {
          if (const TensorId tensor = node.outputs[result]; !large_.contains(tensor))
            collect(node, tensor, placement, parts[tensor]);
        }
      }
    }
    sinks_.clear();
  }

  const Graph& graph_;
  int chunks_;
  std::vector<Sources> sources_;
  std::vector<bool> live_;
  Rewriter out_;
  int64_t elements_ = 0;  ///< Of the logits.
  std::map<TensorId, AxisPlacement> large_;
  std::map<int, Cut> cuts_;  ///< By node.
  std::map<std::pair<int, int>, TensorId> wholes_;
  Phase phase_ = Phase::forward;
  std::vector<int> sinks_;  ///< Those that wait for the next loop.
  int chunk_ = 0;
  std::set<int> is_run_;  ///< In this chunk.
  std::map<TensorId, TensorId> in_chunk_;
};

}  // namespace

std::optional<TensorId> logits_of(const Graph& graph) {
  const std::vector<int> heads = has_gradients(graph) ? head_nodes(graph) : std::vector<int>{};
  return heads.empty() ? std::nullopt : std::optional(graph.nodes[heads[0]].outputs[0]);
}

Model with_chunked_loss(const Model& model, int chunks) {
  return at_place([&] { return fmt::format("the loss cannot be taken in {} chunks", chunks); },
                  [&] { return LossChunker(model, chunks).run(); });
}

}  // namespace dtplan
