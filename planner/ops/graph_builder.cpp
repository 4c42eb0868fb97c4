#include "planner/ops/graph_builder.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "planner/base/limits.h"
#include "planner/ops/registry/operator_names.h"
#include "planner/ops/registry/registry.h"
#include "planner/ops/tracing/elementwise.h"

namespace dtplan {
namespace {

void set_argument(NodeSpec& spec, const std::string& name, Attribute value) {
  std::erase_if(spec.arguments, [&](const Argument& argument) { return argument.name == name; });
  spec.arguments.push_back({name, std::move(value)});
}

TensorId add_permutation(GraphBuilder& builder, TensorId tensor, const Dims& order, const NodeSpec& reader) {
  Attribute::List dims;
  for (const int64_t dim : order) dims.push_back({dim});
  const std::string name = builder.fresh_name(builder.graph().tensors[tensor].name);
  builder.add_node({"aten.permute.default",
                    {{"self", tensor_argument(tensor)}, {"dims", {dims}}},
                    {{name}},
                    reader.module});
  return builder.graph().find(name);
}

/// The body of `as_strided` takes a contiguous input that starts its storage. This changes a call's arguments
/// so that it gets one: the input if that holds all that is read, or else the tensor that owns the storage,
/// with its dims permuted into the order in which they lie.
void point_at_storage(GraphBuilder& builder, const Signature& signature, NodeSpec& spec) {
  const Call call(signature, spec.arguments, {});
  const auto* self = call.attribute("self").as<Slot>();
  if (self == nullptr) return;
  const Aliases::Storage storage = builder.storage_of(self->index);
  const TensorType view = builder.graph().tensors[builder.original(self->index)].type;
  const Shape sizes = call.integers("size");
  check_shape(sizes);
  if (element_count(sizes) == 0) return;
  const int64_t first = call.integer_or("storage_offset", storage.view.offset);
  const int64_t last = last_position(sizes, {call.integers("stride"), first});
  const auto holds_all = [&](const Shape& shape, const Strided& layout) {
    return first >= layout.offset && last - layout.offset < element_count(shape);
  };
  if (is_contiguous(view.shape, storage.view.strides) && holds_all(view.shape, storage.view)) {
    if (call.has("storage_offset")) set_argument(spec, "storage_offset", {first - storage.view.offset});
    return;
  }

  const Tensor owner = builder.graph().tensors[storage.owner];
  require(holds_all(owner.type.shape, storage.whole),
          "it reaches past the {} elements of '{}', whose storage it reads; check its size and stride",
          element_count(owner.type.shape), owner.name);
  const Dims order = storage_order(storage.whole.strides);
  require(is_dense(owner.type.shape, storage.whole.strides) && owner.type.dtype == view.dtype,
          "it reads the storage of '{}', which has gaps or another dtype; call contiguous() or clone() first",
          owner.name);
  require(!spec.op.starts_with("aten.as_strided_.") && builder.original(storage.owner) == storage.owner,
          "it reads the storage of '{}', whose strides are changed in place; use views, as t() for t_()",
          owner.name);
  const bool is_in_order = is_contiguous(owner.type.shape, storage.whole.strides);
  set_argument(
      spec, "self",
      tensor_argument(is_in_order ? storage.owner : add_permutation(builder, storage.owner, order, spec)));
  set_argument(spec, "storage_offset", {first - storage.whole.offset});
  if (storage.stops_gradients) spec.autograd = Autograd::no_grad;
}

/// What list ops call arguments that their element ops name otherwise, in the order of the parameters.
constexpr std::array<std::string_view, 5> kListArguments = {"tensors1", "other", "scalar", "scalars",
                                                            "weights"};

/// Renames the list op's arguments to the element op's: each that the latter lacks is its next unfilled one.
void rename_arguments(std::vector<Argument>& arguments, const Signature& signature) {
  for (const std::string_view name : kListArguments) {
    const auto argument = std::ranges::find(arguments, name, &Argument::name);
    if (argument == arguments.end() || signature.find(name) != nullptr) continue;
    const auto unfilled = std::ranges::find_if(signature.parameters, [&](const Parameter& parameter) {
      return std::ranges::count(arguments, parameter.name, &Argument::name) == 0;
    });
    if (unfilled != signature.parameters.end()) argument->name = unfilled->name;
  }
}

Attribute element_of(GraphBuilder& builder, const Argument& argument, int index, int length) {
  if (const auto* items = argument.value.as<Attribute::List>()) {
    require(items->empty() || count(*items) == length, "list '{}' has {} entries, not {}", argument.name,
            items->size(), length);
    return items->empty() ? Attribute{} : (*items)[index];
  }
  if (argument.name != "scalars" || argument.value.as<Slot>() == nullptr) return argument.value;
  const std::string name = builder.fresh_name("scalar");
  builder.add_node({"aten.select.int",
                    {{"self", argument.value}, {"dim", {int64_t{0}}}, {"index", {int64_t{index}}}},
                    {{name}}});
  return {Slot{builder.graph().find(name)}};
}

/// If `spec` is a _foreach_ or fused optimizer op, adds one op for each element of its lists and returns
/// true. Each element can then have a placement of its own.
bool add_list_op(GraphBuilder& builder, const NodeSpec& spec) {
  if (!is_list_form(spec.op)) return false;
  const Registry& registry = builder.registry();
  const std::string base = element_operator(registry.parse_name(spec.op).base);
  const auto list = std::ranges::find_if(spec.arguments, [](const Argument& argument) {
    return argument.value.as<Attribute::List>() != nullptr && argument.value.holds_tensor();
  });
  const std::vector<DefinitionPtr> definitions = registry.definitions_behind(base);
  if (list == spec.arguments.end() || definitions.empty()) return false;

  const int length = count(*list->value.as<Attribute::List>());
  // The results are one list after another, and then those that the elements share.
  const int shared = definitions.front()->shared_results;
  const int lists = spec.results.empty() ? 0 : (count(spec.results) - shared) / length;
  require(spec.results.empty() || lists * length + shared == count(spec.results),
          "{} results are named for lists of {}", spec.results.size(), length);
  for (int index = 0; index < length; ++index) {
    NodeSpec element{base, {}, {}, spec.module};
    element.autograd = spec.autograd;
    for (const Argument& argument : spec.arguments)
      element.arguments.push_back({argument.name, element_of(builder, argument, index, length)});
    rename_arguments(element.arguments, definitions.front()->signature);
    for (int result = 0; result < lists; ++result)
      element.results.push_back(spec.results[result * length + index]);
    if (lists > 0 && index + 1 == length)
      element.results.insert(element.results.end(), spec.results.end() - shared, spec.results.end());
    builder.add_node(element);
  }
  return true;
}

void append_type(std::string& key, const TensorType& type) {
  key += static_cast<char>(type.dtype);
  key += static_cast<char>(type.rank());
  for (const int64_t size : type.shape) key.append(reinterpret_cast<const char*>(&size), sizeof size);
}

/// A file may give a result another dtype than the inferred one: PyTorch's devices differ in that.
bool conform(Results& made, const std::vector<ResultSpec>& specs) {
  std::vector<Value>& results = made.values;
  bool has_names = specs.size() <= results.size();
  for (int index = count(specs); index < count(results); ++index)
    has_names = has_names && std::ranges::count(made.writes, index, &Results::Write::result) > 0;
  if (!has_names) {
    throw InputError("it has {} results, but {} are named; name each once", results.size(), specs.size());
  }
  bool changed = false;
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::optional<TensorType>& declared = specs[i].type;
    if (!declared || *declared == results[i].type()) continue;
    // Workspaces and saved generator states have shapes that differ from device to device.
    if (declared->shape != results[i].shape() && results[i].elements() == 0)
      results[i] = full(declared->shape, 0, declared->dtype);
    if (declared->shape != results[i].shape()) {
      throw InputError("result '{}' has shape {}, not the {} that is declared", specs[i].name,
                       to_string(results[i].shape()), to_string(declared->shape));
    }
    results[i] = cast(results[i], declared->dtype);
    changed = true;
  }
  return changed;
}

/// What an operator with no definition writes, by PyTorch's naming: NAME_ its first tensors, and an out= form
/// its last ones, one for each result.
std::vector<Operation::Write> writes_by_name(const OperatorName& name, const Operation& operation) {
  const Body& body = operation.body;
  const int results = count(body.results);
  const bool is_in_place = !without_in_place(name.base).empty();
  const bool has_targets = name.overload.ends_with("out") ||
                           std::ranges::count(operation.arguments, out_arguments(name.base, name.overload)[0],
                                              &Argument::name) > 0;
  std::vector<Operation::Write> writes;
  if ((!is_in_place && !has_targets) || results > body.input_count()) return writes;
  for (int result = 0; result < results; ++result) {
    const int slot = result + (is_in_place ? 0 : body.input_count() - results);
    if (!is_in_place || body.equations[slot].type == body.result_type(result))
      writes.push_back({slot, result});
  }
  return writes;
}

}  // namespace

