#include "planner/ops/aten/attention.h"

#include <cmath>

#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

/// How many of the heads of `by_query` share each head of `by_key`.
int64_t heads_in_group(Value by_query, Value by_key) {
  if (by_query.rank() < 3 || by_key.rank() < 3 || by_key.size(-3) == 0 ||
      by_query.size(-3) <= by_key.size(-3))
    return 1;
  require(by_query.size(-3) % by_key.size(-3) == 0, "{} query heads cannot share {} key heads",
          by_query.size(-3), by_key.size(-3));
  return by_query.size(-3) / by_key.size(-3);
}

/// [..., heads, rows, columns] as [..., key heads, group, rows, columns].
Value in_head_groups(Value x, int64_t group) {
  if (group == 1 || x.rank() < 3 || x.size(-3) == 1) return unsqueeze(x, -3);
  Shape shape = x.shape();
  shape.end()[-3] /= group;
  shape.insert(shape.end() - 2, group);
  return reshape(x, shape);
}

Value without_head_groups(Value x, int64_t group) {
  Shape shape = x.shape();
  shape.erase(shape.end() - 3);
  if (group > 1) shape.end()[-3] *= group;
  return reshape(x, shape);
}

void keep_keys_whole(Value by_key) {
  Trace::keep_whole(by_key, -1);
  Trace::keep_whole(by_key, -2);
}

double attention_scale(const Call& call, Value query) {
  return call.real_or("scale", 1 / std::sqrt(static_cast<double>(query.size(-1))));
}

/// A softmax over the keys. A row that is masked out entirely has zero weights, and finite gradients.
struct RowSoftmax {
  /// A sink is one more score in each row, which has no value to add.
  RowSoftmax(Value scores, const std::optional<Value>& sinks)
      : peak(amax(scores, {-1}, KeepDims::yes)), weights(scores), normalizer(scores) {
    if (sinks) peak = maximum(peak, *sinks);
    const Value shift = detached(where(abs(peak) < kInfinity, peak, 0));
    weights = exp(scores - shift);
    Value total = sum(weights, {-1}, KeepDims::yes);
    if (sinks) total = total + exp(*sinks - shift);
    total = where(equal(total, 0), 1, total);
    weights = weights / total;
    normalizer = log(total) + shift;
  }

  Value peak, weights, normalizer;
};

Value dropout_key_for(const Call& call) {
  if (call.real_or("dropout_p", 0) == 0) return cast(0, DType::int64);
  for (const char* name : {"philox_seed", "rng_state"}) {
    if (call.has(name)) return cast(select(reshape(call[name], {-1}), 0, 0), DType::int64);
  }
  return cast(uniform({}) * 0x1p52, DType::int64);
}

std::vector<Value> without_mask(const Call& c) {
  const Attention::Gradients gradients = Attention(c).backward();
  return {gradients.query, gradients.key, gradients.value};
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
           const Attention::Gradients of = Attention(c).backward();
           const bool wants_mask = c.reals("grad_input_mask", 4)[3] != 0;
           return Results{of.query, of.key, of.value, wants_mask ? of.mask : absent(of.query.dtype())};
         });
}

/// One operator for what PyTorch has only in several kernels, or in none.
void define_general_attention(Registry& r) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? sinks, Tensor? segments, "
      "float dropout_p=0, bool is_causal=False, float? scale, float softcap=0, int window=0, int chunk=0, "
      "Tensor? philox_seed";
  r.define(fmt::format("dtplan::attention({})", shared), {OpKind::attention}, [](const Call& c) -> Results {
    const auto [output, normalizer] = Attention(c).forward();
    return {output, normalizer};
  });
  r.define(fmt::format("dtplan::attention_backward(Tensor grad_out, {}, Tensor out, Tensor logsumexp, "
                       "Tensor? grad_logsumexp, bool mask_needs_grad=False)",
                       shared),
           {OpKind::attention, OpForm::backward}, [](const Call& c) {
             require(c.real("dropout_p") == 0 || c.has("philox_seed"),
                     "with dropout, it and its forward op must be given one philox_seed");
             const Attention::Gradients of = Attention(c).backward();
             std::vector<Value> gradients = {of.query, of.key, of.value, of.sinks};
             if (c.flag("mask_needs_grad")) gradients.push_back(of.mask);
             return gradients;
           });
}

