#include "planner/ops/registry/forms.h"

#include <algorithm>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan {
namespace {

Signature only_parameters(const std::string& parameters) {
  return Signature::parse("extra(" + parameters + ")");
}

Signature with_more(Signature signature, const Signature& extra) {
  signature.parameters.insert(signature.parameters.end(), extra.parameters.begin(), extra.parameters.end());
  signature.parameter_text += ", " + extra.parameter_text;
  return signature;
}

/// `value` as the new contents of `target`.
Value stored_in(Value target, Value value) {
  require(!is_floating(value.dtype()) || is_floating(target.dtype()),
          "a {} result cannot be written to a tensor of {}", to_string(value.dtype()),
          to_string(target.dtype()));
  return cast(value, target.dtype());
}

/// The input under `view`, with `update` in the view's place.
Value put_back(Value view, Value update) {
  const Equation& equation = view.equation();
  if (equation.as<prim::Input>() != nullptr) return update;
  const std::vector<Value> values = Trace::values();
  const Value source = values[equation.operands.at(0)];
  if (const auto* transposed = equation.as<prim::Transpose>())
    return put_back(source, permute(update, inverse_order(transposed->order)));
  if (const auto* sliced = equation.as<prim::Slice>())
    return put_back(source, with_slice(source, sliced->dim, sliced->start, sliced->step, update));
  if (const auto* looked_up = equation.as<prim::Gather>()) {
    std::vector<Value> indices;
    for (size_t operand = 1; operand < equation.operands.size(); ++operand)
      indices.push_back(values[equation.operands[operand]]);
    return put_back(source, scatter(source, looked_up->addressing, indices, update));
  }
  require(source.elements() == view.elements(),
          "it writes to an expanded tensor, whose elements share storage; clone that first");
  return put_back(source, equation.as<prim::Bitcast>() != nullptr ? bitcast(update, source.dtype())
                                                                  : reshape(update, source.shape()));
}

Results backward(const Definition& base, const Call& call) {
  if (call.has("forward_node")) Trace::replay_draws_of(call.integer("forward_node"));
  const Call forward = call.as(base.signature);
  const std::vector<std::optional<Value>> given = call.optional_values("grad_outputs");
  std::vector<Value> inputs;
  for (const int64_t slot : call.integers("of_inputs")) inputs.push_back(call.input(slot));
  if (base.write_backward) return base.write_backward(forward, call.values("results"), given, inputs);

  const std::vector<Value> results = base.plain_body()(forward).values;
  require(given.size() == results.size(), "grad_outputs must have one entry for each of its {} results",
          results.size());
  std::vector<Value> outputs;
  std::vector<Value> cotangents;
  for (size_t index = 0; index < given.size(); ++index) {
    if (!given[index]) continue;
    outputs.push_back(results[index]);
    cotangents.push_back(*given[index]);
  }
  return pull_back(outputs, cotangents, inputs);
}

Results write_back(const Definition& base, const Call& call) {
  const Results views = base.write(call.as(base.signature));
  const Value view = views.values[wrap_dim(call.integer("result"), count(views.values))];
  require(view.type() == call["update"].type(), "the update must be {}", to_string(view.type()));
  return put_back(view, call["update"]);
}

}  // namespace

Definition in_place_form(const DefinitionPtr& base) {
  const BodyWriter write = [base](const Call& call) {
    Results results = base->write(call);
    const std::string& name = base->signature.parameters.at(0).name;
    const Value target = call[name];
    require(!target.is_literal() && results.values.size() == 1,
            "it has no in-place form for these arguments");
    results.values[0] = stored_in(target, results.values[0]);
    const bool reshapes = results.values[0].equation().as<prim::Reshape>() != nullptr ||
                          results.values[0].equation().as<prim::Transpose>() != nullptr;
    require(results.values[0].shape() == target.shape() || reshapes,
            "a result of shape {} cannot be written to shape {}", to_string(results.values[0].shape()),
            to_string(target.shape()));
    results.writes.push_back({target, 0});
    return results;
  };
  return {.signature = base->signature,
          .write = write,
          .write_backward = base->write_backward,
          .traits = {base->traits.kind}};
}

Definition out_form(const DefinitionPtr& base, const std::vector<std::string>& targets) {
  Signature signature = base->signature;
  for (const std::string& target : targets)
    signature = with_more(std::move(signature), only_parameters("Tensor " + target));
  const BodyWriter write = [base, targets](const Call& call) {
    Results results = base->write(call.as(base->signature));
    require(targets.size() <= results.values.size(), "it has only {} results to write",
            results.values.size());
    for (int index = 0; index < count(targets); ++index) {
      const Value target = call[targets[index]];
      require(!target.is_literal(), "argument '{}' must be a tensor", targets[index]);
      results.values[index] = copy(stored_in(target, results.values[index]));
      results.writes.push_back({target, index});
    }
    return results;
  };
  Definition form{
      .signature = std::move(signature), .write = write, .traits = {base->traits.kind, base->traits.form}};
  if (base->write_backward) {
    form.write_backward = [base](const Call& call, const auto&... rest) {
      return base->write_backward(call.as(base->signature), rest...);
    };
  }
  return form;
}

Definition WrappingForm::of(const DefinitionPtr& base) const {
  return {.signature = with_more(base->signature, added),
          .write = [base, body = write](const Call& call) { return body(*base, call); },
          .traits = {base->traits.form == OpForm::forward ? base->traits.kind : OpKind::other, form}};
}

const WrappingForm* wrapping_form(std::string_view op) {
  static const std::vector<WrappingForm> forms = {
      {"backward", OpForm::derived_backward,
       only_parameters("Tensor?[] grad_outputs, Tensor[] results=[], int[] of_inputs, int? forward_node"),
       backward},
      {"write_back", OpForm::write_back, only_parameters("Tensor update, int result"), write_back},
  };
  if (!op.ends_with(')')) return nullptr;
  const auto found = std::ranges::find(forms, op.substr(0, op.find('(')), &WrappingForm::name);
  return found == forms.end() ? nullptr : &*found;
}

}  // namespace dtplan
