#include "planner/io/graphs/torch_export.h"

#include <simdjson.h>

#include <algorithm>
#include <unordered_set>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/text/json_text.h"
#include "planner/ops/graph_builder.h"
#include "planner/ops/registry/operator_names.h"
#include "planner/step/passes/effects.h"
#include "planner/step/passes/passes.h"

namespace dtplan::io {
namespace {

using simdjson::dom::array;
using simdjson::dom::element;
using simdjson::dom::object;
using Index = std::unordered_map<std::string_view, element>;

/// The schema writes a union as an object of one key.
struct Tagged {
  explicit Tagged(object union_object) {
    if (union_object.size() != 1)
      throw InputError("expected an object of one key, not {}", simdjson::minify(union_object).substr(0, 80));
    tag = union_object.begin().key();
    value = union_object.begin().value();
  }
  std::string_view tag;
  element value;
};

Index index_of(element parent, std::string_view key) {
  Index index;
  if (object members; parent[key].get(members) == simdjson::SUCCESS) {
    index.reserve(members.size());
    for (const auto [name, value] : members) index.emplace(name, value);
  }
  return index;
}

/// The tensor that an entry of the signature is about; empty if it is about something else.
std::string_view tensor_in(const Tagged& spec) {
  std::string_view name;
  if (spec.tag == "token" || spec.tag == "custom_obj") return {};
  const bool is_named = spec.value["arg"]["name"].get(name) == simdjson::SUCCESS ||
                        spec.value["arg"]["as_tensor"]["name"].get(name) == simdjson::SUCCESS;
  return is_named ? name : std::string_view();
}

/// The innermost path in "key,path,class;key,path,class".
std::string module_of(element node) {
  std::string_view stack;
  if (node["metadata"]["nn_module_stack"].get(stack) != simdjson::SUCCESS) return "";
  const std::vector<std::string_view> fields = split(stack.substr(stack.rfind(';') + 1), ',');
  return fields.size() >= 3 ? std::string(fields[1]) : "";
}

/// One graph or subgraph, each of which has names of its own.
struct Scope {
  Scope(element graph_object, std::string name_prefix, Autograd mode)
      : graph(graph_object),
        prefix(std::move(name_prefix)),
        autograd(mode),
        types(index_of(graph, "tensor_values")),
        symbolic(index_of(graph, "sym_int_values")) {
    symbolic.merge(index_of(graph, "sym_float_values"));
    symbolic.merge(index_of(graph, "sym_bool_values"));
  }

  element graph;
  std::string prefix;
  Autograd autograd;
  Index types, symbolic;
  std::unordered_map<std::string_view, TensorId> tensors;
};

template <class Map>
auto look_up(const Map& map, const typename Map::key_type& name) {
  const auto found = map.find(name);
  if (found == map.end()) throw InputError("'{}' is used but never defined; export the model again", name);
  return found->second;
}

std::optional<int64_t> schema_version(element document) {
  int64_t major = 0;
  const bool is_given = document["schema_version"]["major"].get(major) == simdjson::SUCCESS ||
                        document["schema_version"].get(major) == simdjson::SUCCESS;
  return is_given ? std::optional(major) : std::nullopt;
}

/// Older schemas may say of every tensor that it requires no gradient, as PyTorch 2.3 does.
bool records_requires_grad(element document) {
  constexpr int64_t kPyTorch25 = 7;
  if (schema_version(document).value_or(0) >= kPyTorch25) return true;
  for (const auto [name, meta] : object(document["graph_module"]["graph"]["tensor_values"])) {
    if (bool requires_grad = false;
        meta["requires_grad"].get(requires_grad) == simdjson::SUCCESS && requires_grad)
      return true;
  }
  return false;
}

std::string_view without_prefix(std::string_view target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  return target.substr(target.starts_with(kPrefix) ? kPrefix.size() : 0);
}

constexpr std::string_view kAutocast = "higher_order.wrap_with_autocast";

/// The device, dtype and flags of an autocast block; empty for any other node.
std::string autocast_settings(element node) {
  std::string settings;
  std::string_view target;
  if (node["target"].get(target) != simdjson::SUCCESS || without_prefix(target) != kAutocast) return settings;
  for (const element input : array(node["inputs"])) {
    if (Tagged(input["arg"]).tag == "as_graph") break;
    settings += simdjson::minify(input["arg"]);
  }
  return settings;
}

/// Where the grad mode changes inside an autocast block, torch.export cuts the block in three, and keeps no
/// record of the mode. So of equal blocks in a row, every second one but the last may be under no_grad.
std::unordered_set<int> blocks_of_lost_mode(array nodes) {
  std::unordered_set<int> lost;
  std::string previous;
  int index = 0;
  int in_a_row = 0;
  for (const element node : nodes) {
    std::string settings = autocast_settings(node);
    in_a_row = !settings.empty() && settings == previous ? in_a_row + 1 : 1;
    if (in_a_row > 1 && in_a_row % 2 == 1) lost.insert(index - 1);
    previous = std::move(settings);
    ++index;
  }
  return lost;
}

/// Whether a node that returns no tensor changes none either: it is an assertion, arithmetic on sizes, or one
/// of PyTorch's questions about a tensor.
bool has_no_effect(std::string_view target, element node) {
  const auto takes_tensor = [](element input) {
    return Tagged(input["arg"]).tag.find("tensor") != std::string_view::npos;
  };
  bool takes_tensors = false;
  for (const element input : array(node["inputs"])) takes_tensors = takes_tensors || takes_tensor(input);
  bool returns_something = false;
  for (const element output : array(node["outputs"]))
    returns_something = returns_something || Tagged(output).tag != "as_none";
  return !takes_tensors || only_checks(target) || (returns_something && target.starts_with("aten."));
}

class ExportReader {
 public:
  ExportReader(const DimValues& dims, const CustomRules& rules)
      : given_dims_(dims), builder_(rules.registry) {
    model_.rules = rules;
  }

