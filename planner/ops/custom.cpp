#include "planner/ops/custom.h"

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/ops/graph_builder.h"
#include "planner/ops/tracing/einsum.h"
#include "planner/ops/tracing/elementwise.h"

namespace dtplan {
namespace {

using Scope = std::map<std::string, Value>;

Value look_up(const Scope& scope, const std::string& name) {
  const auto found = scope.find(name);
  require(found != scope.end(), "its body uses '{}', which nothing defines", name);
  return found->second;
}

void substitute(Attribute& attribute, const Call& call) {
  if (auto* items = std::get_if<Attribute::List>(&attribute.value)) {
    for (Attribute& item : *items) substitute(item, call);
  } else if (const auto* text = attribute.as<std::string>(); text != nullptr && text->starts_with('$')) {
    require(call.signature().find(text->substr(1)) != nullptr,
            "its body uses {}, which is not one of its attrs", *text);
    attribute = call.attribute(text->substr(1));
    require(!attribute.holds_tensor(), "its body uses a tensor as an attr; name the tensor in \"inputs\"");
  }
}

/// Bodies are inlined by recursion, and this bounds its depth.
class NestingGuard {
 public:
  NestingGuard() {
    require(depth() < limits::kCustomNesting,
            "custom operators nest deeper than {} levels, the limit; flatten their bodies",
            limits::kCustomNesting);
    ++depth();
  }
  ~NestingGuard() { --depth(); }
  NestingGuard(const NestingGuard&) = delete;
  NestingGuard& operator=(const NestingGuard&) = delete;

