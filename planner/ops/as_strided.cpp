#include "planner/ops/as_strided.h"

#include <algorithm>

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

}  // namespace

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

}  // namespace dtplan