  Model read(element document) {
    const element module = document["graph_module"];
    Scope scope(module["graph"], "", Autograd::tracked);
    bind_symbols(scope, document);
    read_inputs(scope, module["signature"]["input_specs"], records_requires_grad(document));
    read_nodes(scope);
    read_outputs(scope, module["signature"]["output_specs"]);
    return_written_inputs(builder_);
    check_unknown_views(builder_);
    model_.graph = builder_.finish();
    if (model_.graph.outputs.empty()) throw InputError("the graph returns no tensor");
    check_unused_custom_ops(model_.graph);
    model_.graph.has_recorded_backward = std::ranges::any_of(
        model_.graph.outputs, [](const GraphOutput& output) { return output.gradient_of != kNone; });
    derive_module_paths(model_.graph);
    return std::move(model_);
  }

 private:
  void bind_symbols(const Scope& scope, element document) {
    const Index ranges = index_of(document, "range_constraints");
    for (const auto& [name, value] : given_dims_) {
      if (!ranges.contains(name)) {
        std::vector<std::string> known;
        for (const auto& range : ranges) known.emplace_back(range.first);
        std::ranges::sort(known);
        throw InputError("--dim names '{}', but the graph's symbolic sizes are: {}", name,
                         known.empty() ? "none" : join(known, ", "));
      }
      int64_t bound = 0;
      if ((ranges.at(name)["min_val"].get(bound) == simdjson::SUCCESS && value < bound) ||
          (ranges.at(name)["max_val"].get(bound) == simdjson::SUCCESS && value > bound)) {
        throw InputError("--dim {}={} is past {}, the bound that the graph was exported with", name, value,
                         bound);
      }
    }
    dims_ = given_dims_;
    if (ranges.empty()) return;
    for (const auto& type : scope.types) {
      for (const element size : array(type.second["sizes"])) {
        int64_t hint = 0;
        if (size["as_expr"]["hint"]["as_int"].get(hint) != simdjson::SUCCESS) continue;
        const std::optional<std::string> name = symbol_name(size["as_expr"]["expr_str"]);
        if (name && dims_.emplace(*name, hint).second) model_.assumed_dims.emplace(*name, hint);
      }
    }
  }

  /// A SymInt, SymFloat or SymBool is a number, an expression, or the name of one of those.
  static Tagged defined(element symbolic, const Scope& scope) {
    const Tagged given(symbolic);
    return given.tag == "as_name" ? Tagged(look_up(scope.symbolic, given.value)) : given;
  }

  int64_t size_from(element size, const Scope& scope) const {
    const Tagged given = defined(size, scope);
    return given.tag == "as_int" ? int64_t(given.value) : evaluate_size(given.value["expr_str"], dims_);
  }