 private:
  static int& depth() {
    thread_local int levels = 0;
    return levels;
  }
};

void run_ops(const OpList& list, const Registry& known, const Call& call, Scope& scope) {
  const NestingGuard guard;
  for (OpList::Op op : list.ops) {
    // Operators that each call the one before twice would otherwise double the body with every level.
    require(Trace::count_inlined_op() <= limits::kInlinedEquations,
            "its body has more than {} steps, the limit, once the operators that it calls are inlined; make "
            "it several ops of the graph",
            limits::kInlinedEquations);
    for (Argument& argument : op.arguments) substitute(argument.value, call);
    const DefinitionPtr definition = known.resolve(op.op, op.arguments).definition;
    require(definition != nullptr, "its body uses the unknown operator {}", op.op);
    // A rule's terms and a backward body's gradients go by the signature's order, not the call's.
    std::vector<Argument> arguments = normal_arguments(op.arguments, definition->signature);
    std::vector<Value> operands;
    for (Argument& argument : arguments) {
      for_each_slot(argument.value, [&](int& index) {
        operands.push_back(look_up(scope, list.names[index]));
        index = count(operands) - 1;
      });
    }
    const Results made = definition->plain_body()(Call(definition->signature, arguments, operands));
    require(made.values.size() == op.results.size() && made.writes.empty(),
            "in its body, {} must name its {} results and write to nothing", op.op, made.values.size());
    for (size_t index = 0; index < op.results.size(); ++index)
      scope.insert_or_assign(op.results[index], made.values[index]);
  }
}

Scope forward_scope(const CustomOperator& op, const Registry& known, const Call& call) {
  Scope scope;
  for (const Parameter& parameter : call.signature().parameters) {
    if (parameter.type == Parameter::tensor && !parameter.is_list && call.has(parameter.name))
      scope.emplace(parameter.name, call[parameter.name]);
  }
  if (op.forward) run_ops(*op.forward, known, call, scope);
  return scope;
}

/// The terms of a rule: the inputs', then the results'.
std::pair<std::vector<std::string_view>, std::vector<std::string_view>> terms_of(std::string_view rule) {
  const size_t arrow = rule.find("->");
  require(arrow != std::string_view::npos, "rule '{}' needs an arrow, as in mk,kn->mn", rule);
  std::pair terms(split(rule.substr(0, arrow), ','), split(rule.substr(arrow + 2), ','));
  if (terms.first.empty()) terms.first.emplace_back();
  if (terms.second.empty()) terms.second.emplace_back();
  return terms;
}

/// A rule is stricter than an einsum, where a repeated letter takes a diagonal.
Labels labels_of(std::string_view term, int ellipsis_dims) {
  std::string letters(term);
  if (const size_t dots = letters.find("..."); dots != std::string::npos) letters.erase(dots, 3);
  const bool are_distinct =
      std::ranges::all_of(letters, [&](char letter) { return std::ranges::count(letters, letter) == 1; });
  require(are_distinct && letter_count(letters) == count(letters),
          "'{}' in its rule may hold only distinct letters and one '...'", term);
  return parse_labels(term, ellipsis_dims);
}

/// Fills in the kernel's labels and sizes, and returns the results' shapes.
std::vector<Shape> bind_rule(const CustomOperator& op, const std::vector<Value>& inputs,
                             prim::CustomKernel& kernel) {
  const auto [input_terms, result_terms] = terms_of(op.rule);
  require(input_terms.size() == inputs.size(), "rule '{}' is for {} tensors, not {}", op.rule,
          input_terms.size(), inputs.size());
  int ellipsis_dims = 0;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const int spare = std::max(0, inputs[index].rank() - letter_count(input_terms[index]));
    const std::vector<int>& labels = kernel.inputs.emplace_back(labels_of(input_terms[index], spare));
    require(count(labels) == inputs[index].rank(), "shape {} does not have the dims '{}'",
            to_string(inputs[index].shape()), input_terms[index]);
    ellipsis_dims = std::max(ellipsis_dims, spare);
    for (int dim = 0; dim < count(labels); ++dim) {
      int64_t& size = kernel.sizes.try_emplace(labels[dim], 1).first->second;
      size = broadcast_shapes({size}, {inputs[index].size(dim)})[0];
    }
  }
  std::vector<Shape> shapes;
  for (const std::string_view term : result_terms) {
    Shape& shape = shapes.emplace_back();
    for (const int label : kernel.results.emplace_back(labels_of(term, ellipsis_dims)))
      shape.push_back(kernel.sizes.contains(label) ? kernel.sizes[label] : -1);
  }
  for (const char letter : op.whole) kernel.sizes.erase(letter);
  return shapes;
}

struct OwnArguments {
  std::vector<Value> inputs;
  std::vector<Argument> arguments;
};

/// The tensors that the call's own signature names, and its arguments renumbered to point at them.
/// A derived form, such as out=, passes more tensors than the rule has terms.
OwnArguments own_arguments(const Call& call) {
  OwnArguments own;
  for (const Argument& argument : call.arguments()) {
    if (call.signature().find(argument.name) == nullptr) continue;
    for_each_slot(own.arguments.emplace_back(argument).value, [&](int& slot) {
      own.inputs.push_back(call.inputs()[slot]);
      slot = count(own.inputs) - 1;
    });
  }
  return own;
}

/// The operator as equations that are sharded by its own rule, and that each rank runs `body` for on its
/// shards.
Results apply_rule(const CustomOperator& op, const Signature& signature, const BodyWriter& body,
                   const Call& call) {
  const OwnArguments own = own_arguments(call);
  const std::vector<Value>& inputs = own.inputs;
  auto kernel = std::make_shared<prim::CustomKernel>();
  const std::vector<Shape> shapes = bind_rule(op, inputs, *kernel);
  kernel->reduction = op.reduction;
  kernel->flops = op.flops;
  for (const std::vector<std::string>& names : op.linear) {
    std::vector<bool>& set = kernel->linear.emplace_back(inputs.size());
    for (const std::string& name : names) {
      require(signature.find(name) != nullptr, "\"linear\" names '{}', which is not one of its inputs", name);
      for (size_t slot = 0; slot < inputs.size() && call.has(name); ++slot)
        set[slot] = set[slot] || inputs[slot].id() == call[name].id();
    }
  }
  std::vector<TensorType> types;
  for (const Shape& shape : shapes) types.push_back({shape, result_type(inputs)});
  if (body) {
    kernel->body_for = [body, signature, arguments = own.arguments](const std::vector<TensorType>& local) {
      Trace trace(local);
      return trace.finish(body(Call(signature, arguments, trace.inputs())).values);
    };
    const std::vector<Value> made = body(call).values;
    require(made.size() == shapes.size(), "its rule has {} results, but its body has {}", shapes.size(),
            made.size());
    for (size_t index = 0; index < made.size(); ++index) {
      require(std::ranges::equal(shapes[index], made[index].shape(),
                                 [](int64_t ruled, int64_t size) { return ruled == -1 || ruled == size; }),
              "its rule gives shape {}, but its body gives {}", to_string(shapes[index]),
              to_string(made[index].shape()));
      types[index] = made[index].type();
    }
  }
  std::vector<Value> results;
  for (int index = 0; index < count(types); ++index) {
    require(std::ranges::count(types[index].shape, -1) == 0,
            "a result of rule '{}' has a letter that no input has; add a forward body", op.rule);
    results.push_back(Value::emit(prim::Custom{kernel, index}, inputs, types[index]));
  }
  return results;
}

BodyWriter forward_writer(const CustomOperator& op, const std::shared_ptr<const Registry>& known) {
  return [op, known](const Call& call) {
    const Scope scope = forward_scope(op, *known, call);
    std::vector<Value> results;
    for (const std::string& result : op.forward->results) results.push_back(look_up(scope, result));
    return results;
  };
}

BackwardWriter backward_writer(const CustomOperator& op, const std::shared_ptr<const Registry>& known) {
  return [op, known](const Call& call, const std::vector<Value>& results,
                     const std::vector<std::optional<Value>>& gradients, const std::vector<Value>& wanted) {
    Scope scope = forward_scope(op, *known, call);
    for (size_t index = 0; index < std::min(results.size(), gradients.size()); ++index) {
      const std::string name = op.forward && index < op.forward->results.size()
                                   ? op.forward->results[index]
                                   : fmt::format("result{}", index);
      // Results are saved, where the body's other tensors are computed again.
      scope.insert_or_assign(name, results[index]);
      scope.insert_or_assign(
          "grad_" + name, gradients[index].value_or(full(results[index].shape(), 0, results[index].dtype())));
    }
    run_ops(*op.backward, *known, call, scope);
    std::vector<Value> made;
    const std::vector<Value> inputs = own_arguments(call).inputs;
    for (const Value& input : wanted) {
      const auto position = std::ranges::find(inputs, input.id(), &Value::id) - inputs.begin();
      const bool is_read = position < count(inputs);  // An out= tensor is only written.
      require(!is_read || position < count(op.backward->results),
              "its backward body must give a gradient, or null, for each input");
      const std::string name = is_read ? op.backward->results[position] : "";
      made.push_back(name.empty() ? full(input.shape(), 0, input.dtype())
                                  : cast(look_up(scope, name), input.dtype()));
      require(made.back().shape() == input.shape(), "gradient '{}' has shape {}, not {}", name,
              to_string(made.back().shape()), to_string(input.shape()));
    }
    return made;
  };
}

Parameter attribute_parameter(const Argument& attribute) {
  const auto* items = attribute.value.as<Attribute::List>();
  const Attribute& sample = items != nullptr && !items->empty() ? items->front() : attribute.value;
  return {attribute.name, sample.as<std::string>() != nullptr ? Parameter::text : Parameter::number,
          items != nullptr, attribute.value.is_none(), attribute.value};
}

Signature declared_signature(const CustomOperator& op, const OperatorName& name) {
  Signature signature{name.base,
                      {name.overload.empty() ? "default" : name.overload},
                      {},
                      "Tensor " + join(op.inputs, ", Tensor ")};
  for (const std::string& input : op.inputs)
    signature.parameters.push_back({input, Parameter::tensor, false, false, std::nullopt});
  for (const Argument& attribute : op.attributes) {
    signature.parameters.push_back(attribute_parameter(attribute));
    signature.parameter_text += fmt::format(", {}={}", attribute.name, to_string(attribute.value));
  }
  return signature;
}

/// Sizes that differ from letter to letter, and that two and three ranks do not all divide.
std::vector<Shape> example_for(const CustomOperator& op) {
  if (!op.example.empty() || op.rule.empty()) return op.example;
  std::vector<Shape> shapes;
  std::map<int, int64_t> sizes;
  for (const std::string_view term : terms_of(op.rule).first) {
    Shape& shape = shapes.emplace_back();
    for (const int label : labels_of(term, 2))
      shape.push_back(sizes.try_emplace(label, 4 + sizes.size()).first->second);
  }
  return shapes;
}

}  // namespace

