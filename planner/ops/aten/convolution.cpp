#include <algorithm>

#include "planner/ops/aten/windows.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

class Convolution {
 public:
  Convolution(const Call& call, bool is_transposed)
      : is_transposed_(is_transposed), dims_(call["weight"].rank() - 2), groups_(call.integer("groups")) {
    const Value weight = call["weight"];
    require(dims_ >= 1 && dims_ <= 3 && groups_ > 0 && weight.size(0) % groups_ == 0,
            "weight {} does not suit {} groups", to_string(weight.shape()), groups_);
    stride_ = per_dim(call, "stride", dims_, {1});
    dilation_ = per_dim(call, "dilation", dims_, {1});
    extra_ = per_dim(call, "output_padding", dims_, {0});
    require(std::ranges::min(stride_) > 0, "a stride must be positive");
    const bool is_named = call.attribute("padding").as<std::string>() != nullptr;
    before_ = after_ = is_named ? Shape(dims_) : per_dim(call, "padding", dims_, {0});
    for (int dim = 0; dim < dims_ && is_named && call.text("padding") == "same"; ++dim) {
      before_[dim] = (span(weight, dim) - 1) / 2;
      after_[dim] = span(weight, dim) / 2;
    }
  }

  Value operator()(Value input, Value weight, std::optional<Value> bias) const {
    if (input.rank() == dims_ + 1) return squeeze((*this)(unsqueeze(input, 0), weight, bias), {0});
    require(input.rank() == dims_ + 2 &&
                input.size(1) == (is_transposed_ ? weight.size(0) : weight.size(1) * groups_),
            "input {} does not suit weight {}", to_string(input.shape()), to_string(weight.shape()));
    Shape transposed = {input.size(0), weight.size(1) * groups_};
    for (int dim = 0; dim < dims_; ++dim)
      transposed.push_back((input.size(2 + dim) - 1) * stride_[dim] + span(weight, dim) - 2 * before_[dim] +
                           extra_[dim]);
    const Value result =
        is_transposed_
            ? adjoint(transposed, input, [&](Value x) { return correlate(x, weight, input.shape()); })
            : correlate(input, weight, {});
    Shape channels(dims_ + 1, 1);
    channels[0] = result.size(1);
    return bias ? result + reshape(*bias, channels) : result;
  }

 private:
  int64_t span(Value weight, int dim) const {
    return checked_mul(weight.size(2 + dim) - 1, dilation_[dim]) + 1;
  }

  /// A contraction of the input's windows. `wanted` may give the result's shape.
  Value correlate(Value input, Value weight, const Shape& wanted) const {
    Shape shape = {input.size(0), weight.size(0)};
    std::vector<Value> positions;
    for (int dim = 0; dim < dims_; ++dim) {
      Trace::keep_whole(input, 2 + dim);
      input = pad(input, 2 + dim, before_[dim], after_[dim], 0);
      require(input.size(2 + dim) >= span(weight, dim), "weight {} is larger than the padded input",
              to_string(weight.shape()));
      shape.push_back(wanted.empty() ? (input.size(2 + dim) - span(weight, dim)) / stride_[dim] + 1
                                     : wanted[2 + dim]);
      positions.push_back(
          among_dims(sliding_positions(shape.back(), weight.size(2 + dim), stride_[dim], dilation_[dim], 0),
                     dim, dims_));
    }
    const std::string equation =
        fmt::format("ngc{0}{1},goc{1}->ngo{0}", std::string("xyz", dims_), std::string("uvw", dims_));
    const Value windows = windows_of(unflatten(input, 1, {groups_, weight.size(1)}), positions);
    return reshape(einsum(equation, {windows, unflatten(weight, 0, {groups_, weight.size(0) / groups_})}),
                   shape);
  }

  bool is_transposed_;
  int dims_;
  int64_t groups_;
  Shape stride_, dilation_, before_, after_, extra_;
};

Results convolution_backward(const Call& c) {
  const Value gradient = c["grad_output"];
  const Value bias = full({gradient.size(1)}, 0, gradient.dtype());
  return masked(c, pull_back({Convolution(c, c.flag("transposed"))(c["input"], c["weight"], bias)},
                             {gradient}, {c["input"], c["weight"], bias}));
}

}  // namespace

void define_convolution(Registry& r) {
  const auto define = [&](const std::string& name, std::string_view rest, bool is_transposed) {
    r.define(fmt::format("{}(Tensor input, Tensor weight, Tensor? bias, int[] stride=1, int[] dilation=1, "
                         "int groups=1, {})",
                         name, rest),
             {is_transposed ? OpKind::transposed_convolution : OpKind::convolution},
             [is_transposed](const Call& c) {
               return Convolution(c, is_transposed || c.flag("transposed"))(c["input"], c["weight"],
                                                                            c.optional("bias"));
             });
  };
  define("convolution", "int[] padding, bool transposed, int[] output_padding", false);
  for (int dims = 1; dims <= 3; ++dims) {
    define(fmt::format("conv{}d", dims), "int[] padding=0", false);
    define(fmt::format("conv{}d.padding", dims), "str padding='valid'", false);
    define(fmt::format("conv_transpose{}d.{}", dims, dims == 1 ? "default" : "input"),
           "int[] padding=0, int[] output_padding=0", true);
  }
  r.define(
      "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, int[] "
      "stride, int[] padding, int[] dilation, "
      "bool transposed, int[] output_padding, int groups, bool[] output_mask)",
      {OpKind::convolution, OpForm::backward}, convolution_backward);
}

}  // namespace dtplan::aten