  void read_layout(std::string_view name, const Scope& scope) {
    const element meta = look_up(scope.types, name);
    array strides;
    if (meta["strides"].get(strides) != simdjson::SUCCESS) return;
    Strided layout{{}, size_from(meta["storage_offset"], scope)};
    for (const element stride : strides) layout.strides.push_back(size_from(stride, scope));
    builder_.declare_layout(scope.tensors.at(name), std::move(layout));
  }

  TensorType type_of(std::string_view name, const Scope& scope) const {
    const element meta = look_up(scope.types, name);
    TensorType type{{}, dtype_from_export(meta["dtype"])};
    for (const element size : array(meta["sizes"])) type.shape.push_back(size_from(size, scope));
    return type;
  }

  void read_inputs(Scope& scope, array specs, bool knows_frozen) {
    for (const element entry : specs) {
      const Tagged spec(entry);
      const std::string_view name = tensor_in(spec);
      if (name.empty()) continue;
      InputKind kind = spec.tag == "user_input" ? InputKind::input : InputKind::constant;
      if (spec.tag == "parameter") kind = InputKind::parameter;
      if (spec.tag == "buffer") kind = InputKind::buffer;
      const std::string_view path =
          kind == InputKind::input ? std::string_view() : spec.value[std::string(spec.tag) + "_name"];
      const bool requires_grad =
          kind != InputKind::parameter || !knows_frozen || bool(look_up(scope.types, name)["requires_grad"]);
      scope.tensors[name] =
          builder_.add_input(std::string(name), type_of(name, scope), kind, std::string(path), requires_grad);
      read_layout(name, scope);
    }
  }

  void read_outputs(const Scope& scope, array specs) {
    std::unordered_map<std::string, int> inputs;
    const Graph& graph = builder_.graph();
    for (int index = 0; index < count(graph.inputs); ++index)
      inputs.emplace(graph.label(graph.inputs[index]), index);
    for (const element entry : specs) {
      const Tagged spec(entry);
      const std::string_view name = tensor_in(spec);
      if (name.empty()) continue;
      const auto input_if = [&](std::string_view tag, std::string_view kind) {
        if (spec.tag != tag) return kNone;
        return look_up(inputs, std::string(std::string_view(spec.value[fmt::format("{}_name", kind)])));
      };
      const int gradient_of = std::max(input_if("gradient_to_parameter", "parameter"),
                                       input_if("gradient_to_user_input", "user_input"));
      const int updates =
          std::max({input_if("buffer_mutation", "buffer"), input_if("parameter_mutation", "parameter"),
                    input_if("user_input_mutation", "user_input")});
      builder_.add_output({look_up(scope.tensors, name), gradient_of, updates});
    }
  }

  static double real_from(element value) {
    if (!value.is_string()) return value;
    const std::optional<double> real = parse_real(value);  // "Infinity", "-Infinity" or "NaN".
    if (!real) throw InputError("'{}' is not a number", std::string_view(value));
    return *real;
  }

  Attribute attribute_from(std::string_view tag, element value, const Scope& scope) const {
    if (tag == "as_none") return {};
    if (tag == "as_tensor") return {Slot{look_up(scope.tensors, value["name"])}};
    if (tag == "as_int") return {int64_t(value)};
    if (tag == "as_float") return {real_from(value)};
    if (tag == "as_bool") return {bool(value)};
    if (tag == "as_string") return {std::string(std::string_view(value))};
    if (tag == "as_sym_int") return {size_from(value, scope)};
    if (tag == "as_scalar_type") return {std::string(to_string(dtype_from_export(value)))};
    if (tag == "as_sym_float" || tag == "as_sym_bool") {
      const Tagged given = defined(value, scope);
      if (given.tag != "as_expr") return attribute_from(given.tag, given.value, scope);
      const Attribute number = evaluate_symbolic(given.value["expr_str"], dims_);
      const auto* whole = number.as<int64_t>();  // SymPy may simplify a float to an integer.
      return whole != nullptr ? Attribute{static_cast<double>(*whole)} : number;
    }
    if (tag == "as_optional_tensor") return attribute_from(Tagged(value).tag, Tagged(value).value, scope);
    if (!value.is_array() || !tag.ends_with('s'))
      return {std::string(tag.substr(std::min<size_t>(3, tag.size())))};
    Attribute::List items;
    for (const element item : array(value))
      items.push_back(attribute_from(tag.substr(0, tag.size() - 1), item, scope));
    return {items};
  }

