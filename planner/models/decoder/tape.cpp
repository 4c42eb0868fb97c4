#include "planner/models/decoder/tape.h"

#include <algorithm>

namespace dtplan::models {
namespace {

Attribute slot_of(Var tensor) { return tensor_argument(tensor.id); }

template <class Item, class Convert>
Attribute list_of(const std::vector<Item>& items, Convert&& convert) {
  Attribute::List list;
  for (const Item& item : items) list.push_back(convert(item));
  return {list};
}

/// "mul" of "mul.Tensor", and "backward" of "backward(aten.mul.Tensor)".
std::string stem_of(const std::string& op) { return op.substr(0, op.find_first_of(".(")); }

}  // namespace

Shape Var::shape() const { return tape->graph().tensors[id].type.shape; }
DType Var::dtype() const { return tape->graph().tensors[id].type.dtype; }

int64_t Var::size(int dim) const {
  const Shape& sizes = tape->graph().tensors[id].type.shape;
  return sizes[dim < 0 ? dim + count(sizes) : dim];
}

Arg::Arg(const char* name, Var tensor) : Argument{name, slot_of(tensor)} {}
Arg::Arg(const char* name, const std::vector<Var>& tensors) : Argument{name, list_of(tensors, slot_of)} {}
Arg::Arg(const char* name, const Shape& integers)
    : Argument{name, list_of(integers, [](int64_t integer) { return Attribute{integer}; })} {}
Arg::Arg(const char* name, DType dtype) : Argument{name, {std::string(to_string(dtype))}} {}

Var Tape::input(const std::string& name, const TensorType& type) {
  return {this, builder_.add_input(name, type, InputKind::input)};
}

Var Tape::parameter(const std::string& name, const TensorType& type) {
  const std::string path = module_ + "." + name;
  return {this, builder_.add_input(path, type, InputKind::parameter, path), is_recording_};
}

std::vector<Var> Tape::call(const std::string& op, const std::vector<Arg>& arguments, int results) {
  NodeSpec spec{op, {arguments.begin(), arguments.end()}, {}, module_, "", true};
  const std::string stem = stem_of(op);
  for (int index = 0; index < results; ++index)
    spec.results.push_back({fmt::format("{}_{}", stem, name_counts_[stem]++)});
  at_place([&] { return fmt::format("{} in {}", op, module_); }, [&] { builder_.add_node(spec); });
  std::vector<Var> made;
  for (const TensorId output : graph().nodes.back().outputs) made.push_back({this, output});
  return made;
}

Var Tape::with_gradient(Var result, std::vector<Var> operands, Rule rule) {
  if (!is_recording_ || std::ranges::none_of(operands, &Var::varies)) return result;
  result.varies = true;
  records_.push_back({result, std::move(operands), std::move(rule), module_});
  return result;
}

std::vector<Var> Tape::call_with_derived_gradient(const std::string& op, const std::vector<Arg>& arguments,
                                                  const std::vector<Var>& operands, int results) {
  std::vector<Var> made = call(op, arguments, results);
  const Node node = graph().nodes.back();
  made[0] = with_gradient(made[0], operands, [=, this](Var gradient, int operand) {
    std::vector<Var> gradients(made.size());
    gradients[0] = gradient;
    const int64_t slot = std::ranges::find(node.inputs, operands[operand].id) - node.inputs.begin();
    std::vector<Arg> all = arguments;
    all.insert(all.end(), {{"grad_outputs", gradients}, {"results", made}, {"of_inputs", Shape{slot}}});
    return call("backward(" + node.operation->name + ")", all);
  });
  return made;
}

std::map<TensorId, Var> Tape::gradients_of(Var loss) {
  is_recording_ = false;
  std::map<TensorId, Var> gradients = {{loss.id, call("ones_like", {{"self", loss}})}};
  std::ranges::reverse(records_);
  for (const Record& record : records_) {
    const auto reached = gradients.find(record.result.id);
    if (reached == gradients.end()) continue;
    module_ = record.module;
    for (int operand = count(record.operands) - 1; operand >= 0; --operand) {
      if (!record.operands[operand].varies) continue;
      const Var part = record.rule(reached->second, operand);
      const auto [total, is_first] = gradients.emplace(record.operands[operand].id, part);
      if (!is_first) total->second = call("add.Tensor", {{"self", total->second}, {"other", part}});
    }
  }
  return gradients;
}

Graph Tape::finish(Var result, const std::string& name) {
  const std::map<TensorId, Var> gradients = is_recording_ ? gradients_of(result) : std::map<TensorId, Var>();
  builder_.add_output({result.id, kNone, kNone, name});
  for (int index = 0; index < count(graph().inputs); ++index) {
    const GraphInput& input = graph().inputs[index];
    if (const auto gradient = gradients.find(input.tensor); gradient != gradients.end())
      builder_.add_output({gradient->second.id, index, kNone, input.path + ".grad"});
  }
  return builder_.finish();
}

}  // namespace dtplan::models
