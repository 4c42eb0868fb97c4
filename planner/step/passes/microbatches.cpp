#include "planner/step/passes/microbatches.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "planner/ops/tracing/elementwise.h"
#include "planner/step/passes/microbatch_body.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// As value_sources(), but a random draw counts as an activation. Each micro-batch draws its own, so whatever
/// follows from one cannot be worked out again for the whole batch, even if it depends on no sample.
std::vector<Sources> value_sources_with_draws(const Node& node, const std::vector<Sources>& of_tensors) {
  std::vector<Sources> sources = value_sources(node, of_tensors);
  for (int value = 0; value < count(sources); ++value) {
    const Equation& equation = node.body().equations[value];
    if (equation.as<prim::Random>() != nullptr) sources[value] = kActivation;
    for (const int operand : equation.operands) sources[value] |= sources[operand];
  }
  return sources;
}

std::vector<Sources> tensor_sources_with_draws(const Graph& graph) {
  std::vector<Sources> sources = tensor_sources(graph);
  for (const Node& node : graph.nodes) {
    const std::vector<Sources> inside = value_sources_with_draws(node, sources);
    for (int result = 0; result < count(node.outputs); ++result)
      sources[node.outputs[result]] = inside[node.body().results[result]];
  }
  return sources;
}

/// By tensor: whether it is of the forward pass, depends on the weights only through integers, such as a
/// router's choices, and leads to the loss but to no buffer.
std::vector<bool> counts_in_loss(const Graph& graph, const std::vector<Sources>& sources) {
  std::vector<bool> is_count(graph.tensors.size()), feeds_loss(is_count), feeds_buffer(is_count);
  for (const Node& node : graph.nodes) {
    bool reads_only_counts = true;
    for_each_read(node, [&](TensorId input) {
      reads_only_counts = reads_only_counts && (is_count[input] || (sources[input] & kFromWeights) == 0);
    });
    for (const TensorId output : node.outputs) {
      is_count[output] = node.phase == Phase::forward &&
                         (reads_only_counts || !is_floating(graph.tensors[output].type.dtype));
    }
  }
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) feeds_loss[output.tensor] = true;
    if (output.updates != kNone) feeds_buffer[output.tensor] = true;
  }
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (std::vector<bool>* feeds : {&feeds_loss, &feeds_buffer}) {
      if (std::ranges::any_of(node->outputs, [&](TensorId output) -> bool { return (*feeds)[output]; }))
        for_each_read(*node, [&](TensorId input) { (*feeds)[input] = true; });
    }
  }
  for (size_t tensor = 0; tensor < is_count.size(); ++tensor)
    is_count[tensor] = is_count[tensor] && feeds_loss[tensor] && !feeds_buffer[tensor];
  return is_count;
}

/// What the forward pass does with a scalar that it works out from the batch alone, such as a number of
/// tokens.
struct ScalarUse {
  bool divides_counts = false;  ///< It reaches an op that reads counts.
  bool serves_others = false;   ///< It reaches an op that leads to no such op.
};

/// By tensor.
std::vector<ScalarUse> scalar_uses(const Graph& graph, const std::vector<Sources>& sources,
                                   const std::vector<bool>& is_count) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<ScalarUse> uses(graph.tensors.size());
  std::vector<bool> meets_counts(graph.tensors.size());
  for (int index = count(graph.nodes) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    if (!live[index] || node.phase != Phase::forward) continue;
    ScalarUse own = uses[node.outputs[0]];
    bool reads_counts = false;
    for_each_read(node, [&](TensorId input) {
      reads_counts = reads_counts || (is_count[input] && sources[input] == kActivation);
    });
    const bool meets = reads_counts || std::ranges::any_of(node.outputs, [&](TensorId output) -> bool {
                         return meets_counts[output];
                       });
    if (sources[node.outputs[0]] == kActivation) own = {reads_counts, !meets};
    for_each_read(node, [&](TensorId input) {
      meets_counts[input] = meets_counts[input] || meets;
      if (sources[input] != kFromBatch || element_count(graph.tensors[input].type.shape) != 1) return;
      uses[input] = {uses[input].divides_counts || own.divides_counts,
                     uses[input].serves_others || own.serves_others};
    });
  }
  return uses;
}