  /// A result that is absent, or not a tensor, has an empty name.
  static std::vector<std::string_view> result_names(array outputs) {
    std::vector<std::string_view> names;
    for (const element entry : outputs) {
      const Tagged output(entry);
      if (output.tag != "as_tensor" && output.tag != "as_tensors") names.emplace_back();
      if (output.tag == "as_tensor") names.push_back(output.value["name"]);
      if (output.tag != "as_tensors") continue;
      for (const element item : array(output.value)) names.push_back(item["name"]);
    }
    return names;
  }

  void add_node(NodeSpec spec, const std::vector<std::string_view>& names, Scope& scope) {
    for (const std::string_view name : names) {
      if (name.empty()) {
        spec.results.push_back(
            {fmt::format("absent#{}", builder_.graph().tensors.size() + spec.results.size())});
      } else {
        spec.results.push_back({scope.prefix + std::string(name), type_of(name, scope)});
      }
    }
    try {
      builder_.add_node(spec);
    } catch (const InputError& error) {
      // PyTorch accepted this call, so it is a form that the operator's definition here does not cover.
      std::erase_if(spec.results, [](const ResultSpec& result) { return !result.type; });
      spec.fallback_reason = error.what();
      builder_.add_node(spec);
    }
    for (const std::string_view name : names) {
      if (name.empty()) continue;
      scope.tensors[name] = builder_.graph().find(scope.prefix + std::string(name));
      read_layout(name, scope);
    }
  }

  /// Inlines a subgraph that only sets a mode around its ops. Its inputs are the arguments after it.
  void inline_subgraph(element node, const std::vector<std::string_view>& names, Autograd autograd,
                       Scope& scope) {
    const std::string name = names.empty() || std::ranges::max(names).empty()
                                 ? builder_.fresh_name("block")
                                 : std::string(std::ranges::max(names));
    std::optional<Scope> inner;
    std::vector<Attribute> operands;
    for (const element input : array(node["inputs"])) {
      const Tagged argument(input["arg"]);
      if (inner) {
        // The subgraph has the expressions of its symbolic inputs.
        operands.push_back(argument.tag == "as_tensor" ? attribute_from(argument.tag, argument.value, scope)
                                                       : Attribute{});
      } else if (argument.tag == "as_graph") {
        inner.emplace(argument.value["graph"], fmt::format("{}{}/", scope.prefix, name), autograd);
      }
    }
    if (!inner || array(inner->graph["inputs"]).size() != operands.size())
      throw InputError("its arguments do not match its subgraph's");
    auto operand = operands.begin();
    for (const element input : array(inner->graph["inputs"])) {
      if (const Slot* slot = (operand++)->as<Slot>())
        inner->tensors[input["as_tensor"]["name"]] = slot->index;
    }
    read_nodes(*inner);
    const std::vector<std::string_view> returned = result_names(inner->graph["outputs"]);
    if (std::ranges::all_of(names, &std::string_view::empty)) return;
    if (returned.size() != names.size()) throw InputError("its results do not match its subgraph's");
    for (size_t index = 0; index < names.size(); ++index) {
      if (names[index].empty()) continue;
      add_node({"aten.alias.default",
                {{"self", {Slot{look_up(inner->tensors, returned[index])}}}},
                {},
                module_of(node)},
               {names[index]}, scope);
    }
  }

  /// An export asserts what it assumed of its symbolic sizes, and --dim must keep to that.
  void check_assertion(element node, const Scope& scope) const {
    const Tagged condition(node["inputs"].at(0)["arg"]);
    if (given_dims_.empty() || condition.tag != "as_sym_bool") return;
    const Tagged value = defined(condition.value, scope);
    if (value.tag != "as_expr" || !is_false(value.value["expr_str"], dims_)) return;
    throw InputError("--dim breaks what the graph was exported for: {}; give another size",
                     std::string_view(node["inputs"].at(1)["arg"]["as_string"]));
  }