std::vector<Argument> normal_arguments(const std::vector<Argument>& given, const Signature& signature) {
  std::vector<Argument> arguments;
  for (const Parameter& parameter : signature.parameters) {
    const auto found = std::ranges::find(given, parameter.name, &Argument::name);
    if (found != given.end()) arguments.push_back(*found);
  }
  return arguments;
}

GraphBuilder::GraphBuilder(std::shared_ptr<const Registry> registry, Graph start)
    : registry_(std::move(registry)), graph_(std::move(start)), aliases_(graph_, [this](NodeSpec spec) {
        for (ResultSpec& result : spec.results) result.name = fresh_name(result.name);
        add_node(spec);
        return count(graph_.nodes) - 1;
      }) {}

std::string GraphBuilder::fresh_name(const std::string& stem) {
  while (true) {
    std::string name = fmt::format("{}#{}", stem.substr(0, stem.find('#')), ++fresh_names_);
    if (!graph_.by_name.contains(name)) return name;
  }
}

void GraphBuilder::check_new_name(const std::string& name) const {
  if (name.empty()) throw InputError("a tensor's name is empty; give it one");
  if (graph_.by_name.contains(name)) throw InputError("two tensors are named '{}'; rename one", name);
}

TensorId GraphBuilder::add_tensor(const std::string& name, const TensorType& type, int producer) {
  graph_.by_name.emplace(name, count(graph_.tensors));
  graph_.tensors.push_back({name, type, producer});
  return count(graph_.tensors) - 1;
}