/// Activations are made in order, a micro-batch's worth. Anything else (masks, labels, views of weights) is
/// made when it is first read, whole or cut as its reader needs it.
class Microbatcher {
 public:
  Microbatcher(const Model& model, int microbatches, bool counts_alone)
      : model_(model),
        graph_(model.graph),
        microbatches_(microbatches),
        sources_(tensor_sources_with_draws(graph_)),
        is_count_(counts_in_loss(graph_, sources_)),
        counts_alone_(counts_alone),
        scalar_uses_(counts_alone ? scalar_uses(graph_, sources_, is_count_)
                                  : std::vector<ScalarUse>(graph_.tensors.size())),
        out_(model),
        placements_(graph_.tensors.size()),
        versions_(graph_.tensors.size()) {
    const int index = out_.add_input("microbatch", {{}, DType::int64}, InputKind::microbatch_index);
    index_ = out_.graph().inputs[index].tensor;
    for (const GraphInput& input : graph_.inputs) {
      const Shape& shape = graph_.tensors[input.tensor].type.shape;
      versions_[input.tensor].emplace_back(AxisPlacement{}, out_.use(input.tensor, phase_));
      if (input.kind == InputKind::input && !shape.empty() && shape[0] == batch_size(graph_))
        placements_[input.tensor] = AxisPlacement::sharded({0, microbatches, 1});
    }
  }

  MicrobatchModel run() {
    const std::vector<bool> live = live_nodes(graph_);
    for (int index = 0; index < count(graph_.nodes); ++index) {
      phase_ = graph_.nodes[index].phase;
      if (live[index]) visit(index);
    }
    std::vector<bool> is_summed;
    for (int index = 0; index < count(graph_.outputs); ++index) {
      GraphOutput output = graph_.outputs[index];
      is_summed.push_back(is_per_microbatch(output.tensor));
      output.tensor = output_version(output.tensor);
      out_.add_output(std::move(output), model_.output_pin(index));
    }
    if (std::ranges::count(is_summed, true) == 0)
      throw InputError("no output depends on both the samples of the batch and a parameter");
    MicrobatchModel result{out_.finish(), std::move(is_summed)};
    result.model.graph.microbatches = microbatches_;
    return result;
  }

 private:
  struct Local {
    std::shared_ptr<const Operation> operation;  ///< Null if the op cannot be cut so.
    std::vector<MicrobatchBody::Operand> operands;
    std::vector<std::pair<int, AxisPlacement>> results;  ///< Indices among the node's.
    std::vector<std::pair<Shape, AxisPlacement>> draws;  ///< The random ones that are cut.
  };

  bool is_per_microbatch(TensorId tensor) const {
    return sources_[tensor] == kActivation && !placements_[tensor].is_replicate();
  }

  [[noreturn]] void refuse(int node) const {
    const auto is_partial_count = [&](TensorId input) {
      return is_count_[input] && placements_[input].is_partial();
    };
    if (std::ranges::any_of(graph_.nodes[node].inputs, is_partial_count)) {
      throw CountsWholeBatch(
          "{} takes counts over the whole batch, as a load-balancing loss does; --balance-loss microbatch "
          "takes them over each micro-batch",
          graph_.describe(node));
    }
    throw InputError("{} mixes the samples of the batch", graph_.describe(node));
  }

