#include "planner/passes/backward.h"

#include <algorithm>
#include <map>

#include "planner/ops/graph_builder.h"

namespace dtplan {
namespace {

/// A product's gradients are products of their own, each best sharded in its own way.
bool has_separate_gradients(const Body& body) {
  const auto is_product = [](const Step& step) { return step.as<prim::Contract>() != nullptr; };
  return std::ranges::count_if(body.steps, is_product) < 2 && !body.contains<prim::Reduce>();
}

class BackwardPass {
 public:
  BackwardPass(Graph forward, const std::shared_ptr<const Registry>& registry)
      : builder_(registry, std::move(forward)),
        graph_(builder_.graph()),
        varies_(graph_.tensors.size()),
        gradients_(varies_.size(), kNone) {}

  /// `names` gives the outputs' names for some inputs' gradients.
  Graph run(const std::map<int, std::string>& names) {
    const bool has_parameters =
        std::ranges::count(graph_.inputs, InputKind::parameter, &GraphInput::kind) > 0;
    for (const GraphInput& input : graph_.inputs)
      varies_[input.tensor] =
          input.kind == (has_parameters ? InputKind::parameter : InputKind::input) && is_real(input.tensor);
    for (const Node& node : graph_.nodes) {
      if (varying_slots(node).empty() || node.operation->name.starts_with("aten.detach")) continue;
      for (const TensorId output : node.outputs) varies_[output] = is_real(output);
    }
    const TensorId loss = graph_.outputs[loss_output(graph_)].tensor;
    if (!varies_[loss])
      throw InputError("the loss '{}' depends on no parameter, so there is nothing to train",
                       graph_.tensors[loss].name);
    const int last_forward = count(graph_.nodes) - 1;
    gradients_[loss] = add({"aten.ones_like.default", {{"self", tensor_argument(loss)}}, {}}, {loss})[0];
    for (int node = last_forward; node >= 0; --node)
      at_place([&] { return "--train: " + graph_.describe(node); }, [&] { differentiate(node); });

    for (int index = 0; index < count(graph_.inputs); ++index) {
      const TensorId input = graph_.inputs[index].tensor;
      if (gradients_[input] == kNone) continue;
      builder_.add_output({gradients_[input], index, kNone,
                           names.contains(index) ? names.at(index) : "grad_" + graph_.tensors[input].name});
    }
    return builder_.finish();
  }

 private:
  bool is_real(TensorId id) const { return is_floating(graph_.tensors[id].type.dtype); }

  std::vector<int> varying_slots(const Node& node) const {
    std::vector<int> slots;
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      if (node.body().reads[slot] && varies_[node.inputs[slot]]) slots.push_back(slot);
    }
    return slots;
  }

  /// Adds `spec`, with its results named as gradients of `of`.
  std::vector<TensorId> add(NodeSpec spec, const std::vector<TensorId>& of) {
    spec.is_pure = true;
    spec.results.clear();
    for (const TensorId id : of)
      spec.results.push_back({builder_.fresh_name("grad_" + graph_.tensors[id].name)});
    builder_.add_node(spec);
    return graph_.nodes.back().outputs;
  }

  void differentiate(int index) {
    const Node node = graph_.nodes[index];  // A copy, since the list grows.
    if (std::ranges::all_of(node.outputs,
                            [&](TensorId output) { return gradients_[output] == kNone || !varies_[output]; }))
      return;
    if (node.operation->is_fallback())
      throw InputError("it has no gradient, since {}", node.operation->fallback_reason);
    NodeSpec spec = spec_of(graph_, node);
    spec.op = "backward(" + spec.op + ")";
    Attribute::List gradients;
    Attribute::List results;
    for (const TensorId output : node.outputs) {
      gradients.push_back(tensor_argument(gradients_[output]));
      results.push_back(tensor_argument(output));
    }
    spec.arguments.insert(spec.arguments.end(), {{"grad_outputs", {gradients}}, {"results", {results}}});
    if (node.body().contains<prim::Random>()) spec.arguments.push_back({"forward_node", {int64_t{index}}});

    const std::vector<int> slots = varying_slots(node);
    if (has_separate_gradients(node.body())) {
      for (const int slot : slots) add_gradients(node, spec, {slot});
    } else {
      add_gradients(node, spec, slots);
    }
  }

  /// Adds the backward op `spec` for these slots of `node`, and adds its results to their inputs' gradients.
  void add_gradients(const Node& node, NodeSpec spec, const std::vector<int>& slots) {
    Attribute::List wanted;
    std::vector<TensorId> inputs;
    for (const int slot : slots) {
      wanted.push_back({int64_t{slot}});
      inputs.push_back(node.inputs[slot]);
    }
    spec.arguments.push_back({"of_inputs", {wanted}});
    const std::vector<TensorId> made = add(std::move(spec), inputs);
    for (size_t at = 0; at < made.size(); ++at) {
      TensorId& total = gradients_[inputs[at]];
      if (total == kNone) {
        total = made[at];
        continue;
      }
      const std::vector<Argument> terms = {{"self", tensor_argument(total)},
                                           {"other", tensor_argument(made[at])}};
      total = add({"aten.add.Tensor", terms, {}, node.module}, {inputs[at]})[0];
    }
  }

  GraphBuilder builder_;
  const Graph& graph_;
  std::vector<bool> varies_;
  std::vector<TensorId> gradients_;
};

}  // namespace

int loss_output(const Graph& graph) {
  const auto first = std::ranges::find(graph.outputs, kNone, &GraphOutput::updates);
  const Tensor& loss = graph.tensors[(first == graph.outputs.end() ? graph.outputs.at(0) : *first).tensor];
  if (first == graph.outputs.end() || element_count(loss.type.shape) != 1 || !is_floating(loss.type.dtype)) {
    throw InputError("the first output, '{}', is {}, not a scalar loss; make the model return its loss first",
                     loss.name, to_string(loss.type));
  }
  return static_cast<int>(first - graph.outputs.begin());
}

Graph with_backward_pass(Graph graph, const std::shared_ptr<const Registry>& registry) {
  std::map<int, std::string> names;
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) names[output.gradient_of] = output.name;
  }
  std::erase_if(graph.outputs, [](const GraphOutput& output) { return output.gradient_of != kNone; });
  if (graph.outputs.empty())
    throw InputError("the graph returns only gradients; make it return its loss first");
  return BackwardPass(std::move(graph), registry).run(names);
}

}  // namespace dtplan
