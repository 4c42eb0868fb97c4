#include "planner/ops/aliases.h"

#include <algorithm>

namespace dtplan {
namespace {

/// The strides of a view's value, given those of its input; nothing where PyTorch would copy.
std::optional<Shape> strides_in(const Body& body, int value, const Shape& input_strides) {
  const Step& step = body.steps[value];
  if (step.operands.empty()) return input_strides;
  const std::optional<Shape> before = strides_in(body, step.operands[0], input_strides);
  if (!before) return std::nullopt;
  const Shape& source = body.steps[step.operands[0]].type.shape;
  if (step.as<prim::Reshape>() != nullptr) return reshaped_strides(source, *before, step.type.shape);
  Shape strides = *before;
  if (const auto* transposed = step.as<prim::Transpose>()) {
    for (size_t dim = 0; dim < strides.size(); ++dim) strides[dim] = (*before)[transposed->order[dim]];
  } else if (const auto* sliced = step.as<prim::Slice>()) {
    strides[sliced->dim] *= sliced->step;
  } else if (step.as<prim::Broadcast>() != nullptr) {
    for (size_t dim = 0; dim < strides.size(); ++dim) strides[dim] = source[dim] == 1 ? 0 : strides[dim];
    strides.insert(strides.begin(), step.type.shape.size() - source.size(), 0);
  } else if (step.as<prim::Gather>() != nullptr) {
    strides.assign(step.type.shape.size(), 0);  // Not known, and surely not contiguous.
  }
  return strides;
}

}  // namespace

void Aliases::grow() {
  for (TensorId tensor = count(entries_); tensor < count(graph_.tensors); ++tensor)
    entries_.push_back({tensor, tensor, kNone, tensor});
}

NodeSpec Aliases::view_again(TensorId object, TensorId source) const {
  const Node& view = graph_.nodes[graph_.tensors[object].producer];
  NodeSpec spec = spec_of(graph_, view);
  const TensorId earlier = view.viewed();
  for (Argument& argument : spec.arguments)
    for_each_slot(argument.value, [&](int& tensor) { tensor = tensor == earlier ? source : tensor; });
  return spec;
}

TensorId Aliases::current(TensorId named) {
  grow();
  const TensorId object = entries_[named].object;
  const int writes = entries_[entries_[object].owner].writes;
  if (entries_[object].writes != writes) {
    const int again = add_node_(view_again(object, current(entries_[object].viewed)));
    const TensorId first = graph_.nodes[graph_.tensors[object].producer].outputs[0];
    entries_[object].latest = graph_.nodes[again].outputs[object - first];
    entries_[object].writes = writes;
  }
  return entries_[object].latest;
}

void Aliases::write(TensorId object, TensorId contents) {
  if (const TensorId viewed = entries_[object].viewed; viewed != kNone) {
    NodeSpec spec = view_again(object, current(viewed));
    const TensorId first = graph_.nodes[graph_.tensors[object].producer].outputs[0];
    spec.op = "write_back(" + spec.op + ")";
    spec.arguments.insert(spec.arguments.end(),
                          {{"update", {Slot{contents}}}, {"result", {int64_t{object - first}}}});
    spec.results = {{graph_.tensors[viewed].name}};
    const int added = add_node_(std::move(spec));
    write(entries_[viewed].object, graph_.nodes[added].outputs[0]);
    entries_[object].writes = entries_[entries_[object].owner].writes;
  } else {
    ++entries_[object].writes;
  }
  grow();
  entries_[object].latest = contents;
  entries_[contents].object = object;
}

void Aliases::record(int node, const std::vector<TensorId>& named) {
  grow();
  const std::shared_ptr<const Operation> operation = graph_.nodes[node].operation;
  const std::vector<TensorId> outputs = graph_.nodes[node].outputs;  // Copies, since a write adds nodes.
  const Body& body = operation->body;
  const bool is_view = operation->aliases_input;
  for (size_t result = 0; is_view && result < outputs.size(); ++result) {
    const TensorId viewed = entries_[named[body.first_read_slot()]].object;
    const Entry& source = entries_[viewed];
    const Shape& shape = graph_.tensors[outputs[result]].type.shape;
    const std::optional<Shape> strides = strides_in(
        body, body.results[result],
        source.strides.empty() ? strides_of(graph_.tensors[source.latest].type.shape) : source.strides);
    // PyTorch copies in both these cases, so the result has storage of its own.
    if (!strides || (!source.strides.empty() && operation->name.starts_with("aten.contiguous."))) continue;
    entries_[outputs[result]] = {outputs[result],
                                 outputs[result],
                                 viewed,
                                 source.owner,
                                 entries_[source.owner].writes,
                                 is_contiguous(shape, *strides) ? Shape{} : *strides};
  }
  for (const Operation::Write& written : operation->writes) {
    const TensorId target = named[written.slot];
    const TensorId contents = outputs[written.result];
    if (is_view || graph_.tensors[contents].type != graph_.tensors[current(target)].type) {
      entries_[target].object = contents;  // It takes a new shape, and no values under other views change.
    } else {
      write(entries_[target].object, contents);
    }
  }
}

}  // namespace dtplan
