#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "runtime/gpu/record/library_ops.h"
#include "runtime/gpu/record/primitives.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

constexpr int kHeads = 1;
constexpr int kRows = 2;
constexpr int kFeatures = 3;

Lazy number(double value) { return real(value, DType::float32); }

/// Stored with unit stride along its last dim, and its rows on 16-byte lines.
Lazy aligned(Recorder& recorder, const Lazy& x) {
  recorder.store({x});
  const auto& [place, strides] = where_is(x);
  bool suits = place.offset % 16 == 0 && strides[kFeatures] == 1;
  for (int dim = 0; dim < kFeatures; ++dim)
    suits = suits && (x->shape()[dim] == 1 || (strides[dim] > 0 && strides[dim] % 8 == 0));
  return suits ? x : recorder.copy(x);
}

/// With rows outside heads in memory, as models go on to view it.
Lazy new_heads(Recorder& recorder, TensorType type) {
  std::swap(type.shape[kHeads], type.shape[kRows]);
  return transpose(recorder.new_tensor(type), {0, kRows, kHeads, kFeatures});
}

/// The mask as something to add, repeated over neither the batch nor the heads.
Lazy as_bias(Lazy mask, DType dtype, int64_t rows, int64_t keys) {
  Shape shape = mask->shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  mask = reshape(mask, shape);
  for (const int dim : {0, kHeads}) {
    if (where_is(mask).strides[dim] == 0) mask = slice(mask, dim, 0, 1);
  }
  if (mask->type.dtype == DType::boolean)
    mask = map(Function::where, {mask, real(0, dtype), real(-HUGE_VAL, dtype)});
  return broadcast(mask, {mask->shape()[0], mask->shape()[kHeads], rows, keys});
}

bool suits_library(const Lazy& query, const Lazy& key, const Lazy& value, const Lazy& mask) {
  const DType dtype = query->type.dtype;
  for (const Lazy& x : {query, key, value}) {
    if (!x || x->type.rank() != 4 || x->type.dtype != dtype || x->shape()[0] != query->shape()[0] ||
        x->shape()[kFeatures] % 8 != 0)
      return false;
  }
  if (mask && (mask->type.rank() > 4 || (mask->type.dtype != dtype && mask->type.dtype != DType::boolean)))
    return false;
  return is_half(dtype) && key->shape()[kHeads] == value->shape()[kHeads] &&
         query->shape()[kHeads] % key->shape()[kHeads] == 0;
}

/// Keys that no row here attends to get no gradient.
Lazy padded_to(Recorder& recorder, const Lazy& gradient, int64_t keys) {
  Shape missing = gradient->shape();
  missing[kRows] = keys - missing[kRows];
  if (missing[kRows] == 0) return gradient;
  return concat(recorder, {gradient, broadcast(real(0, gradient->type.dtype), missing)}, kRows);
}

/// Says which corner the mask runs into and how many keys this rank's rows see. False if the library has no
/// such mask.
bool fit_causal_mask(const LocalOp& op, Attention& work, int64_t& keys) {
  // A later stretch of the rows sees the keys up to its own end.
  const Lattice rows = held_indices(op.region("query"), kRows);
  if (rows.counts.size() > 1 || (rows.start > 0 && (work.has_bias || rows.start + rows.size() > keys)))
    return false;
  work.causal = rows.start == 0 ? Attention::top_left : Attention::bottom_right;
  if (rows.start > 0) keys = rows.start + rows.size();
  return true;
}

bool run_library(Recorder& recorder, Attention work, const std::vector<Lazy>& reads,
                 const std::vector<Lazy>& writes) {
  work.tensors = layouts_of(reads, writes);
  return recorder.run(work, reads, writes);
}

struct Forward {
  Lazy output;
  Lazy normalizers;  ///< Each row's log-sum-exp.
};

TensorType normalizers_for(const TensorType& output) {
  return {{output.shape[0], output.shape[kHeads], output.shape[kRows], 1}, DType::float32};
}

std::optional<Forward> run_forward(Recorder& recorder, const Attention& work, const std::vector<Lazy>& reads,
                                   const TensorType& output) {
  Forward made{new_heads(recorder, output), recorder.new_tensor(normalizers_for(output))};
  if (!run_library(recorder, work, reads, {made.output, made.normalizers})) return std::nullopt;
  if (work.has_bias) {
    const Lazy is_masked_out = map(Function::eq, {made.normalizers, number(-HUGE_VAL)});
    made.normalizers = map(Function::where, {is_masked_out, number(0), made.normalizers});
  }
  return made;
}

