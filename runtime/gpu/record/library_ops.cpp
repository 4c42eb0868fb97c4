#include "runtime/gpu/record/library_ops.h"

#include <algorithm>

namespace dtplan::runtime::gpu {

const Attribute* LocalOp::argument(std::string_view name) const {
  const auto found = std::ranges::find(operation.arguments, name, &Argument::name);
  return found == operation.arguments.end() || found->value.is_none() ? nullptr : &found->value;
}

double LocalOp::number(std::string_view name, double otherwise) const {
  const Attribute* given = argument(name);
  if (given == nullptr) return otherwise;
  if (const auto* flag = given->as<bool>()) return *flag ? 1 : 0;
  if (const auto* whole = given->as<int64_t>()) return static_cast<double>(*whole);
  return given->as<double>() != nullptr ? *given->as<double>() : otherwise;
}

Lazy LocalOp::tensor(std::string_view name) const {
  const Attribute* given = argument(name);
  return given == nullptr || given->as<Slot>() == nullptr ? nullptr : operands[given->as<Slot>()->index];
}

int LocalOp::upstream_slot() const {
  for (const char* name : {"grad_out", "grad_out_", "grad_output"}) {
    if (const Attribute* given = argument(name)) return given->as<Slot>()->index;
  }
  const Attribute::List& all = *argument("grad_outputs")->as<Attribute::List>();
  const bool is_only_one = std::all_of(all.begin() + 1, all.end(), std::mem_fn(&Attribute::is_none));
  return is_only_one && all[0].as<Slot>() != nullptr ? all[0].as<Slot>()->index : kNone;
}

Lazy* LocalOp::gradient_of(std::string_view name, int position) {
  const Attribute* wanted = argument("of_inputs");
  if (wanted == nullptr) return &results[position];
  const Attribute::List& slots = *wanted->as<Attribute::List>();
  for (size_t index = 0; index < slots.size(); ++index) {
    if (*slots[index].as<int64_t>() == argument(name)->as<Slot>()->index) return &results[index];
  }
  return nullptr;
}

std::vector<TensorDescriptor> layouts_of(const std::vector<Lazy>& reads, const std::vector<Lazy>& writes) {
  std::vector<TensorDescriptor> layouts;
  for (const std::vector<Lazy>* tensors : {&reads, &writes}) {
    for (const Lazy& tensor : *tensors) {
      TensorDescriptor& layout = layouts.emplace_back(
          TensorDescriptor{tensor->type.dtype, tensor->shape(), where_is(tensor).strides});
      // A view leaves any stride on a dim of size 1, and cuDNN reads a layout off them all.
      for (int dim = tensor->type.rank() - 1, last = dim; dim >= 0; --dim) {
        if (layout.sizes[dim] == 1)
          layout.strides[dim] = dim == last ? 1 : layout.strides[dim + 1] * layout.sizes[dim + 1];
      }
    }
  }
  return layouts;
}

void use_libraries(Recorder& recorder, LocalOp& op) {
  const OpKind kind = op.operation.traits.kind;
  if ((kind != OpKind::attention && kind != OpKind::convolution) || !op.operation.writes.empty()) return;
  const bool is_backward = op.operation.traits.form != OpForm::forward;
  if (is_backward && (op.upstream_slot() == kNone || !op.operands[op.upstream_slot()])) return;
  const bool is_local = std::ranges::all_of(op.sharded.values, [](const ShardedBody::Entry& value) {
    return value.reduced_axes == 0 && value.filled_axes == 0;
  });
  const bool has_empty =
      std::ranges::any_of(op.operands, [](const Lazy& x) { return x && x->elements() == 0; });
  if (!is_local || has_empty || op.operation.body.contains<prim::Custom>()) return;
  (kind == OpKind::attention ? use_attention_library : use_convolution_library)(recorder, op, is_backward);
}

}  // namespace dtplan::runtime::gpu