  /// The node's body for one micro-batch. It gives the result with index `only`, or for kNone every result
  /// that is an activation or a shard.
  const Local& local(const Node& node, const std::vector<Demand>& demands, int only) {
    const std::vector<Sources> sources = value_sources_with_draws(node, sources_);
    std::vector<uint64_t> key = {std::bit_cast<uintptr_t>(node.operation.get()), static_cast<uint64_t>(only),
                                 Hash{}(sources)};
    for (const Demand& demand : demands)
      key.insert(key.end(), {static_cast<uint64_t>(demand.value), demand.placement.hash()});
    return memoized(locals_, key, [&] {
      const Body& body = node.body();
      const std::optional<Split> split = Splitter(body).split(demands);
      Local made;
      std::vector<int> values;
      for (int result = 0; split && result < count(body.results); ++result) {
        const int value = body.results[result];
        const AxisPlacement held = split->values[value].held();
        if (only != kNone ? result != only : sources[value] != kActivation && !held.is_shard()) continue;
        values.push_back(value);
        made.results.emplace_back(result, held);
      }
      std::optional<MicrobatchBody> cut;
      if (!values.empty()) cut = microbatch_body(body, *split, sources, values, microbatches_);
      if (!cut) return Local{};
      made.operation = with_body(*node.operation, std::move(cut->body));
      made.operands = std::move(cut->operands);
      for (int value = 0; value < count(body.equations); ++value) {
        if (body.equations[value].as<prim::Random>() != nullptr && split->values[value].made.is_shard())
          made.draws.emplace_back(body.equations[value].type.shape, split->values[value].made);
      }
      return made;
    });
  }

  /// A backward op that repeats its forward op's draws must cut them alike.
  std::vector<Demand> demands_of_draws(const Node& node) const {
    const std::vector<Argument>& arguments = node.operation->arguments;
    const auto forward = std::ranges::find(arguments, "forward_node", &Argument::name);
    if (forward == arguments.end() || forward->value.as<int64_t>() == nullptr) return {};
    const auto cut = cut_draws_.find(*forward->value.as<int64_t>());
    if (cut == cut_draws_.end()) return {};
    for (int value = 0; value < count(node.body().equations); ++value) {
      const Equation& equation = node.body().equations[value];
      for (const auto& [shape, placement] : cut->second) {
        if (equation.as<prim::Random>() != nullptr && equation.type.shape == shape)
          return {{value, placement}};
      }
    }
    return {};
  }

