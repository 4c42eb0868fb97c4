#include "planner/io/graphs/torch_export.h"

#include <simdjson.h>

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/text/json_text.h"
#include "planner/ops/graph_builder.h"
#include "planner/passes/module_paths.h"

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
  Scope(element graph_object, std::string name_prefix)
      : graph(graph_object),
        prefix(std::move(name_prefix)),
        types(index_of(graph, "tensor_values")),
        sizes(index_of(graph, "sym_int_values")) {}

  element graph;
  std::string prefix;
  Index types, sizes;
  std::unordered_map<std::string_view, TensorId> tensors;
};

template <class Map>
auto look_up(const Map& map, std::string_view name) {
  const auto found = map.find(name);
  if (found == map.end()) throw InputError("'{}' is used but never defined; export the model again", name);
  return found->second;
}

class ExportReader {
 public:
  ExportReader(const DimValues& dims, const CustomRules& rules)
      : given_dims_(dims), builder_(rules.registry) {
    model_.rules = rules;
  }

  Model read(element document) {
    const element module = document["graph_module"];
    Scope scope(module["graph"], "");
    bind_symbols(scope, document);
    read_inputs(scope, module["signature"]["input_specs"]);
    read_nodes(scope);
    read_outputs(scope, module["signature"]["output_specs"]);
    model_.graph = builder_.finish();
    if (model_.graph.outputs.empty()) throw InputError("the graph returns no tensor");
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

  int64_t size_from(element size, const Scope& scope) const {
    Tagged given(size);
    if (given.tag == "as_name") given = Tagged(look_up(scope.sizes, given.value));
    return given.tag == "as_int" ? int64_t(given.value) : evaluate_size(given.value["expr_str"], dims_);
  }

  TensorType type_of(std::string_view name, const Scope& scope) const {
    const element meta = look_up(scope.types, name);
    TensorType type{{}, dtype_from_export(meta["dtype"])};
    for (const element size : array(meta["sizes"])) type.shape.push_back(size_from(size, scope));
    return type;
  }

  void read_inputs(Scope& scope, array specs) {
    for (const element entry : specs) {
      const Tagged spec(entry);
      const std::string_view name = tensor_in(spec);
      if (name.empty()) continue;
      InputKind kind = spec.tag == "user_input" ? InputKind::input : InputKind::constant;
      if (spec.tag == "parameter") kind = InputKind::parameter;
      if (spec.tag == "buffer") kind = InputKind::buffer;
      const std::string_view path =
          kind == InputKind::input ? std::string_view() : spec.value[std::string(spec.tag) + "_name"];
      scope.tensors[name] =
          builder_.add_input(std::string(name), type_of(name, scope), kind, std::string(path));
    }
  }

  void read_outputs(const Scope& scope, array specs) {
    std::unordered_map<std::string_view, int> inputs;
    const Graph& graph = builder_.graph();
    for (int index = 0; index < count(graph.inputs); ++index)
      inputs.emplace(graph.label(graph.inputs[index]), index);
    for (const element entry : specs) {
      const Tagged spec(entry);
      const std::string_view name = tensor_in(spec);
      if (name.empty()) continue;
      const int gradient_of =
          spec.tag == "gradient_to_parameter" ? look_up(inputs, spec.value["parameter_name"]) : kNone;
      const int updates = spec.tag == "buffer_mutation" ? look_up(inputs, spec.value["buffer_name"]) : kNone;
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
      if (Tagged(value).tag == "as_name")
        throw InputError("it takes a number that depends on the data, which cannot be planned");
      return attribute_from(Tagged(value).tag, Tagged(value).value, scope);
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
      if (!name.empty()) scope.tensors[name] = builder_.graph().find(scope.prefix + std::string(name));
    }
  }

  /// Inlines a subgraph that only sets a mode around its ops. Its inputs are the arguments after it.
  void inline_subgraph(element node, const std::vector<std::string_view>& names, Scope& scope) {
    std::optional<Scope> inner;
    std::vector<Attribute> operands;
    for (const element input : array(node["inputs"])) {
      const Tagged argument(input["arg"]);
      if (inner) {
        operands.push_back(attribute_from(argument.tag, argument.value, scope));
      } else if (argument.tag == "as_graph") {
        inner.emplace(argument.value["graph"], fmt::format("{}{}/", scope.prefix, std::ranges::max(names)));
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

  void read_node(element node, Scope& scope) {
    std::string_view target = node["target"];
    if (target.starts_with("torch.ops.")) target.remove_prefix(10);
    const std::vector<std::string_view> names = result_names(node["outputs"]);
    // An op with no result is an assertion or arithmetic on sizes, unless it writes in place.
    const bool has_results = !std::ranges::all_of(names, &std::string_view::empty);
    if (!has_results && (target.find("_.") == std::string_view::npos || !target.starts_with("aten."))) return;
    if (target == "higher_order.wrap_with_set_grad_enabled" || target == "higher_order.wrap_with_autocast") {
      return inline_subgraph(node, names, scope);
    }
    NodeSpec spec{std::string(target), {}, {}, module_of(node)};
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
    for (const element node : array(scope.graph["nodes"])) {
      try {
        at_place([&] { return fmt::format("nodes[{}] ({})", index, std::string_view(node["target"])); },
                 [&] { read_node(node, scope); });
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
  int64_t major = 0;
  if (document["schema_version"]["major"].get(major) != simdjson::SUCCESS &&
      document["schema_version"].get(major) != simdjson::SUCCESS)
    return "";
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
  constexpr size_t kTrustedBytes = size_t{1} << 25;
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
