#include "planner/io/graphs/graph_json.h"

#include <array>
#include <cmath>

#include "planner/base/overloaded.h"
#include "planner/base/text.h"
#include "planner/io/graphs/op_order.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/ops/complex_pairs.h"
#include "planner/step/passes/effects.h"

namespace dtplan::io {
namespace {

constexpr std::string_view kFormat = "dtplan.graph/1";
constexpr std::array<std::string_view, 5> kKindNames = {"input", "parameter", "buffer", "constant",
                                                        "optimizer_state"};

InputKind kind_from(const Field& input) {
  const auto* const found = std::ranges::find(kKindNames, lowercase(input.text_or("kind", "input")));
  if (found == kKindNames.end())
    input["kind"].fail("'{}' is not a kind; use input, parameter, buffer, constant or optimizer_state",
                       input["kind"].text());
  return static_cast<InputKind>(found - kKindNames.begin());
}

constexpr std::array<std::string_view, 3> kAutogradNames = {"tracked", "no_grad", "custom"};

Autograd autograd_from(const Field& op) {
  const auto* const found = std::ranges::find(kAutogradNames, op.text_or("autograd", "tracked"));
  if (found == kAutogradNames.end())
    op["autograd"].fail("'{}' is not a mode; use tracked, no_grad or custom", op["autograd"].text());
  return static_cast<Autograd>(found - kAutogradNames.begin());
}

/// "fallback" is written by plans, whose writes are new tensors already.
bool is_pure(const Field& op) { return op.flag_or("pure", op.find("fallback").has_value()); }

/// The dtype of its parts, if the entry's is complex.
std::optional<DType> part_type_of(const Field& entry) {
  return entry.json().contains("dtype") ? complex_part_type(entry["dtype"].text()) : std::nullopt;
}

/// A complex tensor's is that of its pairs of reals.
TensorType lowered_type(const Field& entry) {
  const std::optional<DType> part = part_type_of(entry);
  if (!part) return type_from_json(entry);
  TensorType type{entry["shape"].integers(), *part};
  type.shape.push_back(2);
  entry["shape"].blame([&] { check_shape(type.shape); });
  return type;
}

class GraphReader {
 public:
  explicit GraphReader(const CustomRules& rules) : builder_(rules.registry) { model_.rules = rules; }

  Model read(const Field& document) {
    if (const std::optional<Field> mesh = document.find("mesh")) model_.mesh = mesh_from_json(*mesh);
    for (const Field& input : document["inputs"].items()) read_input(input);
    const std::vector<Field> outputs = document["outputs"].items();
    if (outputs.empty()) document["outputs"].fail("the graph returns nothing; name at least one tensor");
    for (const Field& output : outputs) {
      if (output.json().contains("shape") && output.json().contains("dtype"))
        declared_[output["name"].text()] = type_from_json(output);
    }
    const OpSorter order(document["inputs"], document["ops"]);
    std::optional<int> first_update;
    for (const Field& op : order.ops()) {
      const int first_node = count(builder_.graph().nodes);
      read_op(op);
      if (op.flag_or("update", false)) {
        first_update = first_update.value_or(first_node);
      } else if (first_update) {
        op.fail("it comes after an op of the update, and is none; put the update last");
      }
      if (order.differs_from_file() && !is_pure(op)) check_writes(op, first_node, order);
    }
    for (const Field& output : outputs) read_output(output);
    check_unknown_views(builder_);
    model_.graph = builder_.finish();
    model_.graph.has_recorded_backward = document.flag_or("recorded_backward", false);
    Graph& graph = model_.graph;
    graph.is_compiled = document.flag_or("compiled", false);
    graph.holds_update = first_update.has_value();
    for (int node = first_update.value_or(INT32_MAX); node < count(graph.nodes); ++node)
      graph.nodes[node].phase = Phase::update;
    if (!first_update && std::ranges::count(graph.inputs, InputKind::optimizer_state, &GraphInput::kind) > 0)
      document["inputs"].fail("one is an optimizer's state, but no op is marked as an update");
    return std::move(model_);
  }

 private:
  TensorId tensor_named(const Field& name) const {
    const std::string& text = name.text();
    return name.blame([&] { return builder_.graph().find(text); });
  }

  static std::optional<PlacementText> pin_in(const Field& field) {
    const std::optional<Field> pin = field.json().is_object() ? field.find("placement") : std::nullopt;
    if (!pin) return std::nullopt;
    return pin->json().is_string() ? split_placement(pin->text()) : pin->texts();
  }

  void read_strides(const Field& entry, TensorId tensor) {
    if (!entry.json().contains("strides") || complex_.is_complex(tensor)) return;
    const Shape strides = entry["strides"].integers();
    entry["strides"].blame([&] { builder_.declare_layout(tensor, {strides}); });
  }

