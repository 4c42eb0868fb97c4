#include "planner/ops/aten/attention.h"

/// FlashAttention's own interface. Its tensors are [batch, rows, heads, features], or, with the offsets at
/// which packed sequences begin, [rows, heads, features]. Its diagonal runs into each sequence's last key.
namespace dtplan::aten {
namespace {

/// What the call's operator names the arguments that differ.
struct FlashNames {
  const char *query_offsets, *key_offsets, *normalizer;
};
constexpr FlashNames kAtenNames{"cum_seq_q", "cum_seq_k", "logsumexp"};
constexpr FlashNames kVarlenNames{"cu_seq_q", "cu_seq_k", "lse"};

Value heads_first(Value x) { return transpose(x, -3, -2); }

/// How many keys a row sees before its own and after it. A negative number is no limit.
std::pair<int64_t, int64_t> flash_reach(const Call& c) {
  std::vector<int64_t> reach = {c.integer_or("window_size_left", -1), c.integer_or("window_size_right", -1)};
  if (c.has("window_size")) reach = c.integers("window_size");
  require(reach.size() == 2, "window_size must be the keys to the left and those to the right");
  const int64_t longest = std::max(c["query"].size(-3), c["key"].size(-3));
  return {std::min(reach[0], longest), c.flag("is_causal") ? 0 : std::min(reach[1], longest)};
}

/// [rows, keys]. Rows after the last sequence see nothing.
std::optional<Value> flash_mask(const Call& c, const FlashNames& names) {
  const auto [left, right] = flash_reach(c);
  const bool is_packed = c["query"].rank() == 3;
  if (!is_packed && left < 0 && right < 0) return std::nullopt;
  const int64_t rows = c["query"].size(-3);
  const int64_t keys = c["key"].size(-3);
  const Value row = unsqueeze(iota(rows), 1);
  const Value key = iota(keys);
  Value is_seen = true;
  Value diagonal = row + (keys - rows);
  if (is_packed) {
    require(c.has(names.query_offsets) && c.has(names.key_offsets) && c[names.query_offsets].rank() == 1 &&
                c[names.query_offsets].shape() == c[names.key_offsets].shape() &&
                c[names.query_offsets].size(0) >= 2,
            "{} and {} must be vectors of one length, with each sequence's start and then the last one's end",
            names.query_offsets, names.key_offsets);
    const Value of_rows = cast(c[names.query_offsets], DType::int64);
    const Value of_keys = cast(c[names.key_offsets], DType::int64);
    Trace::keep_whole(of_rows, 0);
    Trace::keep_whole(of_keys, 0);
    const Value is_past = row >= slice(of_rows, 0, 1, of_rows.size(0) - 1);
    const Value sequence = sum(cast(is_past, DType::int64), {1}, KeepDims::yes);
    const Value row_end = take_along(of_rows, 0, sequence + 1);
    const Value key_end = take_along(of_keys, 0, sequence + 1);
    is_seen = (row < row_end) & (key >= take_along(of_keys, 0, sequence)) & (key < key_end);
    diagonal = row + (key_end - row_end);
  }
  if (left >= 0) is_seen = is_seen & (key >= diagonal - left);
  if (right >= 0) is_seen = is_seen & (key <= diagonal + right);
  return is_seen;
}

Attention flash_attention(const Call& c, const FlashNames& names) {
  for (const char* name : {"seqused_k", "block_table", "alibi_slopes"})
    require(!c.has(name), "{} is not supported; flex_attention or a mask can do the same", name);
  const int rank = c["query"].rank();
  require((rank == 3 || rank == 4) && c["key"].rank() == rank && c["value"].rank() == rank,
          "query, key and value must all have 3 dims, or all 4");
  const Value query = heads_first(c["query"]);
  Attention attention(c, {query, heads_first(c["key"]), heads_first(c["value"]), flash_mask(c, names), {}});
  // The lengths are data, so each sequence is priced as if it were the longest.
  const auto [left, right] = flash_reach(c);
  const int64_t window = left < 0 || right < 0 ? 0 : std::max(left, right) + 1;
  Band{right == 0 && query.size(-2) == c["key"].size(-3), window,
       rank == 3 ? std::max<int64_t>(0, c.integer("max_k")) : 0}
      .mark(query);
  return attention;
}

std::vector<Value> flash_forward(const Call& c, const FlashNames& names) {
  const Attention attention = flash_attention(c, names);
  const auto [output, normalizer] = attention.forward();
  return {heads_first(output), normalizer, full({2}, attention.dropout_key(), DType::uint64)};
}

Results flash_backward(const Call& c, const FlashNames& names) {
  const Attention attention = flash_attention(c, names);
  const Attention::Gradients of =
      attention.backward(heads_first(c["grad_out"]), heads_first(c["out"]), c[names.normalizer]);
  return {heads_first(of.query), heads_first(of.key), heads_first(of.value)};
}

}  // namespace

// None is of OpKind::attention, which promises scaled_dot_product_attention's layout.
void define_varlen_attention(Registry& r) {
  const std::string aten =
      "Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? cum_seq_k, int max_q, int max_k, "
      "float dropout_p=0, bool is_causal=False, float? scale, int? window_size_left, int? window_size_right";
  r.define(fmt::format("_flash_attention_forward({}, bool return_debug_mask=False, Tensor? seqused_k, "
                       "Tensor? alibi_slopes, Tensor? block_table, int? num_splits)",
                       aten),
           [](const Call& c) {
             std::vector<Value> results = flash_forward(c, kAtenNames);
             results.insert(results.end(), {cast(0, DType::uint64), absent(results[0].dtype())});
             return results;
           });
  r.define(fmt::format("_flash_attention_backward(Tensor grad_out, {}, Tensor out, Tensor logsumexp, "
                       "Tensor rng_state, Tensor? unused)",
                       aten),
           [](const Call& c) { return flash_backward(c, kAtenNames); });

  const std::string varlen =
      "Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor? cu_seq_k, int max_q, int max_k, "
      "bool is_causal=False, float? scale, int[]? window_size";
  r.define(fmt::format("torch_attn::_varlen_attn({}, bool enable_gqa=False, Tensor? seqused_k, "
                       "Tensor? block_table, int? num_splits)",
                       varlen),
           [](const Call& c) { return flash_forward(c, kVarlenNames); });
  r.define(fmt::format("torch_attn::_varlen_attn_backward(Tensor grad_out, {}, Tensor out, Tensor lse, "
                       "Tensor? rng_state)",
                       varlen),
           [](const Call& c) { return flash_backward(c, kVarlenNames); });
}

}  // namespace dtplan::aten