  void read_node(element node, bool has_lost_mode, Scope& scope) {
    const std::string_view target = without_prefix(node["target"]);
    const std::vector<std::string_view> names = result_names(node["outputs"]);
    if (target == kAutocast) {
      const bool is_unknown = has_lost_mode && scope.autograd == Autograd::tracked;
      return inline_subgraph(node, names, is_unknown ? Autograd::custom : scope.autograd, scope);
    }
    if (target == "higher_order.wrap_with_set_grad_enabled") {
      const bool is_enabled = node["inputs"].at(0)["arg"]["as_bool"];
      return inline_subgraph(node, names, is_enabled ? Autograd::tracked : Autograd::no_grad, scope);
    }
    if (target == "aten._assert_scalar.default") return check_assertion(node, scope);
    // Its arguments are a token that orders effects, then the operator.
    if (target == "higher_order.with_effects" &&
        only_checks(without_prefix(node["inputs"].at(1)["arg"]["as_operator"])))
      return;
    const bool has_results = !std::ranges::all_of(names, &std::string_view::empty);
    if (!has_results && has_no_effect(target, node)) return;
    NodeSpec spec{std::string(target), {}, {}, module_of(node), "", false, scope.autograd};
    for (const element input : array(node["inputs"])) {
      const std::string_view name = input["name"];
      const Tagged argument(input["arg"]);
      spec.arguments.push_back(
          {name.empty() ? fmt::format("arg{}", spec.arguments.size()) : std::string(name),
           attribute_from(argument.tag, argument.value, scope)});
    }
    if (!has_results) return builder_.add_node(spec);
    add_node(std::move(spec), names, scope);
  }

  void read_nodes(Scope& scope) {
    int index = 0;
    const std::unordered_set<int> lost = blocks_of_lost_mode(scope.graph["nodes"]);
    for (const element node : array(scope.graph["nodes"])) {
      try {
        at_place([&] { return fmt::format("nodes[{}] ({})", index, std::string_view(node["target"])); },
                 [&] { read_node(node, lost.contains(index), scope); });
      } catch (const simdjson::simdjson_error& error) {
        throw InputError("nodes[{}] is not as torch.export writes it ({}); export the model again", index,
                         error.what());
      }
      ++index;
    }
  }

  const DimValues& given_dims_;
  DimValues dims_;
  GraphBuilder builder_;
  Model model_;
};

/// For a complaint about an export whose schema this reader has not met.
std::string version_note(element document) {
  constexpr int64_t kOldest = 5;
  constexpr int64_t kNewest = 8;
  const int64_t major = schema_version(document).value_or(kNewest);
  if (major >= kOldest && major <= kNewest) return "";
  return fmt::format(" (its schema is version {}, and dtplan knows {} to {}: use a newer {})", major, kOldest,
                     kNewest, major < kOldest ? "PyTorch" : "dtplan");
}

}  // namespace

DType dtype_from_export(int64_t code) {
  using enum DType;
  // 35 is uint64, in which attention kernels save their generator's state.
  static const std::map<int64_t, DType> dtypes = {
      {1, uint8},          {2, int8},         {3, int16},   {4, int32},    {5, int64},
      {6, float16},        {7, float32},      {8, float64}, {12, boolean}, {13, bfloat16},
      {29, float8_e4m3fn}, {30, float8_e5m2}, {35, int64}};
  const auto found = dtypes.find(code);
  if (found == dtypes.end())
    throw InputError(
        "dtype {} (complex, a wide unsigned or a rare float8) is not supported; export the model in another",
        code);
  return found->second;
}

std::optional<Model> model_from_export(std::string& text, const DimValues& dims, const CustomRules& rules) {
  if (text.find("\"graph_module\"") == std::string::npos) return std::nullopt;
  // A small export that PyTorch wrote lately is strict already, and within the limits.
  constexpr size_t kTrustedBytes = size_t{1} << 25;  // Llama-3 405B's is 20 MB.
  simdjson::dom::parser parser;
  element document;
  const auto parses = [&] {
    text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
    return parser.allocate(text.size(), limits::kJsonNesting) == simdjson::SUCCESS &&
           parser.parse(text).get(document) == simdjson::SUCCESS;
  };
  if (text.size() > kTrustedBytes || !parses()) {
    make_strict(text);
    if (!parses()) return std::nullopt;
  }
  if (!document["graph_module"].is_object()) return std::nullopt;
  try {
    return ExportReader(dims, rules).read(document);
  } catch (const simdjson::simdjson_error& error) {
    throw InputError("the graph's signature is not as torch.export writes it ({}); export the model again{}",
                     error.what(), version_note(document));
  } catch (const InputError& error) {
    throw InputError("{}{}", error.what(), version_note(document));
  }
}

}  // namespace dtplan::io