  void read_input(const Field& input) {
    input.allow_only({"name", "shape", "dtype", "kind", "path", "placement", "requires_grad", "strides"});
    const std::string& name = input["name"].text();
    const TensorType type = lowered_type(input);
    const InputKind kind = kind_from(input);
    const std::string path = input.text_or("path", "");
    const bool requires_grad = input.flag_or("requires_grad", true);
    const TensorId tensor =
        input.blame([&] { return builder_.add_input(name, type, kind, path, requires_grad); });
    if (part_type_of(input)) complex_.mark(tensor);
    read_strides(input, tensor);
    if (std::optional<PlacementText> pin = pin_in(input)) model_.tensor_pins[tensor] = std::move(*pin);
  }

  ResultSpec result_from(const Field& field) const {
    if (field.json().is_object()) field.allow_only({"name", "shape", "dtype", "placement", "strides"});
    ResultSpec result{field.json().is_object() ? field["name"].text() : field.text()};
    if (field.json().contains("shape") || field.json().contains("dtype")) {
      result.type = lowered_type(field);
    } else if (declared_.contains(result.name)) {
      result.type = declared_.at(result.name);
    }
    return result;
  }

  void read_op(const Field& op) {
    op.allow_only({"op", "inputs", "attrs", "outputs", "module", "fallback", "pure", "autograd", "update"});
    NodeSpec spec{op["op"].text(),
                  arguments_of(op, [&](const Field& name) { return tensor_named(name); }),
                  {},
                  op.text_or("module", ""),
                  op.text_or("fallback", ""),
                  is_pure(op),
                  autograd_from(op)};
    const std::vector<Field> results = op["outputs"].items();
    for (const Field& result : results) spec.results.push_back(result_from(result));
    const bool declares_complex =
        std::ranges::any_of(results, [](const Field& result) { return part_type_of(result).has_value(); });
    at_place([&] { return fmt::format("{} ({})", op.path(), spec.op); },
             [&] {
               if (!complex_.add_node(spec, declares_complex)) builder_.add_node(spec);
             });
    for (size_t index = 0; index < results.size(); ++index) {
      const TensorId result = builder_.graph().find(spec.results[index].name);
      read_strides(results[index], result);
      std::optional<PlacementText> pin = pin_in(results[index]);
      if (!pin && builder_.graph().nodes.back().is(OpKind::redistribute)) pin = pin_in(op["attrs"]);
      // What is written in place stays where it was.
      if (const auto kept = model_.tensor_pins.find(builder_.original(result));
          !pin && kept != model_.tensor_pins.end())
        pin = kept->second;
      if (pin) model_.tensor_pins[result] = std::move(*pin);
    }
  }

  /// Once the file's order is lost, nothing says whether another reader comes before a write or after it.
  void check_writes(const Field& op, int first_node, const OpSorter& order) const {
    const Graph& graph = builder_.graph();
    for (int node = first_node; node < count(graph.nodes); ++node) {
      for (const Operation::Write& write : graph.nodes[node].operation->writes) {
        const Tensor& written = graph.tensors[graph.nodes[node].inputs[write.slot]];
        const bool is_view =
            written.producer != kNone && graph.nodes[written.producer].operation->aliases_input;
        if (!is_view && order.readers(written.name) == 1) continue;
        op.fail(
            "it writes '{}' in place, so the order of the ops matters, but some come before their operands; "
            "list them in the order in which they run",
            written.name);
      }
    }
  }

  int input_named(const std::optional<Field>& name) const {
    if (!name) return kNone;
    const TensorId tensor = tensor_named(*name);  // Inputs have the first ids.
    if (tensor >= count(builder_.graph().inputs))
      name->fail("'{}' is not one of the graph's inputs", name->text());
    return tensor;
  }

  static void check_declared(const Field& output, const TensorType& actual) {
    TensorType declared = actual;
    if (output.find("shape")) declared.shape = output["shape"].integers();
    if (output.find("dtype")) {
      const std::string& dtype = output["dtype"].text();
      declared.dtype = output["dtype"].blame([&] { return parse_dtype(dtype); });
    }
    if (declared != actual)
      output.fail("it is {}, not the {} that is declared; correct that, or leave it out", to_string(actual),
                  to_string(declared));
  }

  void read_output(const Field& output) {
    if (output.json().is_string()) return builder_.add_output({tensor_named(output)});
    output.allow_only({"name", "tensor", "placement", "gradient_of", "updates", "donated", "shape", "dtype"});
    if (std::optional<PlacementText> pin = pin_in(output))
      model_.output_pins[count(builder_.graph().outputs)] = std::move(*pin);
    const GraphOutput read{tensor_named(output.find("tensor").value_or(output["name"])),
                           input_named(output.find("gradient_of")), input_named(output.find("updates")),
                           output["name"].text(), output.flag_or("donated", true)};
    check_declared(output, builder_.graph().tensors[read.tensor].type);
    output.blame([&] { builder_.add_output(read); });
  }

