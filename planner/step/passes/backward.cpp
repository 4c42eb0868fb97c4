#include "planner/step/passes/backward.h"

#include <algorithm>
#include <map>
#include <set>

#include "planner/ops/autograd/derivation.h"
#include "planner/ops/graph_builder.h"

namespace dtplan {
namespace {

/// A derived backward op takes all of its forward op's arguments, so one for each of n inputs makes a graph
/// of size n squared. The fused operators have fewer inputs than this, and only ops on lists have more.
constexpr int kMaxSeparateGradients = 16;

/// A matmul's gradients are matmuls of their own, each best sharded in its own way.
bool has_separate_gradients(const Body& body) {
  const auto is_matmul = [](const Equation& equation) { return equation.as<prim::Contract>() != nullptr; };
  return std::ranges::count_if(body.equations, is_matmul) < 2 && !body.contains<prim::Reduce>();
}

/// For an op under no_grad: the tensor that this result is a new version of, or kNone. Autograd does not see
/// such a write, so the new values' gradient passes to the old ones unchanged.
TensorId overwritten_by(const Graph& graph, const Node& node, int result) {
  const auto has_same_type = [&](TensorId input) {
    return graph.tensors[input].type == graph.tensors[node.outputs[result]].type;
  };
  if (node.operation->traits.form == OpForm::write_back)
    return *std::ranges::find_if(node.inputs, has_same_type);
  for (const Operation::Write& write : node.operation->writes) {
    if (write.result == result && has_same_type(node.inputs[write.slot])) return node.inputs[write.slot];
  }
  return kNone;
}

class BackwardPass {
 public:
  BackwardPass(Graph forward, const std::shared_ptr<const Registry>& registry)
      : builder_(registry, std::move(forward)),
        graph_(builder_.graph()),
        varies_(graph_.tensors.size()),
        gradients_(varies_.size(), kNone) {}

  /// `names` has the inputs to differentiate by, with their gradients' names. If it is empty, all are taken.
  Graph run(const std::map<int, std::string>& names) {
    find_varying(names);
    const TensorId loss = graph_.outputs[loss_output(graph_)].tensor;
    if (!varies_[loss])
      throw InputError(
          "the loss '{}' depends on no parameter that requires a gradient, so there is nothing to train",
          graph_.tensors[loss].name);
    const int last_forward = count(graph_.nodes) - 1;
    gradients_[loss] = add({"aten.ones_like.default", {{"self", tensor_argument(loss)}}, {}}, {loss})[0];
    for (int node = last_forward; node >= 0; --node)
      at_place([&] { return "--train: " + graph_.describe(node); }, [&] { differentiate(node); });

    std::set<TensorId> returned;
    for (int index = 0; index < count(graph_.inputs); ++index) {
      const TensorId input = graph_.inputs[index].tensor;
      if (gradients_[input] == kNone) continue;
      // The terms of a sum share one gradient, but each output is placed like its own input.
      if (!returned.insert(gradients_[input]).second)
        gradients_[input] =
            add({"aten.alias.default", {{"self", tensor_argument(gradients_[input])}}, {}}, {input})[0];
      builder_.add_output({gradients_[input], index, kNone,
                           names.contains(index) ? names.at(index) : "grad_" + graph_.tensors[input].name});
    }
    return builder_.finish();
  }

 private:
  /// Puts a derivative's ops into the forward op's module.
  class NodeDerivation : public Derivation {
   public:
    NodeDerivation(BackwardPass& pass, const Signature& signature, const Node& node,
                   std::vector<TensorId> gradients)
        : Derivation(signature, node, std::move(gradients), pass.varying_slots(node)),
          pass_(pass),
          forward_(node) {}

    const Graph& graph() const override { return pass_.graph_; }

   private:
    void add_node(const std::string& op, std::vector<Argument> arguments, int results) override {
      // No step towards a parameter's gradient takes its name, or a pin of the parameter could match it.
      const bool is_named = subject() != kNone && graph().tensors[subject()].producer != kNone;
      pass_.add({op, std::move(arguments), {}, forward_.module},
                std::vector(results, is_named ? subject() : forward_.outputs[0]));
    }
    void accumulate(TensorId input, TensorId gradient) override {
      pass_.accumulate(input, gradient, forward_);
    }

    BackwardPass& pass_;
    const Node& forward_;
  };

  bool is_real(TensorId id) const { return is_floating(graph_.tensors[id].type.dtype); }

