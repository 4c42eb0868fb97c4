#include "planner/ops/aliases.h"

#include <algorithm>

namespace dtplan {
namespace {

bool is_elementwise(const Body& body) {
  return std::ranges::all_of(body.equations, [](const Equation& equation) {
    return equation.as<prim::Input>() != nullptr || equation.as<prim::Constant>() != nullptr ||
           equation.as<prim::Map>() != nullptr || equation.as<prim::Cast>() != nullptr;
  });
}

bool stops_gradients(const Node& view) {
  return view.autograd == Autograd::no_grad || view.is(OpKind::detach);
}

}  // namespace

void Aliases::grow() {
  for (TensorId tensor = count(entries_); tensor < count(graph_.tensors); ++tensor)
    entries_.push_back({tensor, tensor, kNone, tensor});
}

Strided Aliases::layout_of(TensorId object) const {
  const Strided& layout = entries_[object].layout;
  return layout.strides.empty() ? Strided{strides_of(graph_.tensors[object].type.shape), layout.offset}
                                : layout;
}

void Aliases::store_layout(TensorId object, Strided layout) {
  const Shape& shape = graph_.tensors[object].type.shape;
  if (is_contiguous(shape, layout.strides) || element_count(shape) == 0) layout.strides = {};
  entries_[object].layout = std::move(layout);
}

void Aliases::declare_layout(TensorId tensor, Strided layout) {
  grow();
  last_position(graph_.tensors[tensor].type.shape, layout);
  if (entries_[tensor].object == tensor && entries_[tensor].owner == tensor)
    store_layout(tensor, std::move(layout));
}

Aliases::Storage Aliases::storage_of(TensorId named) {
  grow();
  const TensorId object = entries_[named].object;
  Storage storage{entries_[object].owner, layout_of(entries_[object].owner), layout_of(object)};
  for (TensorId view = object; entries_[view].viewed != kNone; view = entries_[view].viewed)
    storage.stops_gradients |= stops_gradients(graph_.nodes[graph_.tensors[view].producer]);
  return storage;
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
  return refreshed(entries_[named].object);
}

TensorId Aliases::refreshed(TensorId object) {
  const int writes = entries_[entries_[object].owner].writes;
  std::vector<TensorId> stale;
  for (TensorId view = object; entries_[view].writes != writes; view = entries_[view].viewed)
    stale.push_back(view);
  std::ranges::reverse(stale);
  for (const TensorId view : stale) {
    const int again = add_node_(view_again(view, entries_[entries_[view].viewed].latest));
    const TensorId first = graph_.nodes[graph_.tensors[view].producer].outputs[0];
    entries_[view].latest = graph_.nodes[again].outputs[view - first];
    entries_[view].writes = writes;
  }
  return entries_[object].latest;
}

void Aliases::write(TensorId object, TensorId contents, Autograd autograd) {
  refreshed(object);
  const int writes = entries_[entries_[object].owner].writes + 1;
  while (true) {
    grow();
    entries_[object].latest = contents;
    entries_[object].writes = writes;
    entries_[contents].object = object;
    const TensorId viewed = entries_[object].viewed;
    if (viewed == kNone) return;
    const Node& view = graph_.nodes[graph_.tensors[object].producer];
    NodeSpec spec = view_again(object, entries_[viewed].latest);
    spec.op = "write_back(" + spec.op + ")";
    spec.arguments.insert(spec.arguments.end(),
                          {{"update", {Slot{contents}}}, {"result", {int64_t{object - view.outputs[0]}}}});
    spec.results = {{graph_.tensors[viewed].name}};
    spec.autograd = autograd = stops_gradients(view) ? Autograd::no_grad : autograd;
    const int added = add_node_(std::move(spec));
    contents = graph_.nodes[added].outputs[0];
    object = viewed;
  }
}

void Aliases::record_views(const Node& node, TensorId viewed) {
  const std::vector<std::optional<Strided>> layouts = view_layouts(node.body(), layout_of(viewed));
  const TensorId owner = entries_[viewed].owner;
  // PyTorch copies in this case, and where no strides suit a reshape, so the result has storage of its own.
  if (!entries_[viewed].layout.strides.empty() && node.is(OpKind::contiguous)) return;
  for (size_t result = 0; result < layouts.size(); ++result) {
    const std::optional<Strided>& layout = layouts[result];
    if (!layout) continue;
    const TensorId view = node.outputs[result];
    entries_[view] = {view, view, viewed, owner, entries_[owner].writes};
    store_layout(view, *layout);
  }
}

void Aliases::inherit_layout(const Node& node, const std::vector<TensorId>& named) {
  // `clone` is how contiguous() reaches the dispatcher, and a graph drops the memory format that says so.
  if (node.outputs.size() != 1 || node.is(OpKind::clone)) return;
  const Shape& shape = graph_.tensors[node.outputs[0]].type.shape;
  for (int slot = 0; slot < count(named); ++slot) {
    if (!node.body().reads[slot] || graph_.tensors[named[slot]].type.shape != shape) continue;
    const Shape& strides = entries_[entries_[named[slot]].object].layout.strides;
    if (strides.empty() || !is_elementwise(node.body())) return;
    bool is_expanded = false;
    for (int dim = 0; dim < count(shape); ++dim) is_expanded |= shape[dim] > 1 && strides[dim] == 0;
    if (!is_expanded) return store_layout(node.outputs[0], {dense_strides(shape, storage_order(strides))});
  }
}

void Aliases::record(int index, const std::vector<TensorId>& named) {
  grow();
  const Node& node = graph_.nodes[index];
  const bool is_view = node.operation->aliases_input;
  if (is_view) record_views(node, entries_[named[node.body().first_read_slot()]].object);
  if (!is_view) inherit_layout(node, named);
  if (node.operation->writes.empty()) return;

  const Node writer = node;  // A copy, since a write adds nodes.
  for (const Operation::Write& written : writer.operation->writes) {
    const TensorId target = named[written.slot];
    const TensorId contents = writer.outputs[written.result];
    if (is_view || graph_.tensors[contents].type != graph_.tensors[writer.inputs[written.slot]].type) {
      entries_[target].object = contents;  // It takes a new shape, and no values under other views change.
    } else {
      write(entries_[target].object, contents, writer.autograd);
    }
  }
}

}  // namespace dtplan