TensorId GraphBuilder::add_input(const std::string& name, const TensorType& type, InputKind kind,
                                 std::string path, bool requires_grad) {
  check_new_name(name);
  check_shape(type.shape);
  graph_.inputs.push_back({add_tensor(name, type, kNone), kind, std::move(path), requires_grad});
  return graph_.inputs.back().tensor;
}

Operation GraphBuilder::trace(const NodeSpec& spec, const Resolution& resolution,
                              std::vector<Argument> arguments, const std::vector<TensorId>& inputs) const {
  Operation operation{resolution.name, std::move(arguments), {}, spec.fallback_reason};
  std::vector<TensorType> types;
  types.reserve(inputs.size());
  for (const TensorId input : inputs) types.push_back(graph_.tensors[input].type);
  Trace tracing(types);
  std::vector<Value> results;
  if (resolution.definition != nullptr) {
    const Definition& definition = *resolution.definition;
    Results made = definition.write(Call(definition.signature, operation.arguments, tracing.inputs()));
    operation.declares_results = conform(made, spec.results);
    for (const Results::Write& write : made.writes) {
      require(!write.target.is_literal(), "an argument that it writes to is a number; give it a tensor");
      operation.writes.push_back({write.target.id(), write.result});
    }
    operation.aliases_input = made.aliases_input;
    operation.traits = definition.traits;
    results = std::move(made.values);
  } else {
    if (operation.fallback_reason.empty()) operation.fallback_reason = "no rule is known for it";
    operation.declares_results = true;
    for (const ResultSpec& result : spec.results) {
      if (!result.type) {
        const std::string hint = operator_hint(*registry_, resolution.name);
        throw InputError(
            R"(unknown operator{} To plan it replicated, write each result as {{"name", "shape", "dtype"}})",
            hint.empty() ? "." : hint);
      }
      results.push_back(Value::emit(prim::Opaque{}, tracing.inputs(), *result.type));
    }
  }
  operation.body = tracing.finish(results);
  if (resolution.definition == nullptr)
    operation.writes = writes_by_name(registry_->parse_name(resolution.name), operation);
  const bool reads_tensor = operation.body.first_read_slot() >= 0;  // A number may stand in a tensor's place.
  operation.aliases_input = (operation.aliases_input && reads_tensor) || operation.body.is_view();
  return operation;
}

