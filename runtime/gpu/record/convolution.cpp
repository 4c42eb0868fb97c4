#include <algorithm>

#include "runtime/gpu/record/library_ops.h"

namespace dtplan::runtime::gpu {
namespace {

/// One value for each spatial dim, after a leading `otherwise` if there is only one dim. Empty if the
/// argument is not integers.
Shape per_dim(const LocalOp& op, std::string_view name, int dims, int64_t otherwise) {
  Shape values;
  if (const Attribute* given = op.argument(name)) {
    const auto* list = given->as<Attribute::List>();
    for (const Attribute& item : list != nullptr ? *list : Attribute::List{*given}) {
      if (item.as<int64_t>() == nullptr) return {};
      values.push_back(*item.as<int64_t>());
    }
  }
  values.resize(dims, values.empty() ? otherwise : values[0]);
  if (dims == 1) values.insert(values.begin(), otherwise);
  return values;
}

/// The library wants two spatial dims at least.
Shape with_height(Shape shape) {
  if (shape.size() == 3) shape.insert(shape.begin() + 2, 1);
  return shape;
}

bool has_whole_space(const Region& region) {
  const Shape shape = region.shape();
  return shape.size() < 3 || std::equal(shape.begin() + 2, shape.end(), region.whole.begin() + 2);
}

/// Null if the library does not take it.
Lazy convolve(Recorder& recorder, const LocalOp& op, Convolution::Pass pass, std::vector<Lazy> reads,
              const TensorType& type) {
  const int dims = type.rank() - 2;
  if (dims < 1 || element_count(type.shape) == 0 || compute_type(type.dtype) != DType::float32 ||
      is_float8(type.dtype))
    return nullptr;
  Convolution work{pass,
                   per_dim(op, "stride", dims, 1),
                   per_dim(op, "dilation", dims, 1),
                   per_dim(op, "padding", dims, 0),
                   {}};
  const auto suits = [&](const Lazy& x) {
    return x && x->type.dtype == type.dtype && x->type.rank() == type.rank();
  };
  if (!std::ranges::all_of(reads, suits) || work.stride.empty() || work.dilation.empty() ||
      work.padding.empty())
    return nullptr;
  for (Lazy& x : reads) {
    x = recorder.dense(reshape(x, with_height(x->shape())));
    if (where_is(x).place.offset % 16 != 0) x = recorder.copy(x);
  }
  const Lazy result = recorder.new_tensor({with_height(type.shape), type.dtype});
  work.tensors = layouts_of(reads, {result});
  return recorder.run(work, reads, {result}) ? reshape(result, type.shape) : nullptr;
}

}  // namespace

void use_convolution_library(Recorder& recorder, LocalOp& op, bool is_backward) {
  if (op.number("transposed", 0) != 0) return;
  std::vector<int> tensors = op.operation.body.results;
  tensors.push_back(is_backward ? op.upstream_slot() : op.argument("input")->as<Slot>()->index);
  if (!std::ranges::all_of(tensors, [&](int value) { return has_whole_space(op.region(value)); })) return;
  if (is_backward) {
    const auto pull_back = [&](Lazy* result, Convolution::Pass pass, const Lazy& other) {
      if (result == nullptr) return;
      if (Lazy made = convolve(recorder, op, pass, {op.operands[op.upstream_slot()], other}, (*result)->type))
        *result = std::move(made);
    };
    pull_back(op.gradient_of("input", 0), Convolution::input_gradient, op.tensor("weight"));
    pull_back(op.gradient_of("weight", 1), Convolution::weight_gradient, op.tensor("input"));
    return;
  }
  const TensorType type = op.results[0]->type;
  Lazy result = convolve(recorder, op, Convolution::forward, {op.tensor("input"), op.tensor("weight")}, type);
  if (!result) return;
  if (const Lazy bias = op.tensor("bias")) {
    Shape channels(type.rank() - 1, 1);
    channels[0] = type.shape[1];
    result = map(prim::Function::add, {result, reshape(cast(bias, type.dtype), channels)});
  }
  op.results[0] = result;
}

}  // namespace dtplan::runtime::gpu