/// The two halves of attention. A custom operator that puts other ops between them is one fused kernel, as
/// flex_attention is with its score and mask functions.
void define_attention_halves(Registry& r) {
  r.define("dtplan::attention_scores(Tensor query, Tensor key, float? scale)", [](const Call& c) {
    const Value query = c["query"];
    const Value key = c["key"];
    require(query.rank() >= 2 && key.rank() >= 2, "query and key must have rows and features");
    const int64_t group = heads_in_group(query, key);
    keep_keys_whole(key);
    const Value scores = einsum("...gqd,...kd->...gqk", {in_head_groups(widen(query), group), widen(key)});
    return without_head_groups(scores * attention_scale(c, query), group);
  });
  r.define(
      "dtplan::attend(Tensor scores, Tensor value, bool is_causal=False, int window=0, int chunk=0, "
      "float density=1)",
      [](const Call& c) -> Results {
        const Value scores = widen(c["scores"]);
        const Value value = c["value"];
        require(scores.rank() >= 2 && value.rank() >= 2, "scores and value must have rows and columns");
        require(c.real("density") >= 0 && c.real("density") <= 1, "density must be from 0 to 1");
        const int64_t group = heads_in_group(scores, value);
        const Band band = Band::of(c);
        keep_keys_whole(value);
        band.mark(scores);
        Trace::mark_sparse(c.real("density"));
        const RowSoftmax rows(band.applied_to(scores), std::nullopt);
        const Value output =
            einsum("...gqk,...kd->...gqd", {in_head_groups(rows.weights, group), widen(value)});
        return {cast(without_head_groups(output, group), value.dtype()),
                squeeze(where(equal(rows.peak, -kInfinity), -kInfinity, rows.normalizer), {-1}),
                squeeze(rows.peak, {-1})};
      });
}

}  // namespace

Band Band::of(const Call& call) {
  const Band band{call.flag("is_causal"), call.integer_or("window", 0), call.integer_or("chunk", 0)};
  require(band.window >= 0 && band.chunk >= 0, "window and chunk cannot be negative; 0 is no limit");
  return band;
}

void Band::mark(Value by_row) const {
  Trace::mark_attention();
  Trace::mark_band(window, chunk);
  if (is_causal) Trace::mark_causal_rows(by_row, -2);
}

Value Band::applied_to(Value scores) const {
  if (!is_causal && window == 0 && chunk == 0) return scores;
  const Value key = iota_along(scores.shape(), -1);
  const Value row = iota_along(scores.shape(), -2);
  std::optional<Value> is_seen;
  const auto only_if = [&](Value holds) { is_seen = is_seen ? *is_seen & holds : holds; };
  if (is_causal) only_if(key <= row);
  if (window > 0) only_if(row - window < key);
  if (window > 0 && !is_causal) only_if(key - window < row);
  if (chunk > 0) only_if(equal(row / chunk, key / chunk));
  return where(is_seen.value_or(true), scores, -kInfinity);
}

Attention::Attention(const Call& call, const Operands& operands)
    : call_(call),
      query_(operands.query),
      key_(operands.key),
      value_(operands.value),
      mask_(operands.mask),
      band_(operands.band),
      dropout_key_(dropout_key_for(call)),
      group_(heads_in_group(query_, key_)) {
  require(query_.rank() >= 2 && key_.rank() >= 2 && value_.rank() >= 2 && query_.size(-1) == key_.size(-1) &&
              key_.size(-2) == value_.size(-2),
          "query {}, key {} and value {} do not fit together", to_string(query_.shape()),
          to_string(key_.shape()), to_string(value_.shape()));
  require(!call.has("sinks") || (query_.rank() >= 3 && call["sinks"].shape() == Shape{query_.size(-3)}),
          "sinks must be a vector with one score for each query head");
  require(
      !call.has("segments") || (query_.rank() == 4 && query_.size(2) == key_.size(-2) &&
                                call["segments"].rank() == 2 && call["segments"].size(1) == query_.size(2)),
      "segments must be [batch, rows], for as many keys as rows");
  require(call.real_or("softcap", 0) >= 0, "softcap cannot be negative; 0 is no cap");
  keep_keys_whole(key_);
  keep_keys_whole(value_);
  band_.mark(query_);
}

Attention::Attention(const Call& call)
    : Attention(call, {call["query"], call["key"], call["value"],
                       call.optional(call.has("attn_bias") ? "attn_bias" : "attn_mask"), Band::of(call)}) {}

std::pair<Value, Value> Attention::forward() const {
  const RowSoftmax rows(masked(capped_scores()), sinks());
  const Value output = einsum("...gqk,...kd->...gqd", {dropped(rows.weights), widen(value_)});
  return {cast(ungrouped(output), query_.dtype()), squeeze(ungrouped(rows.normalizer), {-1})};
}

