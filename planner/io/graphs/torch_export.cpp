#include "planner/io/graphs/torch_export.h"

#include <simdjson.h>

#include <algorithm>
#include <unordered_set>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/text/json_text.h"
#include "planner/ops/complex_pairs.h"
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
    if (is_complex(name, scope) || meta["strides"].get(strides) != simdjson::SUCCESS) return;
    Strided layout{{}, size_from(meta["storage_offset"], scope)};
    for (const element stride : strides) layout.strides.push_back(size_from(stride, scope));
    builder_.declare_layout(scope.tensors.at(name), std::move(layout));
  }

  TensorType type_of(std::string_view name, const Scope& scope) const {
    const element meta = look_up(scope.types, name);
    TensorType type{{}, dtype_from_export(meta["dtype"])};
    for (const element size : array(meta["sizes"])) type.shape.push_back(size_from(size, scope));
    if (is_complex(name, scope)) type.shape.push_back(2);
    return type;
  }

  static bool is_complex(std::string_view name, const Scope& scope) {
    return is_complex_in_export(look_up(scope.types, name)["dtype"]);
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
      if (is_complex(name, scope)) complex_.mark(scope.tensors[name]);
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
    if (tag == "as_complex") return {Attribute::List{{real_from(value["real"])}, {real_from(value["imag"])}}};
    if (tag == "as_scalar_type") {
      const DType dtype = dtype_from_export(value);
      return {is_complex_in_export(value) ? fmt::format("complex{}", 16 * size_of(dtype))
                                          : std::string(to_string(dtype))};
    }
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
    bool declares_complex = false;
    for (const std::string_view name : names) {
      if (name.empty()) {
        spec.results.push_back(
            {fmt::format("absent#{}", builder_.graph().tensors.size() + spec.results.size())});
      } else {
        spec.results.push_back({scope.prefix + std::string(name), type_of(name, scope)});
        declares_complex = declares_complex || is_complex(name, scope);
      }
    }
    if (!complex_.add_node(spec, declares_complex)) add_or_fall_back(spec);
    for (const std::string_view name : names) {
      if (name.empty()) continue;
      scope.tensors[name] = builder_.graph().find(scope.prefix + std::string(name));
      read_layout(name, scope);
    }
  }

  void add_or_fall_back(NodeSpec& spec) {
    try {
      builder_.add_node(spec);
    } catch (const InputError& error) {
      // PyTorch accepted this call, so it is a form that the operator's definition here does not cover.
      std::erase_if(spec.results, [](const ResultSpec& result) { return !result.type; });
      spec.fallback_reason = error.what();
      builder_.add_node(spec);
    }
  }

  /// A node whose arguments hold subgraphs.
  struct Block {
    std::vector<std::string_view> names;  ///< Of its results.
    std::string name, module;
    std::vector<element> graphs;
    /// For each argument after those, its tensors. kNone stands for a symbolic size, whose expression the
    /// subgraph has too.
    std::vector<std::vector<TensorId>> operands;

    std::vector<TensorId> all_operands() const {
      std::vector<TensorId> all;
      for (const std::vector<TensorId>& list : operands) all.insert(all.end(), list.begin(), list.end());
      return all;
    }
  };

  Block block_of(element node, const std::vector<std::string_view>& names, int graphs, const Scope& scope) {
    const bool has_name = !names.empty() && !std::ranges::max(names).empty();
    Block block{
        names,
        scope.prefix + (has_name ? std::string(std::ranges::max(names)) : builder_.fresh_name("block")),
        module_of(node),
        {},
        {}};
    for (const element input : array(node["inputs"])) {
      const Tagged argument(input["arg"]);
      if (argument.tag == "as_graph") {
        block.graphs.push_back(argument.value["graph"]);
      } else if (argument.tag == "as_tensor" && !block.graphs.empty()) {
        block.operands.push_back({look_up(scope.tensors, argument.value["name"])});
      } else if (argument.value.is_array() && !block.graphs.empty()) {
        std::vector<TensorId>& list = block.operands.emplace_back();
        for (const element item : array(argument.value))
          list.push_back(argument.tag == "as_tensors" ? look_up(scope.tensors, item["name"]) : kNone);
      } else if (!block.graphs.empty()) {
        block.operands.push_back({kNone});
      }
    }
    if (count(block.graphs) != graphs) throw InputError("its arguments do not match its subgraph's");
    return block;
  }

  /// Adds a subgraph's ops. Returns its results, with kNone for each that is no tensor.
  std::vector<TensorId> inline_graph(element graph, const std::string& name,
                                     const std::vector<TensorId>& operands, Autograd autograd) {
    Scope inner(graph, name + "/", autograd);
    if (array(graph["inputs"]).size() != operands.size())
      throw InputError("its arguments do not match its subgraph's");
    auto operand = operands.begin();
    for (const element input : array(graph["inputs"])) {
      if (const TensorId tensor = *operand++; tensor != kNone)
        inner.tensors[input["as_tensor"]["name"]] = tensor;
    }
    read_nodes(inner);
    std::vector<TensorId> results;
    for (const std::string_view result : result_names(graph["outputs"]))
      results.push_back(result.empty() ? kNone : look_up(inner.tensors, result));
    return results;
  }

  /// Adds an op that the export does not name, with one result.
  TensorId add_helper(const Block& block, std::string op, std::vector<Argument> arguments,
                      const Scope& scope) {
    const std::string name = builder_.fresh_name(block.name);
    const NodeSpec spec{std::move(op), std::move(arguments), {{name}}, block.module, "",
                        false,         scope.autograd};
    if (!complex_.add_node(spec, false)) builder_.add_node(spec);
    return builder_.graph().find(name);
  }

  void name_results(const Block& block, const std::vector<TensorId>& results, Scope& scope) {
    if (std::ranges::all_of(block.names, &std::string_view::empty)) return;
    if (results.size() != block.names.size()) throw InputError("its results do not match its subgraph's");
    for (size_t index = 0; index < results.size(); ++index) {
      if (block.names[index].empty()) continue;
      add_node({"aten.alias.default", {{"self", tensor_argument(results[index])}}, {}, block.module},
               {block.names[index]}, scope);
    }
  }

  /// Inlines a subgraph that only sets a mode around its ops.
  void inline_subgraph(element node, const std::vector<std::string_view>& names, Autograd autograd,
                       Scope& scope) {
    const Block block = block_of(node, names, 1, scope);
    name_results(block, inline_graph(block.graphs[0], block.name, block.all_operands(), autograd), scope);
  }

  /// Both branches run, and `where` picks. The one that is not taken is given ones, so that none of its
  /// infinities reaches a gradient and none of its indices is out of range.
  void read_cond(const Block& block, const Attribute& predicate, Scope& scope) {
    if (const bool* is_true = predicate.as<bool>()) {
      const element taken = block.graphs[*is_true ? 0 : 1];
      return name_results(block, inline_graph(taken, block.name, block.all_operands(), scope.autograd),
                          scope);
    }
    const Attribute condition = tensor_argument(
        add_helper(block, "reshape", {{"self", predicate}, {"shape", {Attribute::List{}}}}, scope));
    const auto pick = [&](const Attribute& if_true, const Attribute& if_false) {
      return add_helper(block, "where", {{"condition", condition}, {"self", if_true}, {"other", if_false}},
                        scope);
    };
    const auto branch = [&](bool is_true) {
      std::vector<TensorId> operands = block.all_operands();
      for (TensorId& operand : operands) {
        if (operand != kNone)
          operand = is_true ? pick({Slot{operand}}, {true}) : pick({true}, {Slot{operand}});
      }
      const std::string name = fmt::format("{}/{}", block.name, is_true);
      std::vector<TensorId> results =
          inline_graph(block.graphs[is_true ? 0 : 1], name, operands, scope.autograd);
      if (std::ranges::any_of(operands, [&](TensorId id) { return id != kNone && builder_.was_written(id); }))
        throw InputError("a branch writes to one of its operands; return the new values instead");
      return results;
    };
    std::vector<TensorId> results = branch(true);
    const std::vector<TensorId> others = branch(false);
    if (results.size() != others.size()) throw InputError("its results do not match its subgraph's");
    for (size_t index = 0; index < results.size(); ++index) {
      if (results[index] == kNone || others[index] == kNone) continue;
      const std::vector<Tensor>& tensors = builder_.graph().tensors;
      if (tensors[results[index]].type != tensors[others[index]].type) {
        throw InputError("its branches give {} and {}, so a shape depends on values; pad them to one shape",
                         to_string(tensors[results[index]].type), to_string(tensors[others[index]].type));
      }
      results[index] = pick({Slot{results[index]}}, {Slot{others[index]}});
    }
    name_results(block, results, scope);
  }

  /// Unrolls `scan`, whose operands are the carries, the tensors to step through and the rest. `map` is a
  /// scan without the first.
  void read_scan(Block block, bool has_carries, Scope& scope) {
    if (!has_carries) block.operands.insert(block.operands.begin(), std::vector<TensorId>{});
    const auto is_steppable = [&](TensorId id) {
      return id != kNone && builder_.graph().tensors[id].type.rank() > 0;
    };
    if (block.operands.size() != 3 || block.operands[1].empty() ||
        !std::ranges::all_of(block.operands[1], is_steppable))
      throw InputError("its arguments do not match its subgraph's");
    const int64_t steps = builder_.graph().tensors[block.operands[1][0]].type.shape[0];
    std::vector<TensorId> carries = block.operands[0];
    std::vector<Attribute::List> outputs;
    for (int64_t step = 0; step < steps; ++step) {
      std::vector<TensorId> operands = carries;
      for (const TensorId all : block.operands[1]) {
        operands.push_back(add_helper(
            block, "select", {{"self", {Slot{all}}}, {"dim", {int64_t{0}}}, {"index", {step}}}, scope));
      }
      operands.insert(operands.end(), block.operands[2].begin(), block.operands[2].end());
      const std::vector<TensorId> results =
          inline_graph(block.graphs[0], fmt::format("{}/{}", block.name, step), operands, scope.autograd);
      if (results.size() < carries.size()) throw InputError("its results do not match its subgraph's");
      std::copy_n(results.begin(), carries.size(), carries.begin());
      outputs.resize(results.size() - carries.size());
      for (size_t index = 0; index < outputs.size(); ++index)
        outputs[index].push_back(tensor_argument(results[carries.size() + index]));
    }
    for (const Attribute::List& parts : outputs)
      carries.push_back(parts[0].is_none() ? kNone
                                           : add_helper(block, "stack", {{"tensors", {parts}}}, scope));
    name_results(block, carries, scope);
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
    if (target == "higher_order.cond") {
      const Tagged predicate(node["inputs"].at(0)["arg"]);
      return read_cond(block_of(node, names, 2, scope), attribute_from(predicate.tag, predicate.value, scope),
                       scope);
    }
    if (target == "higher_order.scan" || target == "higher_order.map_impl")
      return read_scan(block_of(node, names, 1, scope), target == "higher_order.scan", scope);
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
    if (has_results) return add_node(std::move(spec), names, scope);
    if (!complex_.add_node(spec, false)) builder_.add_node(spec);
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
  ComplexPairs complex_{builder_};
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

bool is_complex_in_export(int64_t code) { return code >= 9 && code <= 11; }

DType dtype_from_export(int64_t code) {
  using enum DType;
  static const std::map<int64_t, DType> dtypes = {
      {1, uint8},   {2, int8},    {3, int16},    {4, int32},     {5, int64},          {6, float16},
      {7, float32}, {8, float64}, {12, boolean}, {13, bfloat16}, {29, float8_e4m3fn}, {30, float8_e5m2},
      {28, uint16}, {34, uint32}, {35, uint64},  {9, float16},   {10, float32},       {11, float64}};
  const auto found = dtypes.find(code);
  if (found == dtypes.end())
    throw InputError("dtype {} (a rare float8 or float4) is not supported; export the model in another",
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