void GraphBuilder::add_node(const NodeSpec& spec) {
  if (!spec.is_pure && spec.fallback_reason.empty() && add_list_op(*this, spec)) return;
  if (count(graph_.nodes) >= limits::kOps)
    throw InputError("the graph has more than {} ops, the limit; plan fewer layers", limits::kOps);
  require(count(spec.results) <= limits::kOpResults,
          "it has more than {} results, the limit; split in two steps", limits::kOpResults);
  std::unordered_set<std::string_view> names;
  for (const ResultSpec& result : spec.results) {
    check_new_name(result.name);
    if (spec.results.size() > 1 && !names.insert(result.name).second) {
      throw InputError("two results are named '{}'; rename one", result.name);
    }
  }
  const Resolution resolution = spec.fallback_reason.empty() ? registry_->resolve(spec.op, spec.arguments)
                                                             : Resolution{spec.op, nullptr};
  if (spec.is_pure) return add_resolved(spec, resolution);
  require(resolution.definition || !spec.results.empty() || only_checks(resolution.name) ||
              std::ranges::none_of(spec.arguments, &Attribute::holds_tensor, &Argument::value),
          "it returns no tensor, so it must write to one, and no rule says how; use a form that returns its "
          "results, or call run_decompositions() on the export");
  if (!resolution.definition || resolution.definition->traits.kind != OpKind::as_strided ||
      resolution.definition->traits.is_derived())
    return add_resolved(spec, resolution);
  NodeSpec direct = spec;
  direct.op = resolution.name;
  point_at_storage(*this, resolution.definition->signature, direct);
  add_resolved(direct, resolution);
}

void GraphBuilder::add_resolved(const NodeSpec& spec, const Resolution& resolution) {
  std::vector<Argument> arguments = resolution.definition
                                        ? normal_arguments(spec.arguments, resolution.definition->signature)
                                        : spec.arguments;
  Node node{nullptr, {}, {}, spec.module, Phase::forward, spec.autograd};
  std::string key = resolution.name + '\n' + spec.fallback_reason;
  std::vector<TensorId> named;
  for (Argument& argument : arguments) {
    for_each_slot(argument.value, [&](int& slot) {
      named.push_back(slot);
      node.inputs.push_back(spec.is_pure ? slot : aliases_.current(slot));
      slot = count(named) - 1;
    });
    key.append("\n").append(argument.name).append("=").append(to_string(argument.value));
  }
  for (const TensorId input : node.inputs) append_type(key, graph_.tensors[input].type);
  for (const ResultSpec& result : spec.results) {
    key += '\n';
    if (result.type) append_type(key, *result.type);
  }

  auto found = operations_.find(key);
  if (found == operations_.end()) {
    auto operation =
        std::make_shared<const Operation>(trace(spec, resolution, std::move(arguments), node.inputs));
    found = operations_.emplace(std::move(key), std::move(operation)).first;
  }
  node.operation = found->second;
  for (int index = 0; index < count(node.body().results); ++index) {
    const std::string name = index < count(spec.results) ? spec.results[index].name : fresh_name("written");
    node.outputs.push_back(add_tensor(name, node.body().result_type(index), count(graph_.nodes)));
  }
  graph_.nodes.push_back(std::move(node));
  if (spec.is_pure) return;
  const int index = count(graph_.nodes) - 1;
  aliases_.record(index, named);
  // An op that hands its argument back does not reach autograd, whatever the mode.
  Node& added = graph_.nodes[index];
  if (added.autograd != Autograd::tracked && added.operation->traits.may_return_self &&
      added.body().results == std::vector{0} && storage_of(added.outputs[0]).owner != added.outputs[0])
    added.autograd = Autograd::tracked;
}

void GraphBuilder::add_output(GraphOutput output) {
  if (output.name.empty()) output.name = graph_.tensors[output.tensor].name;
  const TensorId tensor = output.tensor = aliases_.current(output.tensor);
  // Inputs have the first ids.
  if (original(tensor) != tensor && original(tensor) < count(graph_.inputs))
    output.updates = original(tensor);

  if (output.placed_like() != kNone) {
    const Tensor& gradient = graph_.tensors[tensor];
    const Tensor& parameter = graph_.tensors[graph_.inputs[output.placed_like()].tensor];
    if (gradient.type.shape != parameter.type.shape) {
      throw InputError(
          "'{}' has shape {}, so it cannot be a gradient or an update of '{}', which has shape {}",
          gradient.name, to_string(gradient.type.shape), parameter.name, to_string(parameter.type.shape));
    }
  }
  graph_.outputs.push_back(std::move(output));
}

}  // namespace dtplan