Attention::Gradients Attention::backward() const {
  return backward(call_[call_.has("grad_out") ? "grad_out" : "grad_out_"], call_["out"], call_["logsumexp"]);
}

Attention::Gradients Attention::backward(Value upstream, Value output, Value normalizer) const {
  const auto by_row = [&](Value x) { return grouped(unsqueeze(slice(x, -1, 0, query_.size(-2)), -1)); };
  upstream = grouped(widen(upstream));
  normalizer = by_row(normalizer.rank() == query_.rank() ? squeeze(normalizer, {-1}) : normalizer);
  const Value capped = capped_scores();
  const std::optional<Value> sink = sinks();
  Value weights = exp(masked(capped) - normalizer);
  // Where a mask adds the least float to a whole row, the row's sum is lost in the rounding of its
  // log-sum-exp. PyTorch's kernels live with that; dtplan's operator stands in for a plain softmax.
  if (mask_ && is_floating(mask_->dtype()) && !sink && call_.has("mask_needs_grad")) {
    const Value total = sum(weights, {-1}, KeepDims::yes);
    weights = weights / where(equal(total, 0), 1, total);
  }
  Value baseline = sum(upstream * grouped(widen(output)), {-1}, KeepDims::yes);
  if (call_.has("grad_logsumexp")) baseline = baseline - by_row(call_["grad_logsumexp"]);
  const Value of_scores =
      weights * (dropped(einsum("...gqd,...kd->...gqk", {upstream, widen(value_)})) - baseline);
  Value of_product = of_scores * scale();
  if (const double cap = call_.real_or("softcap", 0); cap > 0)
    of_product = of_product * (1 - capped * capped / (cap * cap));

  const auto like = [](Value gradient, Value of) { return cast(sum_to(gradient, of.shape()), of.dtype()); };
  Gradients gradients{like(ungrouped(einsum("...gqk,...kd->...gqd", {of_product, widen(key_)})), query_),
                      like(einsum("...gqk,...gqd->...kd", {of_product, grouped(widen(query_))}), key_),
                      like(einsum("...gqk,...gqd->...kd", {dropped(weights), upstream}), value_),
                      mask_ ? like(ungrouped(of_scores), *mask_) : absent(query_.dtype()),
                      absent(query_.dtype())};
  if (sink) {
    const Value of_sinks = sum_to(ungrouped(-exp(*sink - normalizer) * baseline), {query_.size(-3), 1, 1});
    gradients.sinks = cast(reshape(of_sinks, {query_.size(-3)}), call_["sinks"].dtype());
  }
  return gradients;
}

double Attention::scale() const { return attention_scale(call_, query_); }
Value Attention::grouped(Value x) const { return in_head_groups(x, group_); }
Value Attention::ungrouped(Value x) const { return without_head_groups(x, group_); }

std::optional<Value> Attention::sinks() const {
  if (!call_.has("sinks")) return std::nullopt;
  return grouped(reshape(cast(call_["sinks"], compute_type(query_.dtype())), {query_.size(-3), 1, 1}));
}

Value Attention::capped_scores() const {
  const Value scores = einsum("...gqd,...kd->...gqk", {grouped(widen(query_)), widen(key_)}) * scale();
  const double cap = call_.real_or("softcap", 0);
  return cap > 0 ? tanh(scores / cap) * cap : scores;
}

Value Attention::masked(Value scores) const {
  scores = band_.applied_to(scores);
  if (call_.has("segments")) {
    const Value ids = call_["segments"];
    const int64_t rows = ids.size(1);
    Trace::keep_whole(ids, 1);
    // The rows' ids are looked up, so that the rows can be split while the keys stay whole.
    const Value of_rows = reshape(take_along(ids, 1, iota(rows)), {ids.size(0), 1, 1, rows, 1});
    scores = where(equal(of_rows, reshape(ids, {ids.size(0), 1, 1, 1, rows})), scores, -kInfinity);
  }
  if (!mask_) return scores;
  const Value bias = grouped(with_rank(*mask_, 2));
  return bias.dtype() == DType::boolean ? where(bias, scores, -kInfinity)
                                        : scores + cast(bias, scores.dtype());
}

Value Attention::dropped(Value weights) const {
  const double rate = call_.real_or("dropout_p", 0);
  return rate == 0 ? weights : where(uniform(weights.shape(), dropout_key_) < rate, 0, weights / (1 - rate));
}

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
  define_general_attention(registry);
  define_attention_halves(registry);
}

}  // namespace dtplan::aten
