#include "planner/ops/aten/attention.h"
#include "planner/ops/aten/windows.h"
#include "planner/ops/stablehlo/families.h"

namespace dtplan::stablehlo {
namespace {

/// The operands are widened to a wider result, which costs nothing on tensor cores.
Value contracted(const std::string& equation, Value lhs, Value rhs, const Call& c) {
  const DType dtype = c.dtype_or(lhs.dtype());
  const bool is_same = lhs.dtype() == dtype && rhs.dtype() == dtype && dtype != DType::boolean;
  const DType wide = is_same ? dtype : dtype == DType::boolean ? DType::int32 : compute_type(dtype);
  return cast(einsum(equation, {cast(lhs, wide), cast(rhs, wide)}), dtype);
}

Value dot_general(const Call& c) {
  const Value lhs = c["lhs"], rhs = c["rhs"];
  std::string left, right, result;
  for (int dim = 0; dim < lhs.rank(); ++dim) left += static_cast<char>('a' + dim);
  for (int dim = 0; dim < rhs.rank(); ++dim) right += static_cast<char>('A' + dim);
  const auto tie = [&](const std::string& kind) {
    std::pair dims(dims_of(c, "lhs_" + kind, lhs.rank()), dims_of(c, "rhs_" + kind, rhs.rank()));
    require(dims.first.size() == dims.second.size(), "its two lists of {} differ in length", kind);
    for (int pair = 0; pair < count(dims.first); ++pair) {
      require(lhs.size(dims.first[pair]) == rhs.size(dims.second[pair]),
              "shapes {} and {} differ in their {}", to_string(lhs.shape()), to_string(rhs.shape()), kind);
      right[dims.second[pair]] = left[dims.first[pair]];
    }
    return dims;
  };
  const auto batching = tie("batching_dimensions"), contracting = tie("contracting_dimensions");
  for (const int64_t dim : batching.first) result += left[dim];
  for (const int64_t dim : other_dims(lhs.rank(), batching.first, contracting.first)) result += left[dim];
  for (const int64_t dim : other_dims(rhs.rank(), batching.second, contracting.second)) result += right[dim];
  return contracted(fmt::format("{},{}->{}", left, right, result), lhs, rhs, c);
}

/// A contraction of the input's windows. The three lists of dimensions give the places of batch, feature and
/// then the spatial dims; the kernel's begins with its outputs.
Value convolution(const Call& c) {
  constexpr int kMostSpatial = 4;
  Value x = permute(c["lhs"], c.integers("input_dimensions"));
  Value kernel = permute(c["rhs"], c.integers("kernel_dimensions"));
  const int dims = x.rank() - 2;
  const int64_t by_feature = c.integer("feature_group_count"), by_batch = c.integer("batch_group_count");
  require(
      dims >= 0 && dims <= kMostSpatial && kernel.rank() == x.rank() && std::min(by_feature, by_batch) == 1,
      "shapes {} and {} do not suit it", to_string(x.shape()), to_string(kernel.shape()));
  const Dims strides = list_of(c, "window_strides", dims, 1), padding = list_of(c, "padding", 2 * dims, 0);
  const Dims of_input = list_of(c, "lhs_dilation", dims, 1), of_kernel = list_of(c, "rhs_dilation", dims, 1);
  const Dims reverses = list_of(c, "window_reversal", dims, 0);
  Shape shape = {x.size(0) / by_batch, kernel.size(0)};
  std::vector<Value> positions;
  double dense_share = 1;
  for (int dim = 0; dim < dims; ++dim) {
    require(strides[dim] > 0 && of_kernel[dim] > 0, "strides and dilations must be positive");
    Trace::keep_whole(x, 2 + dim);
    const size_t edge = 2 * static_cast<size_t>(dim);
    x = padded(x, 2 + dim, padding[edge], padding[edge + 1], of_input[dim] - 1, 0);
    if (reverses[dim] != 0) kernel = flip(kernel, 2 + dim);
    const int64_t taps = kernel.size(2 + dim), room = x.size(2 + dim) - checked_mul(taps - 1, of_kernel[dim]);
    shape.push_back(ceil_div(std::max<int64_t>(0, room), strides[dim]));
    positions.push_back(aten::among_dims(
        aten::sliding_positions(shape.back(), taps, strides[dim], of_kernel[dim], 0), dim, dims));
    dense_share /= static_cast<double>(of_input[dim]);
  }
  Trace::mark_sparse(dense_share);
  x = by_batch > 1 ? transpose(unflatten(x, 0, {by_batch, -1}), 0, 1)
                   : unflatten(x, 1, {by_feature, kernel.size(1)});
  const std::string equation =
      fmt::format("ngc{0}{1},goc{1}->ngo{0}", std::string("wxyz", dims), std::string("stuv", dims));
  const Value result = contracted(equation, dims == 0 ? x : aten::windows_of(x, positions),
                                  unflatten(kernel, 0, {by_feature * by_batch, -1}), c);
  const Dims places = dims_of(c, "output_dimensions", dims + 2);
  require(count(places) == dims + 2, "output_dimensions must have {} entries", dims + 2);
  return permute(reshape(result, shape), inverse_order({places.begin(), places.end()}));
}

/// The call takes [batch, rows, heads, features] unless `heads_first`, and always gives heads first. Its
/// kernel counts rows from 0, so they are not split. Its last result is a workspace.
Results cudnn_attention(const Call& c) {
  const auto by_head = [&](const char* name) {
    return c.flag("heads_first") ? c[name] : transpose(c[name], 1, 2);
  };
  const Value query = by_head("query");
  Trace::keep_whole(query, -2);
  const aten::Attention attention(
      c, {query, by_head("key"), by_head("value"), c.optional("bias"), aten::Band::of(c)});
  if (!c.has("grad_out")) {
    const auto [output, normalizer] = attention.forward();
    if (!c.flag("is_training")) return {output, aten::absent(DType::uint8)};
    return {output, normalizer, aten::absent(DType::uint8)};
  }
  const aten::Attention::Gradients of =
      attention.backward(by_head("grad_out"), by_head("out"), c["logsumexp"]);
  if (c.flag("bias_needs_grad")) return {of.query, of.key, of.value, of.mask, aten::absent(DType::uint8)};
  return {of.query, of.key, of.value, aten::absent(DType::uint8)};
}

}  // namespace

void define_contractions(Registry& r) {
  r.define(
      "stablehlo::dot_general(Tensor lhs, Tensor rhs, int[]? lhs_batching_dimensions, int[]? "
      "rhs_batching_dimensions, "
      "int[]? lhs_contracting_dimensions, int[]? rhs_contracting_dimensions, ScalarType? dtype)",
      dot_general);
  r.define(
      "stablehlo::convolution(Tensor lhs, Tensor rhs, int[] input_dimensions, int[] kernel_dimensions, "
      "int[] output_dimensions, int[]? window_strides, int[]? padding, int[]? lhs_dilation, int[]? "
      "rhs_dilation, "
      "int[]? window_reversal, int feature_group_count=1, int batch_group_count=1, ScalarType? dtype)",
      convolution);
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor? bias, float? scale, bool is_causal=False, int "
      "window=0, "
      "bool heads_first=False";
  r.define(fmt::format("stablehlo::cudnn_attention({}, bool is_training=False)", shared), cudnn_attention);
  r.define(
      fmt::format("stablehlo::cudnn_attention_backward({}, Tensor logsumexp, Tensor grad_out, Tensor out, "
                  "bool bias_needs_grad=False)",
                  shared),
      cudnn_attention);
}

}  // namespace dtplan::stablehlo
