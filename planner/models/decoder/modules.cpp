#include "planner/models/decoder/modules.h"

namespace dtplan::models {
namespace {

std::string dotted(const std::string& module, const std::string& name) {
  return module.empty() || name.empty() ? module + name : module + "." + name;
}

}  // namespace

ModuleWriter::Scope::Scope(ModuleWriter& writer, const std::string& name)
    : writer_(writer), outer_(writer.module_) {
  writer.module_ = dotted(outer_, name);
}

void ModuleWriter::add_node(const std::string& op, std::vector<Argument> arguments, int results) {
  NodeSpec spec{op, std::move(arguments), {}, module_, "", true};
  const size_t start = op.rfind(':') + 1;  // Past the namespace, or 0.
  const std::string stem = op.substr(start, op.find('.') - start);
  for (int index = 0; index < results; ++index)
    spec.results.push_back({fmt::format("{}_{}", stem, name_counts_[stem]++)});
  at_place([&] { return fmt::format("{} in {}", op, module_); }, [&] { builder_.add_node(spec); });
}

Var ModuleWriter::input(const std::string& name, const TensorType& type) {
  return {this, builder_.add_input(name, type, InputKind::input)};
}

Var ModuleWriter::parameter(const std::string& name, const Shape& shape) {
  const std::string path = dotted(module_, name);
  return {this, builder_.add_input(path, {shape, config_.dtype}, InputKind::parameter, path)};
}

Var ModuleWriter::buffer(const std::string& name, const TensorType& type) {
  const std::string path = dotted(module_, name);
  return {this, builder_.add_input(path, type, InputKind::buffer, path)};
}

Graph ModuleWriter::finish(Var result, const std::string& name) {
  builder_.add_output({result.id, kNone, kNone, name});
  Graph graph = builder_.finish();
  // Parameters were declared where they are used, but a graph's inputs have the first ids.
  std::vector<TensorId> new_ids(graph.tensors.size());
  std::vector<Tensor> tensors;
  for (const bool is_input : {true, false}) {
    for (TensorId id = 0; id < count(new_ids); ++id) {
      if ((graph.tensors[id].producer == kNone) != is_input) continue;
      new_ids[id] = count(tensors);
      tensors.push_back(graph.tensors[id]);
    }
  }
  graph.tensors = std::move(tensors);
  for (GraphInput& input : graph.inputs) input.tensor = new_ids[input.tensor];
  for (GraphOutput& output : graph.outputs) output.tensor = new_ids[output.tensor];
  for (auto& entry : graph.by_name) entry.second = new_ids[entry.second];
  for (Node& node : graph.nodes) {
    for (TensorId& id : node.inputs) id = new_ids[id];
    for (TensorId& id : node.outputs) id = new_ids[id];
  }
  return graph;
}

Var ModuleWriter::linear(const std::string& name, Var x, int64_t width, bool has_bias) {
  const Scope scope(*this, name);
  const Var weight = config_.has_transposed_weights ? parameter("weight", {x.size(-1), width})
                                                    : parameter("weight", {width, x.size(-1)}).call("t");
  return project(x, weight, has_bias ? parameter("bias", {width}) : Var{});
}

Var ModuleWriter::norm(const std::string& name, Var x, const NormConfig& norm) {
  const Scope scope(*this, name);
  Var weight = parameter("weight", {x.size(-1)});
  if (norm.is_zero_centered) weight = (norm.has_weight_in_float32 ? weight.widened() : weight) + 1;
  if (norm.is_layer_norm) {
    return call("native_layer_norm",
                {{"input", x},
                 {"normalized_shape", weight.shape()},
                 {"weight", weight},
                 {"bias", parameter("bias", weight.shape())},
                 {"eps", norm.epsilon}},
                3)[0];
  }
  const Var normalized = rms_normalized(x, norm.epsilon);
  return norm.has_weight_in_float32 ? (weight * normalized).to(x.dtype()) : weight * normalized.to(x.dtype());
}

Var ModuleWriter::mlp(const std::string& name, Var x, const MlpConfig& mlp) {
  const Scope scope(*this, name);
  Var hidden;
  if (!mlp.is_gated) {
    hidden = activate(linear(paths().up, x, mlp.width, mlp.has_bias), mlp.activation);
  } else if (paths().gate_up.empty()) {
    const Var gate = activate(linear(paths().gate, x, mlp.width, mlp.has_bias), mlp.activation);
    hidden = gate * linear(paths().up, x, mlp.width, mlp.has_bias);
  } else {
    const std::vector<Var> halves =
        linear(paths().gate_up, x, 2 * mlp.width, mlp.has_bias).split({mlp.width, mlp.width});
    hidden = activate(halves[0], mlp.activation) * halves[1];
  }
  return linear(paths().down, hidden, x.size(-1), mlp.has_bias);
}

Var ModuleWriter::dropout(Var x, double rate) {
  if (rate == 0 || !config_.is_training) return x;
  return call("native_dropout", {{"input", x}, {"p", rate}, {"train", true}}, 2)[0];
}

Var project(Var x, Var weight, Var bias) {
  Shape shape = x.shape();
  const Var rows = x.view({element_count(shape) / shape.back(), shape.back()});
  shape.back() = weight.size(1);
  return (bias ? bias.call("addmm", {{"mat1", rows}, {"mat2", weight}}) : rows.call("mm", {{"mat2", weight}}))
      .view(shape);
}

Var rms_normalized(Var x, double epsilon) {
  const Var wide = x.widened();
  const Var mean_square = wide.pow(2).call("mean.dim", {{"dim", Shape{-1}}, {"keepdim", true}});
  return wide * (mean_square + epsilon).call("rsqrt");
}

Var activate(Var x, Activation activation) {
  if (activation == Activation::silu) return x.call("silu");
  if (activation == Activation::relu) return x.call("relu");
  if (activation == Activation::relu_squared) return x.call("relu").pow(2);
  return x.call("gelu", {{"approximate", activation == Activation::gelu ? "none" : "tanh"}});
}

Var scaled(Var x, double factor) { return factor == 1 ? x : x * factor; }

}  // namespace dtplan::models
