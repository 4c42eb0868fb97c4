#include "runtime/gpu/record/library_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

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
  if (missing[kRows] == keys) return broadcast(real(0, gradient->type.dtype), missing);
  return concat(recorder, {gradient, broadcast(real(0, gradient->type.dtype), missing)}, kRows);
}

/// One call of the library: some of this rank's rows, over its first keys.
struct AttentionBlock {
  int64_t first_row, rows, keys;
  Attention::Causal causal;
};

/// Each stretch of a causal problem's rows sees the keys up to its own end. Empty if the library has no such
/// mask.
std::vector<AttentionBlock> attention_blocks(const LocalOp& op, bool has_bias) {
  // Stripes are far fewer. With more, the calls are too small to gain anything.
  constexpr size_t kMaxBlocks = 64;
  const int64_t rows = op.tensor("query")->shape()[kRows], keys = op.tensor("key")->shape()[kRows];
  if (op.number("is_causal", 0) == 0) return {{0, rows, keys, Attention::no}};
  const std::vector<Run> row_runs = op.region("query").runs(kRows), key_runs = op.region("key").runs(kRows);
  if (row_runs[0].begin == 0 && row_runs[0].size == rows && keys == op.region("key").whole[kRows])
    return {{0, rows, keys, Attention::top_left}};
  if (has_bias || row_runs.size() > kMaxBlocks) return {};
  std::vector<AttentionBlock> blocks;
  int64_t first_row = 0;
  for (const Run& run : row_runs) {
    const int64_t before = shared_length(key_runs, {{0, run.begin}}), beside = shared_length(key_runs, {run});
    if (beside != 0 && beside != run.size) return {};
    const Attention::Causal causal = beside == 0   ? Attention::no
                                     : before == 0 ? Attention::top_left
                                                   : Attention::bottom_right;
    blocks.push_back({std::exchange(first_row, first_row + run.size), run.size, before + beside, causal});
  }
  return blocks;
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

Lazy rows_of(const Lazy& x, const AttentionBlock& block) {
  return slice(x, kRows, block.first_row, block.rows);
}

Lazy with_rows_joined(Recorder& recorder, const std::vector<Lazy>& parts) {
  return parts.size() == 1 ? parts[0] : concat(recorder, parts, kRows);
}

/// What ATen's own backward op is given.
Forward saved_forward(Recorder& recorder, const LocalOp& op, const AttentionBlock& block,
                      const TensorType& output) {
  const Lazy saved = cast(rows_of(op.tensor("logsumexp"), block), DType::float32);
  return {aligned(recorder, cast(rows_of(op.tensor("out"), block), output.dtype)),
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

/// Of the query, the key and the value. Empty if the library does not take the call.
std::vector<Lazy> run_backward(Recorder& recorder, Attention work, std::vector<Lazy> reads,
                               const Forward& forward, const Lazy& upstream) {
  work.is_backward = true;
  reads.insert(reads.end(),
               {forward.output, aligned(recorder, upstream), recorder.dense(forward.normalizers)});
  const std::vector<Lazy> gradients = {new_heads(recorder, reads[0]->type),
                                       new_heads(recorder, reads[1]->type),
                                       new_heads(recorder, reads[2]->type)};
  return run_library(recorder, std::move(work), reads, gradients) ? gradients : std::vector<Lazy>{};
}

/// `parts` are by block.
void set_gradients(Recorder& recorder, LocalOp& op, const std::vector<std::vector<Lazy>>& parts) {
  for (int input = 0; input < 3; ++input) {
    const char* const name = std::array{"query", "key", "value"}[input];
    Lazy* gradient = op.gradient_of(name, input);
    if (gradient == nullptr) continue;
    std::vector<Lazy> terms;
    for (const std::vector<Lazy>& part : parts)
      terms.push_back(input == 0 ? part[0]
                                 : padded_to(recorder, part[input], op.tensor(name)->shape()[kRows]));
    if (input == 0 || terms.size() == 1) {
      *gradient = with_rows_joined(recorder, terms);
      continue;
    }
    Lazy total = number(0);
    for (const Lazy& term : terms) total = map(Function::add, {total, cast(term, DType::float32)});
    *gradient = cast(total, terms[0]->type.dtype);
  }
}

void use_attention_library(Recorder& recorder, LocalOp& op, bool is_backward) {
  const Lazy query = op.tensor("query");
  const Lazy mask = op.tensor("attn_bias") ? op.tensor("attn_bias") : op.tensor("attn_mask");
  if (!query || !suits_library(query, op.tensor("key"), op.tensor("value"), mask)) return;
  // The library's dropout would draw another mask than the unsharded run does, and it gets none of the rest.
  for (const char* option : {"dropout_p", "softcap", "window", "chunk"}) {
    if (op.number(option, 0) != 0) return;
  }
  for (const char* option : {"sinks", "segments", "grad_logsumexp"}) {
    if (op.argument(option) != nullptr) return;
  }
  const Shape shape = query->shape();
  const DType dtype = query->type.dtype;
  const double scale = op.number("scale", 1 / std::sqrt(static_cast<double>(shape[kFeatures])));
  const int64_t width = op.tensor("value")->shape()[kFeatures];
  const Lazy upstream = is_backward ? op.operands[op.upstream_slot()] : op.results[0];
  if (upstream->type != TensorType{{shape[0], shape[kHeads], shape[kRows], width}, dtype}) return;

  std::vector<Lazy> outputs, normalizers;
  std::vector<std::vector<Lazy>> gradients;
  for (const AttentionBlock& block : attention_blocks(op, mask != nullptr)) {
    const Attention work{false, mask != nullptr, block.causal, static_cast<float>(scale), {}};
    const TensorType output{{shape[0], shape[kHeads], block.rows, width}, dtype};
    std::vector<Lazy> reads = {rows_of(query, block), slice(op.tensor("key"), kRows, 0, block.keys),
                               slice(op.tensor("value"), kRows, 0, block.keys)};
    if (block.keys == 0) {  // In a ring, all the keys in hand may come after these rows.
      outputs.push_back(broadcast(real(0, dtype), output.shape));
      normalizers.push_back(broadcast(number(-HUGE_VAL), normalizers_for(output).shape));
      for (Lazy& x : gradients.emplace_back(reads)) x = broadcast(real(0, dtype), x->shape());
      continue;
    }
    if (mask) reads.push_back(as_bias(mask, dtype, block.rows, block.keys));
    for (Lazy& x : reads) x = aligned(recorder, x);
    // A backward op that was derived has nothing saved, and runs the forward again.
    const std::optional<Forward> forward = is_backward && op.tensor("out")
                                               ? std::optional(saved_forward(recorder, op, block, output))
                                               : run_forward(recorder, work, reads, output);
    if (!forward) return;
    outputs.push_back(forward->output);
    normalizers.push_back(forward->normalizers);
    if (is_backward &&
        gradients.emplace_back(run_backward(recorder, work, reads, *forward, rows_of(upstream, block)))
            .empty())
      return;
  }
  if (outputs.empty()) return;
  if (is_backward) {
    set_gradients(recorder, op, gradients);
  } else {
    set_outputs(recorder, op, {with_rows_joined(recorder, outputs), with_rows_joined(recorder, normalizers)});
  }
}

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

}  // namespace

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
