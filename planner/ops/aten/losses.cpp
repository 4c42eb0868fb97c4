#include "planner/ops/aten/families.h"
#include "planner/ops/tracing/gradient.h"

/// Softmax, and the losses that follow it. All of them work on a sharded class dim.
namespace dtplan::aten {
namespace {

enum class Scale { plain, logarithmic, safe };
enum LossReduction : int64_t { kEach, kMean, kSum };

Value softmax(Value x, int64_t dim, Scale scale) {
  const Value peak = detached(amax(x, {dim}, KeepDims::yes));  // Keeps exp from overflowing.
  const Value shifted = x - peak;
  const Value weights = exp(shifted);
  const Value total = sum(weights, {dim}, KeepDims::yes);
  if (scale == Scale::logarithmic) return shifted - log(total);
  return scale == Scale::safe ? where(equal(peak, -kInfinity), 0, weights / total) : weights / total;
}

void define_softmax(Registry& r, std::string_view signature, Scale scale) {
  r.define(signature, [scale](const Call& c) {
    const DType dtype = c.dtype_or(c.flag("half_to_float") ? DType::float32 : c["self"].dtype());
    require(is_floating(dtype), "softmax needs floating-point values, not {}", to_string(dtype));
    return cast(softmax(widen(cast(c["self"], dtype)), c.integer("dim"), scale), dtype);
  });
}

Value softmax_backward(const Call& c, Scale scale) {
  const Value gradient = widen(c["grad_output"]);
  const Value output = widen(c["output"]);
  const Dims dims = {c.integer("dim")};
  const Value result = scale == Scale::plain
                           ? output * (gradient - sum(gradient * output, dims, KeepDims::yes))
                           : gradient - exp(output) * sum(gradient, dims, KeepDims::yes);
  return cast(result, c.dtype_or(output.dtype(), "input_dtype"));
}

/// The targets of a classification, shaped like the scores but with size 1 along the class dim.
struct Targets {
  explicit Targets(const Call& c)
      : dim(c["self"].rank() > 1 ? 1 : 0),
        counts(~equal(aligned(c, dim), c["ignore_index"])),
        classes(where(counts, aligned(c, dim), 0)),
        weights(where(counts,
                      c.has("weight") ? widen(take_along(c["weight"], 0, classes))
                                      : cast(1, compute_type(c["self"].dtype())),
                      0)) {}

  static Value aligned(const Call& c, int dim) {
    require(c["self"].rank() > 0, "the scores need a class dim");
    Shape shape = c["self"].shape();
    shape[dim] = 1;
    return reshape(c["target"], shape);
  }

  int dim;
  Value counts, classes, weights;
};

/// The loss and the total weight. The mean divides by the weight of all targets, on whichever ranks they are.
Results negative_log_likelihood(const Call& c, Value scores, double smoothing) {
  const Targets targets(c);
  const Dims all = all_dims(scores.rank());
  Value each = where(targets.counts, -pick_along(scores, targets.dim, targets.classes) * targets.weights, 0);
  if (smoothing > 0) {
    Shape by_class(scores.rank() - targets.dim, 1);
    by_class[0] = scores.size(targets.dim);
    const Value spread = mean(c.has("weight") ? scores * reshape(c["weight"], by_class) : scores,
                              {targets.dim}, KeepDims::yes);
    each = each * (1 - smoothing) - where(targets.counts, spread, 0) * smoothing;
  }
  const DType dtype = c["self"].dtype();
  const Value total_weight = sum(targets.weights, all);
  const int64_t reduction = c.integer("reduction");
  if (reduction == kEach && scores.rank() > 1) return {cast(squeeze(each, {1}), dtype), cast(0, dtype)};
  // The divisor is summed a second time, so that the total weight can still be returned as a partial. Through
  // its reciprocal only the divisor is exchanged, and the loss stays a sum over ranks or micro-batches.
  return {cast(reduction == kMean ? sum(each, all) * (1 / sum(targets.weights, all)) : sum(each, all), dtype),
          cast(total_weight, dtype)};
}

Value negative_log_likelihood_backward(const Call& c) {
  const Targets targets(c);
  const Shape& shape = c["self"].shape();
  Value gradient = widen(c["grad_output"]);
  gradient = reshape(gradient,
                     c.integer("reduction") == kEach && shape.size() > 1 ? targets.classes.shape() : Shape{});
  if (c.integer("reduction") == kMean) gradient = gradient / c["total_weight"];
  return cast(where(equal(iota_along(shape, targets.dim), targets.classes) & targets.counts,
                    -gradient * targets.weights, 0),
              c["self"].dtype());
}

Value reduced(const Call& c, Value each) {
  const Dims all = all_dims(each.rank());
  if (c.integer("reduction") != kEach)
    each = c.integer("reduction") == kMean ? mean(each, all) : sum(each, all);
  return cast(each, c["self"].dtype());
}

Value cross_entropy(const Call& c) {
  const int dim = c["self"].rank() > 1 ? 1 : 0;
  const Value scores = softmax(widen(c["self"]), dim, Scale::logarithmic);
  if (!is_floating(c["target"].dtype()))
    return negative_log_likelihood(c, scores, c.real("label_smoothing")).values[0];
  require(!c.has("weight") && c.real("label_smoothing") == 0,
          "probabilities as targets take neither weights nor smoothing here");
  return reduced(c, -sum(scores * c["target"], {dim}));
}

}  // namespace

void define_losses(Registry& r) {
  define_softmax(r, "_softmax(Tensor self, int dim, bool half_to_float=False)", Scale::plain);
  define_softmax(r, "softmax.int(Tensor self, int dim, ScalarType? dtype)", Scale::plain);
  define_softmax(r, "_safe_softmax(Tensor self, int dim, ScalarType? dtype)", Scale::safe);
  define_softmax(r, "_log_softmax(Tensor self, int dim, bool half_to_float=False)", Scale::logarithmic);
  define_softmax(r, "log_softmax.int(Tensor self, int dim, ScalarType? dtype)", Scale::logarithmic);
  const std::string backward =
      "_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)";
  r.define("_softmax" + backward, [](const Call& c) { return softmax_backward(c, Scale::plain); });
  r.define("_log_softmax" + backward, [](const Call& c) { return softmax_backward(c, Scale::logarithmic); });

  const std::string scored =
      "Tensor self, Tensor target, Tensor? weight, int reduction=1, int ignore_index=-100";
  const auto loss = [](const Call& c) { return negative_log_likelihood(c, widen(c["self"]), 0); };
  for (const char* name : {"nll_loss", "nll_loss2d"}) {
    r.define(fmt::format("{}_forward({})", name, scored), loss);
    r.define(fmt::format("{}_backward(Tensor grad_output, {}, Tensor total_weight)", name, scored),
             negative_log_likelihood_backward);
  }
  for (const char* name : {"nll_loss", "nll_loss2d", "nll_loss_nd"})
    r.define(fmt::format("{}({})", name, scored), [loss](const Call& c) { return loss(c).values[0]; });
  r.define("cross_entropy_loss(" + scored + ", float label_smoothing=0)", cross_entropy);
  r.define("mse_loss(Tensor self, Tensor target, int reduction=1)", [](const Call& c) {
    const Value error = widen(c["self"]) - c["target"];
    return reduced(c, error * error);
  });
  r.define("l1_loss(Tensor self, Tensor target, int reduction=1)",
           [](const Call& c) { return reduced(c, abs(widen(c["self"]) - c["target"])); });
}

}  // namespace dtplan::aten