/// What ATen's own backward op is given.
Forward saved_forward(Recorder& recorder, const LocalOp& op, const TensorType& output) {
  const Lazy saved = cast(slice(op.tensor("logsumexp"), kRows, 0, output.shape[kRows]), DType::float32);
  return {aligned(recorder, cast(op.tensor("out"), output.dtype)),
          recorder.copy(reshape(saved, normalizers_for(output).shape))};
}

void set_outputs(Recorder& recorder, LocalOp& op, const Forward& forward) {
  op.results[0] = forward.output;
  if (op.results.size() < 2 || op.results[1]->elements() == 0) return;
  const Shape& shape = forward.output->shape();
  Lazy saved = reshape(forward.normalizers, {shape[0], shape[kHeads], shape[kRows]});
  if (const int64_t padding = op.results[1]->shape()[kRows] - shape[kRows]; padding > 0)
    saved = concat(recorder, {saved, broadcast(number(HUGE_VAL), {shape[0], shape[kHeads], padding})}, kRows);
  op.results[1] = cast(reshape(saved, op.results[1]->shape()), op.results[1]->type.dtype);
}

void set_gradients(Recorder& recorder, LocalOp& op, Attention work, std::vector<Lazy> reads,
                   const Forward& forward) {
  work.is_backward = true;
  reads.insert(reads.end(), {forward.output, aligned(recorder, op.operands[op.upstream_slot()]),
                             recorder.dense(forward.normalizers)});
  const std::vector<Lazy> gradients = {new_heads(recorder, reads[0]->type),
                                       new_heads(recorder, reads[1]->type),
                                       new_heads(recorder, reads[2]->type)};
  if (!run_library(recorder, std::move(work), reads, gradients)) return;
  const int64_t all_keys = op.tensor("key")->shape()[kRows];
  for (int input = 0; input < 3; ++input) {
    if (Lazy* gradient = op.gradient_of(std::array{"query", "key", "value"}[input], input))
      *gradient = input == 0 ? gradients[0] : padded_to(recorder, gradients[input], all_keys);
  }
}

}  // namespace

void use_attention_library(Recorder& recorder, LocalOp& op, bool is_backward) {
  const Lazy query = op.tensor("query");
  const Lazy mask = op.tensor("attn_bias") ? op.tensor("attn_bias") : op.tensor("attn_mask");
  // The library's dropout would draw another mask than the unsharded run does.
  if (!query || !suits_library(query, op.tensor("key"), op.tensor("value"), mask) ||
      op.number("dropout_p", 0) != 0)
    return;
  const Shape shape = query->shape();
  const DType dtype = query->type.dtype;
  const double scale = op.number("scale", 1 / std::sqrt(static_cast<double>(shape[kFeatures])));
  Attention work{false, mask != nullptr, Attention::no, static_cast<float>(scale), {}};
  int64_t keys = op.tensor("key")->shape()[kRows];
  if (op.number("is_causal", 0) != 0 && !fit_causal_mask(op, work, keys)) return;
  std::vector<Lazy> reads = {query, slice(op.tensor("key"), kRows, 0, keys),
                             slice(op.tensor("value"), kRows, 0, keys)};
  if (mask) reads.push_back(as_bias(mask, dtype, shape[kRows], keys));
  const TensorType output{{shape[0], shape[kHeads], shape[kRows], reads[2]->shape()[kFeatures]}, dtype};
  if ((is_backward ? op.operands[op.upstream_slot()] : op.results[0])->type != output) return;
  for (Lazy& x : reads) x = aligned(recorder, x);

  // A backward op that was derived has nothing saved, and runs the forward again.
  const std::optional<Forward> forward = is_backward && op.tensor("out")
                                             ? std::optional(saved_forward(recorder, op, output))
                                             : run_forward(recorder, work, reads, output);
  if (!forward) return;
  if (is_backward) {
    set_gradients(recorder, op, std::move(work), std::move(reads), *forward);
  } else {
    set_outputs(recorder, op, *forward);
  }
}

}  // namespace dtplan::runtime::gpu