  /// Activations decide how an op is cut. Where it reads none, its draws or the first operand with samples
  /// do.
  std::vector<Demand> demands_on(const Node& node) const {
    std::vector<Demand> demands;
    std::vector<Demand> by_data;
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      const TensorId input = node.inputs[slot];
      if (node.body().reads[slot] && !placements_[input].is_replicate())
        (is_per_microbatch(input) ? demands : by_data).push_back({slot, placements_[input]});
    }
    if (demands.empty()) demands = demands_of_draws(node);
    if (demands.empty() && !by_data.empty()) demands.push_back(by_data[0]);
    return demands;
  }

  void visit(int index) {
    const Node& node = graph_.nodes[index];
    const std::vector<Demand> demands = demands_on(node);
    if (demands.empty()) return;
    if (scalar_uses_[node.outputs[0]].divides_counts) return count_in_microbatch(index, demands);
    const Local& cut = local(node, demands, kNone);
    const bool makes_activation =
        std::ranges::any_of(node.outputs, [&](TensorId output) { return sources_[output] == kActivation; });
    if (makes_activation && !cut.operation) refuse(index);
    for (const auto& [result, placement] : cut.results) placements_[node.outputs[result]] = placement;
    if (!cut.draws.empty()) cut_draws_[index] = cut.draws;
    if (!makes_activation) return;
    emit(index, cut);
    for (const TensorId output : node.outputs) {
      if (counts_alone_ && is_count_[output] && is_per_microbatch(output) &&
          placements_[output] == AxisPlacement::pending({Reduction::sum}))
        scale_to_batch(output, node);
    }
  }

  /// What a micro-batch's own counts are divided by, such as the tokens that are not padding, is its own too.
  void count_in_microbatch(int index, const std::vector<Demand>& demands) {
    const Node& node = graph_.nodes[index];
    const Local& cut = local(node, demands, 0);
    if (!cut.operation || cut.results[0].second != AxisPlacement::pending({Reduction::sum}) ||
        scalar_uses_[node.outputs[0]].serves_others) {
      throw InputError(
          "{} scales the load-balancing loss, and cannot be taken over a micro-batch; make it a "
          "floating-point sum that nothing else uses",
          graph_.describe(index));
    }
    emit(index, cut);
    scale_to_batch(node.outputs[0], node);
  }

  void scale_to_batch(TensorId counts, const Node& node) {
    const Tensor& tensor = graph_.tensors[counts];
    const std::vector<uint64_t> key = {Hash{}(tensor.type.shape), static_cast<uint64_t>(tensor.type.dtype)};
    const std::shared_ptr<const Operation> operation = memoized(scalings_, key, [&] {
      Trace trace({tensor.type});
      return derived_operation("dtplan.scale_counts", trace.finish({trace.inputs()[0] * microbatches_}));
    });
    const TensorId own = std::exchange(versions_[counts], {}).back().second;
    versions_[counts].emplace_back(
        AxisPlacement{}, out_.add(operation, {own}, {{tensor.name + "@scaled"}}, node.module, phase_)[0]);
    placements_[counts] = {};
  }

  void emit(int index, const Local& cut) {
    const Node& node = graph_.nodes[index];
    std::vector<TensorId> inputs;
    for (int slot = 0; slot < count(cut.operands); ++slot) {
      const auto& [value, placement] = cut.operands[slot];
      if (!cut.operation->body.reads[slot]) {
        inputs.push_back(kNone);
      } else if (value < count(node.inputs)) {
        inputs.push_back(version(node.inputs[value], placement, index));
      } else {
        const std::string name = graph_.tensors[node.outputs[0]].name + "@of_batch";
        inputs.push_back(taken(emit_whole(index, {value}, {{name}})[0], placement));
      }
    }
    std::vector<Rewriter::Result> results;
    for (const auto& [result, placement] : cut.results) results.push_back(out_.same_as(node.outputs[result]));
    const std::vector<TensorId> made =
        out_.add(cut.operation, std::move(inputs), results, node.module, phase_, node.origin);
    for (size_t at = 0; at < made.size(); ++at)
      versions_[node.outputs[cut.results[at].first]].emplace_back(cut.results[at].second, made[at]);
  }

  /// Works some values of a node's body out for the whole batch.
  std::vector<TensorId> emit_whole(int index, const std::vector<int>& values,
                                   const std::vector<Rewriter::Result>& results) {
    const Node& node = graph_.nodes[index];
    std::vector<uint64_t> key(values.begin(), values.end());
    key.push_back(std::bit_cast<uintptr_t>(node.operation.get()));
    const std::shared_ptr<const Operation> operation = memoized(wholes_, key, [&] {
      if (values == node.body().results) return node.operation;
      Body body = node.body();
      body.results = values;
      body.prune(body.input_count());
      return derived_operation("dtplan.part_of." + node.operation->name, std::move(body));
    });
    std::vector<TensorId> inputs;
    for (int slot = 0; slot < count(node.inputs); ++slot)
      inputs.push_back(operation->body.reads[slot] ? version(node.inputs[slot], {}, index) : kNone);
    return out_.add(operation, std::move(inputs), results, node.module, phase_, node.origin);
  }

  TensorId taken(TensorId whole, const AxisPlacement& placement) {
    if (placement.is_replicate()) return whole;
    const Tensor tensor = out_.graph().tensors[whole];
    const std::vector<uint64_t> key = {Hash{}(tensor.type.shape), static_cast<uint64_t>(tensor.type.dtype),
                                       placement.hash()};
    const std::shared_ptr<const Operation> operation = memoized(takes_, key, [&] {
      return derived_operation("dtplan.take_microbatch", taking_body(tensor.type, placement.sub_dim),
                               OpKind::take_microbatch);
    });
    return out_.add(operation, {whole, index_}, {{tensor.name + "@microbatch"}}, "", phase_)[0];
  }

  TensorId version(TensorId tensor, const AxisPlacement& placement, int reader) {
    const auto known = [&] {
      return std::ranges::find(versions_[tensor], placement, &std::pair<AxisPlacement, TensorId>::first);
    };
    if (known() != versions_[tensor].end()) return known()->second;
    if (is_per_microbatch(tensor) || placement.is_partial()) refuse(reader);
    const int producer = graph_.tensors[tensor].producer;
    if (producer != kNone) make(producer, tensor, placement);
    if (known() != versions_[tensor].end()) return known()->second;
    const TensorId cut = taken(version(tensor, {}, reader), placement);
    return versions_[tensor].emplace_back(placement, cut).second;
  }

  /// Does nothing if the node cannot make a shard of the tensor by itself.
  void make(int index, TensorId tensor, const AxisPlacement& placement) {
    const Node& node = graph_.nodes[index];
    const auto result = static_cast<int>(std::ranges::find(node.outputs, tensor) - node.outputs.begin());
    if (placement.is_shard()) {
      const Local& cut = local(node, {{node.body().results[result], placement}}, result);
      if (cut.operation) emit(index, cut);
      return;
    }
    const bool is_shared =
        std::ranges::all_of(node.outputs, [&](TensorId output) { return versions_[output].empty(); });
    const std::vector<TensorId> wanted = is_shared ? node.outputs : std::vector{tensor};
    std::vector<Rewriter::Result> results;
    for (const TensorId output : wanted) results.push_back(out_.same_as(output));
    const std::vector<TensorId> made = emit_whole(
        index, is_shared ? node.body().results : std::vector{node.body().results[result]}, results);
    for (size_t at = 0; at < made.size(); ++at) versions_[wanted[at]].emplace_back(AxisPlacement{}, made[at]);
  }

  /// What adds up to the output over the micro-batches, or the output itself if each gives the same.
  TensorId output_version(TensorId tensor) {
    const Tensor& whole = graph_.tensors[tensor];
    if (!is_per_microbatch(tensor)) return version(tensor, {}, whole.producer);
    const AxisPlacement& placement = placements_[tensor];
    const TensorId part = version(tensor, placement, whole.producer);
    if (placement.is_partial()) return part;
    return out_.add(derived_operation("dtplan.place_microbatch", placing_body(whole.type, placement.sub_dim)),
                    {part, index_}, {{whole.name + "@placed"}}, graph_.nodes[whole.producer].module,
                    phase_)[0];
  }

  const Model& model_;
  const Graph& graph_;
  int microbatches_;
  std::vector<Sources> sources_;
  std::vector<bool> is_count_;
  bool counts_alone_;
  std::vector<ScalarUse> scalar_uses_;
  Rewriter out_;
  TensorId index_ = kNone;
  Phase phase_ = Phase::forward;
  /// By tensor: how an activation is cut. For anything else, a cut that follows the samples.
  std::vector<AxisPlacement> placements_;
  std::vector<std::vector<std::pair<AxisPlacement, TensorId>>> versions_;
  std::map<int64_t, std::vector<std::pair<Shape, AxisPlacement>>> cut_draws_;  ///< By node.
  HashMap<std::vector<uint64_t>, Local> locals_;
  HashMap<std::vector<uint64_t>, std::shared_ptr<const Operation>> wholes_, takes_, scalings_;
};

}  // namespace

int64_t batch_size(const Graph& graph) {
  for (const GraphInput& input : graph.inputs) {
    const Shape& shape = graph.tensors[input.tensor].type.shape;
    if (input.kind == InputKind::input && !shape.empty()) return std::max<int64_t>(shape[0], 1);
  }
  return 1;
}

MicrobatchModel one_microbatch(const Model& model, int microbatches, bool counts_alone) {
  return at_place([&] { return fmt::format("the step cannot be split into {} micro-batches", microbatches); },
                  [&] {
                    if (batch_size(model.graph) % microbatches != 0)
                      throw InputError("that does not divide the batch of {}", batch_size(model.graph));
                    return Microbatcher(model, microbatches, counts_alone).run();
                  });
}

}  // namespace dtplan
