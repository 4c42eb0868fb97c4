#include <cmath>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// Attention as a fused kernel runs it: split on batch, heads or query rows, never on keys or features.
/// Query heads are viewed as [key heads, group], which covers grouped-query attention and the plain kind.
class Attention {
 public:
  explicit Attention(const Call& call)
      : call_(call),
        query_(call["query"]),
        key_(call["key"]),
        value_(call["value"]),
        dropout_key_(key_for(call)) {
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
    Trace::mark_attention();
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

  /// The gradients of the query, the key, the value, and the mask if there is one.
  std::vector<Value> backward() const {
    const Value upstream = grouped(widen(call_[call_.has("grad_out") ? "grad_out" : "grad_out_"]));
    Value normalizer = call_["logsumexp"];
    if (normalizer.rank() == query_.rank()) normalizer = squeeze(normalizer, {-1});
    const Value weights = exp(scores() - grouped(unsqueeze(slice(normalizer, -1, 0, query_.size(-2)), -1)));
    const Value baseline = sum(upstream * grouped(widen(call_["out"])), {-1}, KeepDims::yes);
    const Value of_scores =
        weights * (dropped(einsum("...gqd,...kd->...gqk", {upstream, widen(value_)})) - baseline);
    const Value logits = of_scores * scale();
    const auto like = [](Value gradient, Value of) { return cast(sum_to(gradient, of.shape()), of.dtype()); };
    return {like(ungrouped(einsum("...gqk,...kd->...gqd", {logits, widen(key_)})), query_),
            like(einsum("...gqk,...gqd->...kd", {logits, grouped(widen(query_))}), key_),
            like(einsum("...gqk,...gqd->...kd", {dropped(weights), upstream}), value_),
            mask() ? like(ungrouped(of_scores), *mask()) : absent(query_.dtype())};
  }

  /// What the backward kernel needs to draw the same dropout mask.
  Value dropout_key() const { return dropout_key_; }

 private:
  static Value key_for(const Call& call) {
    if (call.real("dropout_p") == 0) return cast(0, DType::int64);
    if (!call.has("philox_seed")) return cast(uniform({}) * 0x1p52, DType::int64);
    return select(reshape(call["philox_seed"], {-1}), 0, 0);
  }

  std::optional<Value> mask() const {
    return call_.has("attn_bias") ? call_["attn_bias"] : call_.optional("attn_mask");
  }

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
    if (!mask()) return logits;
    const Value bias = grouped(with_rank(*mask(), 2));
    return bias.dtype() == DType::boolean ? where(bias, logits, -kInfinity)
                                          : logits + cast(bias, logits.dtype());
  }

  Value dropped(Value weights) const {
    const double rate = call_.real("dropout_p");
    return rate == 0 ? weights
                     : where(uniform(weights.shape(), dropout_key_) < rate, 0, weights / (1 - rate));
  }

  const Call& call_;
  Value query_, key_, value_, dropout_key_;
  int64_t group_ = 1;
};

std::vector<Value> without_mask(const Call& c) {
  std::vector<Value> gradients = Attention(c).backward();
  gradients.pop_back();
  return gradients;
}

/// The flash and cuDNN kernels also return what their backward passes want of variable-length batches.
Results with_bookkeeping(const Call& c, bool is_cudnn) {
  const Attention attention(c);
  const auto [output, normalizer] = attention.forward();
  const Value none = absent(DType::int32);
  return {output,
          is_cudnn ? unsqueeze(normalizer, -1) : normalizer,
          none,
          none,
          cast(c["query"].size(-2), DType::int64),
          cast(c["key"].size(-2), DType::int64),
          full(is_cudnn ? Shape{} : Shape{2}, attention.dropout_key(), DType::int64),
          cast(0, DType::int64),
          absent(output.dtype())};
}

Results memory_efficient(const Call& c) {
  constexpr int64_t kRowBlock = 32;  // This kernel pads the rows' log-sum-exp.
  const Attention attention(c);
  const auto [output, normalizer] = attention.forward();
  const int64_t rows = normalizer.size(-1);
  const int64_t padded = c.flag("compute_log_sumexp") ? ceil_div(rows, kRowBlock) * kRowBlock : 0;
  return {output, pad(normalizer, -1, 0, padded - rows, kInfinity), attention.dropout_key(),
          cast(0, DType::int64)};
}

void define_cuda_variants(Registry& r) {
  const auto define = [&](std::string_view kernel, OpForm form, std::string_view rest, BodyWriter body) {
    r.define(fmt::format("_scaled_dot_product_{}(Tensor query, Tensor key, Tensor value, {}, float "
                         "dropout_p=0, bool is_causal=False, float? scale)",
                         kernel, rest),
             {OpKind::attention, form}, std::move(body));
  };
  const std::string saved = "Tensor out, Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, ";
  const std::string lengths =
      "Tensor? cum_seq_q, Tensor? cum_seq_k, Scalar max_q, Scalar max_k, Tensor grad_out";
  define("flash_attention", OpForm::forward, "bool return_debug_mask=False",
         [](const Call& c) { return with_bookkeeping(c, false); });
  define("flash_attention_backward", OpForm::backward, saved + lengths, without_mask);
  define("cudnn_attention", OpForm::forward,
         "Tensor? attn_bias, bool compute_log_sumexp, bool return_debug_mask=False",
         [](const Call& c) { return with_bookkeeping(c, true); });
  define("cudnn_attention_backward", OpForm::backward, saved + lengths + ", Tensor? attn_bias", without_mask);
  define("efficient_attention", OpForm::forward, "Tensor? attn_bias, bool compute_log_sumexp",
         memory_efficient);
  define("efficient_attention_backward", OpForm::backward,
         saved + "Tensor grad_out_, Tensor? attn_bias, bool[] grad_input_mask", [](const Call& c) {
           std::vector<Value> gradients = Attention(c).backward();
           if (c.reals("grad_input_mask", 4)[3] == 0) gradients[3] = absent(gradients[0].dtype());
           return gradients;
         });
}

}  // namespace

void define_attention(Registry& registry) {
  registry.define(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p=0, bool is_causal=False, float? scale, bool enable_gqa=False)",
      {OpKind::attention}, [](const Call& c) { return Attention(c).forward().first; });
  registry.define(
      "_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, "
      "float dropout_p=0, bool is_causal=False, Tensor? attn_mask, float? scale)",
      {OpKind::attention}, [](const Call& c) -> Results {
        const auto [output, normalizer] = Attention(c).forward();
        return {output, normalizer};
      });
  registry.define(
      "_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, Tensor key, "
      "Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, Tensor? attn_mask, "
      "float? scale)",
      {OpKind::attention, OpForm::backward}, [](const Call& c) {
        require(c.real("dropout_p") == 0, "this kernel has no dropout, as in PyTorch");
        return without_mask(c);
      });
  define_cuda_variants(registry);
}

}  // namespace dtplan::aten