  void find_varying(const std::map<int, std::string>& names) {
    const bool has_parameters =
        std::ranges::count(graph_.inputs, InputKind::parameter, &GraphInput::kind) > 0;
    const InputKind trained = has_parameters ? InputKind::parameter : InputKind::input;
    for (int index = 0; index < count(graph_.inputs); ++index) {
      const GraphInput& input = graph_.inputs[index];
      varies_[input.tensor] =
          is_real(input.tensor) &&
          (names.empty() ? input.kind == trained && input.requires_grad : names.contains(index));
    }
    for (const Node& node : graph_.nodes) {
      if (node.is(OpKind::detach)) continue;
      const bool reads_varying = !varying_slots(node).empty();
      for (int result = 0; result < count(node.outputs); ++result) {
        const TensorId output = node.outputs[result];
        if (node.autograd != Autograd::no_grad) {
          varies_[output] = reads_varying && is_real(output);
        } else if (const TensorId old = overwritten_by(graph_, node, result); old != kNone) {
          varies_[output] = varies_[old];
        }
      }
    }
  }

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
    if (node.autograd == Autograd::no_grad) return pass_through(node);
    if (node.autograd == Autograd::custom) {
      throw InputError(
          "the graph does not say what its gradient is: it is in a torch.autograd.Function, or in an "
          "autocast "
          "block whose no_grad torch.export leaves out; record the backward pass with "
          "dtplan.export(train=True)");
    }
    if (node.operation->is_fallback())
      throw InputError("it has no gradient, since {}", node.operation->fallback_reason);
    const std::vector<int> slots = add_stated_gradients(node);
    if (slots.empty()) return;
    const bool is_wide = count(node.inputs) > kMaxSeparateGradients;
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

    if (!is_wide && has_separate_gradients(node.body())) {
      for (const int slot : slots) add_gradients(node, spec, {slot});
    } else {
      add_gradients(node, spec, slots);
    }
  }

  /// Runs the derivative of the node's operator, if it has one, and returns the slots that still need a
  /// gradient.
  std::vector<int> add_stated_gradients(const Node& node) {
    const Operation& operation = *node.operation;
    // A derivative counts on the result types that the operator infers.
    if (operation.declares_results) return varying_slots(node);
    const DefinitionPtr definition =
        builder_.registry().resolve(operation.name, operation.arguments).definition;
    if (!definition || !definition->derivative) return varying_slots(node);
    std::vector<TensorId> gradients;
    for (const TensorId output : node.outputs) gradients.push_back(gradients_[output]);
    NodeDerivation derivation(*this, definition->signature, node, std::move(gradients));
    definition->derivative(derivation);
    return derivation.wanted();
  }

  /// Adds the derived backward op `spec` for these slots of `node`, and adds its results to their inputs'
  /// gradients.
  void add_gradients(const Node& node, NodeSpec spec, const std::vector<int>& slots) {
    Attribute::List wanted;
    std::vector<TensorId> inputs;
    for (const int slot : slots) {
      wanted.push_back({int64_t{slot}});
      inputs.push_back(node.inputs[slot]);
    }
    spec.arguments.push_back({"of_inputs", {wanted}});
    const std::vector<TensorId> made = add(std::move(spec), inputs);
    for (size_t at = 0; at < made.size(); ++at) accumulate(inputs[at], made[at], node);
  }

  void pass_through(const Node& node) {
    for (int result = 0; result < count(node.outputs); ++result) {
      const TensorId output = node.outputs[result];
      if (varies_[output] && gradients_[output] != kNone)
        accumulate(overwritten_by(graph_, node, result), gradients_[output], node);
    }
  }

  void accumulate(TensorId tensor, TensorId gradient, const Node& reader) {
    TensorId& total = gradients_[tensor];
    const std::vector<Argument> terms = {{"self", tensor_argument(total)},
                                         {"other", tensor_argument(gradient)}};
    total = total == kNone ? gradient : add({"aten.add.Tensor", terms, {}, reader.module}, {tensor})[0];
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

void add_backward_pass(Model& model) {
  Graph& graph = model.graph;
  std::map<int, std::string> names;
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) names[output.gradient_of] = output.name;
  }
  if (graph.has_recorded_backward && !names.empty()) return;
  std::map<std::string, PlacementText> pins_by_name;
  for (const auto& [index, placement] : std::exchange(model.output_pins, {}))
    pins_by_name[graph.outputs[index].name] = placement;
  std::erase_if(graph.outputs, [](const GraphOutput& output) { return output.gradient_of != kNone; });
  if (graph.outputs.empty())
    throw InputError("the graph returns only gradients; make it return its loss first");
  graph = BackwardPass(std::move(graph), model.rules.registry).run(names);
  for (int index = 0; index < count(graph.outputs); ++index) {
    if (pins_by_name.contains(graph.outputs[index].name))
      model.output_pins[index] = pins_by_name[graph.outputs[index].name];
  }
}

}  // namespace dtplan
