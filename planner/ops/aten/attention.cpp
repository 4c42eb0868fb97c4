#include <cmath>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// Attention as a fused kernel runs it: split on batch, heads or query rows, never on keys or features.
/// Query heads are viewed as [key heads, group], which covers grouped-query attention and the plain kind.
class Attention {
 public:
  explicit Attention(const Call& call)
      : call_(call), query_(call["query"]), key_(call["key"]), value_(call["value"]) {
    require(query_.rank() >= 2 && key_.rank() >= 2 && value_.rank() >= 2 &&
                query_.size(-1) == key_.size(-1) && key_.size(-2) == value_.size(-2),
            "query {}, key {} and value {} do not fit together", to_string(query_.shape()),
            to_string(key_.shape()), to_string(value_.shape()));
    if (query_.rank() >= 3 && key_.rank() >= 3 && key_.size(-3) > 0 && query_.size(-3) > key_.size(-3)) {
      require(query_.size(-3) % key_.size(-3) == 0, "{} query heads cannot share {} key heads",
              query_.size(-3), key_.size(-3));
      group_ = query_.size(-3) / key_.size(-3);
    }
    for (const Value operand : {key_, value_}) {
      Trace::keep_whole(operand, -1);
      Trace::keep_whole(operand, -2);
    }
    if (call.flag("is_causal")) Trace::mark_causal_rows(query_, -2);
  }

  /// The output and each row's log-sum-exp.
  std::pair<Value, Value> forward() const {
    const Value logits = scores();
    const Value normalizer = logsumexp(logits, {-1});
    // A row that is masked out entirely attends to nothing.
    const Value finite = where(equal(normalizer, -kInfinity), 0, normalizer);
    const Value output = einsum("...gqk,...kd->...gqd", {dropped(exp(logits - finite)), widen(value_)});
    return {cast(ungrouped(output), query_.dtype()), squeeze(ungrouped(finite), {-1})};
  }

  Results backward() const {
    const Value upstream = grouped(widen(call_["grad_out"]));
    const Value weights = exp(scores() - grouped(unsqueeze(call_["logsumexp"], -1)));
    const Value baseline = sum(upstream * grouped(widen(call_["out"])), {-1}, KeepDims::yes);
    const Value logits =
        weights * (einsum("...gqd,...kd->...gqk", {upstream, widen(value_)}) - baseline) * scale();
    const auto like = [](Value gradient, Value of) { return cast(sum_to(gradient, of.shape()), of.dtype()); };
    return {like(ungrouped(einsum("...gqk,...kd->...gqd", {logits, widen(key_)})), query_),
            like(einsum("...gqk,...gqd->...kd", {logits, grouped(widen(query_))}), key_),
            like(einsum("...gqk,...gqd->...kd", {weights, upstream}), value_)};
  }

 private:
  double scale() const { return call_.real_or("scale", 1 / std::sqrt(static_cast<double>(query_.size(-1)))); }

  /// [..., heads, rows, columns] as [..., key heads, group, rows, columns].
  Value grouped(Value x) const {
    if (group_ == 1 || x.rank() < 3 || x.size(-3) == 1) return unsqueeze(x, -3);
    Shape shape = x.shape();
    shape.end()[-3] /= group_;
    shape.insert(shape.end() - 2, group_);
    return reshape(x, shape);
  }

  Value ungrouped(Value x) const {
    Shape shape = x.shape();
    shape.erase(shape.end() - 3);
    if (group_ > 1) shape.end()[-3] *= group_;
    return reshape(x, shape);
  }

  Value scores() const {
    Value logits = einsum("...gqd,...kd->...gqk", {grouped(widen(query_)), widen(key_)}) * scale();
    if (call_.flag("is_causal")) {
      logits = where(iota_along(logits.shape(), -1) <= iota_along(logits.shape(), -2), logits, -kInfinity);
    }
    if (!call_.has("attn_mask")) return logits;
    const Value mask = grouped(with_rank(call_["attn_mask"], 2));
    return mask.dtype() == DType::boolean ? where(mask, logits, -kInfinity)
                                          : logits + cast(mask, logits.dtype());
  }

  Value dropped(Value weights) const {
    const double rate = call_.real("dropout_p");
    return rate == 0 ? weights : where(uniform(weights.shape()) < rate, 0, weights / (1 - rate));
  }

  const Call& call_;
  Value query_, key_, value_;
  int64_t group_ = 1;
};

}  // namespace

void define_attention(Registry& registry) {
  registry.define(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float "
      "dropout_p=0, "
      "bool is_causal=False, float? scale, bool enable_gqa=False)",
      [](const Call& c) { return Attention(c).forward().first; });
  registry.define(
      "_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float "
      "dropout_p=0, "
      "bool is_causal=False, Tensor? attn_mask, float? scale)",
      [](const Call& c) -> Results {
        const auto [output, normalizer] = Attention(c).forward();
        return {output, normalizer};
      });
  registry.define(
      "_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, Tensor key, "
      "Tensor value, "
      "Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, Tensor? attn_mask, float? scale)",
      [](const Call& c) {
        require(c.real("dropout_p") == 0, "this kernel has no dropout, as in PyTorch");
        return Attention(c).backward();
      });
}

}  // namespace dtplan::aten