std::shared_ptr<const Registry> with_custom_operator(const std::shared_ptr<const Registry>& known,
                                                     const CustomOperator& op) {
  const OperatorName name = known->parse_name(op.name);
  require(!op.rule.empty() || op.forward, "give it a \"rule\", a \"forward\" body, or both");
  std::vector<Definition> definitions;
  if (op.inputs.empty()) {
    for (const DefinitionPtr& overridden : known->definitions(name.base)) definitions.push_back(*overridden);
    require(!definitions.empty(), "{} is not a known operator, so it needs \"inputs\"", name.base);
  } else {
    definitions.push_back({declared_signature(op, name), nullptr});
  }

  auto registry = std::make_shared<Registry>(known);
  for (Definition& definition : definitions) {
    if (op.inputs.empty() && !name.overload.empty() &&
        std::ranges::count(definition.signature.overloads, name.overload) == 0) {
      registry->define(std::move(definition));
      continue;
    }
    const BodyWriter body = op.forward ? forward_writer(op, known) : definition.plain_body();
    definition.write = definition.write_inline = body;
    if (!op.rule.empty())
      definition.write = [op, signature = definition.signature, body](const Call& call) {
        return apply_rule(op, signature, body, call);
      };
    if (op.backward) definition.write_backward = backward_writer(op, known);
    definition.can_run = body != nullptr;
    definition.example = example_for(op);
    registry->define(std::move(definition));
  }
  return registry;
}

}  // namespace dtplan
