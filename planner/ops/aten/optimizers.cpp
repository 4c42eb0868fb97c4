#include "planner/ops/aten/families.h"

/// Each of these is defined for one element of its lists; see add_list_op().
namespace dtplan::aten {
namespace {

Results adam_step(const Call& c, bool decouples_decay, bool in_place) {
  const double beta1 = c.real("beta1");
  const double beta2 = c.real("beta2");
  const auto scalar = [&](const char* name) {
    return reshape(cast(c[name], compute_type(c["self"].dtype())), {});
  };
  const Value unscaled = c.has("grad_scale") ? widen(c["grads"]) / scalar("grad_scale") : widen(c["grads"]);
  Value weights = widen(c["self"]);
  Value gradient = c.flag("maximize") ? -unscaled : unscaled;
  if (decouples_decay) {
    weights = weights * (1 - scalar("lr") * c["weight_decay"]);
  } else {
    gradient = gradient + weights * c["weight_decay"];
  }
  const Value first = widen(c["exp_avgs"]) * beta1 + gradient * (1 - beta1);
  const Value second = widen(c["exp_avg_sqs"]) * beta2 + gradient * gradient * (1 - beta2);
  const Value largest = c.flag("amsgrad") ? maximum(c["max_exp_avg_sqs"], second) : second;
  const auto correction = [&](double beta) {
    return cast(1 - pow(beta, cast(scalar("state_steps"), DType::float64)), weights.dtype());
  };
  weights =
      weights - first * (scalar("lr") / correction(beta1)) / (sqrt(largest / correction(beta2)) + c["eps"]);

  Results results(std::vector<Value>{});
  for (const auto& [name, value] : {std::pair("self", weights),
                                    {"grads", unscaled},
                                    {"exp_avgs", first},
                                    {"exp_avg_sqs", second},
                                    {"max_exp_avg_sqs", largest}}) {
    if (!c.has(name)) continue;
    const bool changes = c.flag("amsgrad") || std::string_view(name) != "max_exp_avg_sqs";
    Value contents = changes ? cast(value, c[name].dtype()) : c[name];
    contents = copy(c.has("found_inf") ? where(equal(scalar("found_inf"), 1), c[name], contents) : contents);
    if (in_place) {
      results.write(c[name], contents);
    } else {
      results.values.push_back(contents);
    }
  }
  return results;
}

/// The flag is a maximum over every element, so it is reduced across ranks like any other.
Results check_and_unscale(const Call& c) {
  const Value x = c["self"];
  const Value overflowed = amax(cast(~(abs(x) < kInfinity), c["found_inf"].dtype()), all_dims(x.rank()));
  Results results(std::vector<Value>{});
  results.write(x, cast(widen(x) * reshape(c["inv_scale"], {}), x.dtype()));
  results.write(c["found_inf"], maximum(c["found_inf"], overflowed));
  return results;
}

}  // namespace

void define_optimizers(Registry& r) {
  for (const std::string_view name : {"_fused_adam", "_fused_adam_", "_fused_adamw", "_fused_adamw_"}) {
    r.define(fmt::format("{}.default|tensor_lr(Tensor self, Tensor grads, Tensor exp_avgs, Tensor "
                         "exp_avg_sqs, Tensor? max_exp_avg_sqs, Tensor state_steps, "
                         "Tensor lr, float beta1, float beta2, float weight_decay, float eps, bool amsgrad, "
                         "bool maximize, Tensor? grad_scale, Tensor? found_inf)",
                         name),
             [name](const Call& c) {
               return adam_step(c, name.starts_with("_fused_adamw"), name.ends_with('_'));
             });
  }
  Definition unscaling{
      Signature::parse(
          "_amp_foreach_non_finite_check_and_unscale_(Tensor self, Tensor found_inf, Tensor inv_scale)"),
      check_and_unscale};
  unscaling.shared_results = 1;  // The found-inf flag.
  r.define(std::move(unscaling));
}

}  // namespace dtplan::aten