  GraphBuilder builder_;
  ComplexPairs complex_{builder_};
  Model model_;
  std::map<std::string, TensorType> declared_;
};

Json attribute_to_json(const Attribute& attribute, const Graph& graph, const Node& node) {
  return std::visit(Overloaded{
                        [](std::monostate) { return Json(); },
                        [](double real) {
                          if (std::isnan(real)) return Json("nan");
                          return std::isinf(real) ? Json(real > 0 ? "inf" : "-inf") : Json(real);
                        },
                        [&](Slot slot) { return Json(graph.tensors[node.inputs[slot.index]].name); },
                        [&](const Attribute::List& items) {
                          Json list = Json::array();
                          for (const Attribute& item : items)
                            list.push_back(attribute_to_json(item, graph, node));
                          return list;
                        },
                        [](const auto& plain) { return Json(plain); },
                    },
                    attribute.value);
}

Json node_to_json(const Model& model, const Node& node) {
  const Graph& graph = model.graph;
  const Operation& operation = *node.operation;
  Json inputs = Json::object();
  Json attrs = Json::object();
  for (const Argument& argument : operation.arguments) {
    (argument.value.holds_tensor() ? inputs : attrs)[argument.name] =
        attribute_to_json(argument.value, graph, node);
  }
  Json results = Json::array();
  for (const TensorId output : node.outputs) {
    const Tensor& tensor = graph.tensors[output];
    const auto pin = model.tensor_pins.find(output);
    if (!operation.declares_results && pin == model.tensor_pins.end()) {
      results.push_back(tensor.name);
      continue;
    }
    results.push_back(to_json(tensor));
    if (pin != model.tensor_pins.end()) results.back()["placement"] = pin->second;
  }
  Json op = new_object();
  op["op"] = operation.name;
  op["inputs"] = std::move(inputs);
  if (!attrs.empty()) op["attrs"] = std::move(attrs);
  op["outputs"] = std::move(results);
  if (!operation.writes.empty() || node.is(OpKind::as_strided)) op["pure"] = true;
  if (node.autograd != Autograd::tracked) op["autograd"] = kAutogradNames[static_cast<int>(node.autograd)];
  if (graph.holds_update && node.phase == Phase::update) op["update"] = true;
  if (!node.module.empty()) op["module"] = node.module;
  if (operation.is_fallback()) op["fallback"] = operation.fallback_reason;
  return op;
}

}  // namespace

TensorType type_from_json(const Field& field) {
  TensorType type{field["shape"].integers()};
  field["shape"].blame([&] { check_shape(type.shape); });
  const std::string& dtype = field["dtype"].text();
  type.dtype = field["dtype"].blame([&] { return parse_dtype(dtype); });
  return type;
}

Json to_json(const Tensor& tensor) {
  return {{"name", tensor.name}, {"shape", tensor.type.shape}, {"dtype", to_string(tensor.type.dtype)}};
}

Model model_from_json(const Field& document, const CustomRules& rules) {
  document.expect_format(kFormat);
  document.allow_only(
      {"format", "name", "mesh", "rules", "inputs", "ops", "outputs", "recorded_backward", "compiled"});
  CustomRules all = rules;
  if (const std::optional<Field> own = document.find("rules")) add_rules(*own, all);
  return GraphReader(all).read(document);
}

std::string model_to_json(const Model& model, int depth, int threads) {
  const Graph& graph = model.graph;
  LineWriter out(depth);
  out.add("format", kFormat);
  if (model.mesh) out.add("mesh", to_json(*model.mesh));
  if (graph.has_recorded_backward) out.add("recorded_backward", true);
  if (graph.is_compiled) out.add("compiled", true);
  if (!model.rules.sources.empty())
    out.add_list("rules", count(model.rules.sources), 1,
                 [&](int index) { return parse_json(model.rules.sources[index]); });
  out.add_list("inputs", count(graph.inputs), threads, [&](int index) {
    const GraphInput& input = graph.inputs[index];
    Json entry = to_json(graph.tensors[input.tensor]);
    entry["kind"] = kKindNames[static_cast<int>(input.kind)];
    if (!input.path.empty()) entry["path"] = input.path;
    if (!input.requires_grad) entry["requires_grad"] = false;
    if (model.tensor_pins.contains(input.tensor)) entry["placement"] = model.tensor_pins.at(input.tensor);
    return entry;
  });
  out.add_list("ops", count(graph.nodes), threads,
               [&](int index) { return node_to_json(model, graph.nodes[index]); });
  out.add_list("outputs", count(graph.outputs), threads, [&](int index) {
    const GraphOutput& output = graph.outputs[index];
    Json entry = {{"name", output.name}};
    if (output.name != graph.tensors[output.tensor].name) entry["tensor"] = graph.tensors[output.tensor].name;
    if (output.updates != kNone) entry["updates"] = graph.tensors[graph.inputs[output.updates].tensor].name;
    if (!output.is_donated) entry["donated"] = false;
    if (output.gradient_of != kNone)
      entry["gradient_of"] = graph.tensors[graph.inputs[output.gradient_of].tensor].name;
    if (model.output_pins.contains(index)) entry["placement"] = model.output_pins.at(index);
    return entry;
  });
  return out.finish();
}

}  // namespace dtplan::io
