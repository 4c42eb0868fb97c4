#include "planner/models/decoder/attention.h"

#include <algorithm>
#include <limits>

namespace dtplan::models {
namespace {

using QkNorm = AttentionConfig::QkNorm;

Var counting(ModuleWriter& writer, int64_t end) {
  return writer.call("arange", {{"end", end}, {"dtype", DType::float32}});
}

/// A graph holds no data, so the vector is joined from one factory call for each run of equal values.
Var vector_of(ModuleWriter& writer, const std::vector<double>& values) {
  std::vector<Var> runs;
  for (auto start = values.begin(); start != values.end();) {
    const auto end = std::find_if(start, values.end(), [&](double value) { return value != *start; });
    runs.push_back(writer.call(
        "full", {{"size", Shape{end - start}}, {"fill_value", *start}, {"dtype", DType::float32}}));
    start = end;
  }
  return writer.cat(runs);
}

Var frequencies_of(ModuleWriter& writer, const Rope& rope) {
  const Var index = counting(writer, rope.width / 2);
  const Var plain = writer.call(
      "pow.Scalar", {{"self", rope.theta}, {"exponent", index * (-2 / static_cast<double>(rope.width))}});
  if (!rope.divisors.empty()) return plain / vector_of(writer, rope.divisors);
  if (rope.scaling == Rope::uniform) return scaled(plain, 1 / rope.factor);
  const Var along = rope.scaling == Rope::by_index ? index : plain;
  const Var ramp = (along + -rope.divided_at) * (1 / (rope.kept_at - rope.divided_at));
  const Var kept = ramp.call("clamp", {{"min", 0.0}, {"max", 1.0}});
  return plain * (kept * (1 - 1 / rope.factor) + 1 / rope.factor);
}

/// Each is [batch, heads, rows, features].
struct Heads {
  Var query, key, value;
};

/// From [batch, rows, features] to [batch, rows, heads, features]. As transformers does, it leaves the number
/// of heads open, which tells `emit` that shards can pass here.
Var by_heads(Var x, int64_t head_width) { return x.view({x.size(0), x.size(1), -1, head_width}); }

Heads plain_heads(ModuleWriter& writer, Var x, const AttentionConfig& config, const RotaryTables& rotary) {
  const ModulePaths& paths = writer.paths();
  const NormConfig& norm = writer.config().norm;
  const int64_t key_width = config.key_heads * config.head_width;
  const Shape widths = {config.heads * config.head_width, key_width, key_width};
  std::vector<Var> fused;
  if (!paths.qkv.empty())
    fused = writer.linear(paths.qkv, x, widths[0] + 2 * key_width, config.has_qkv_bias).split(widths);
  const auto heads_of = [&](int part, const std::string& name, const std::string& norm_name) {
    const QkNorm kind = norm_name.empty() ? QkNorm::none : config.qk_norm;
    Var flat = fused.empty() ? writer.linear(name, x, widths[part], config.has_qkv_bias) : fused[part];
    if (kind == QkNorm::projection) flat = writer.norm(norm_name, flat, norm);
    const Var split = by_heads(flat, config.head_width);
    return (kind == QkNorm::head ? writer.norm(norm_name, split, norm) : split).transpose(1, 2);
  };
  Heads heads{heads_of(0, paths.query, paths.query_norm), heads_of(1, paths.key, paths.key_norm),
              heads_of(2, paths.value, "")};
  for (Var* part : {&heads.query, &heads.key}) {
    if (config.rope) *part = rotary.rotate(*part, *config.rope);
    if (config.qk_norm == QkNorm::unweighted) *part = rms_normalized(*part, norm.epsilon).to(x.dtype());
  }
  return heads;
}

/// DeepSeek-V2's multi-head latent attention, in the form for training, where keys and values are expanded.
Heads latent_heads(ModuleWriter& writer, Var x, const AttentionConfig& config, const LatentConfig& latent,
                   const RotaryTables& rotary) {
  NormConfig norm = writer.config().norm;
  norm.epsilon = latent.norm_epsilon;
  const int64_t plain_width = config.head_width - latent.rotary_width;
  const auto heads_of = [&](const std::string& name, Var source, int64_t second_width) {
    const int64_t width = plain_width + second_width;
    return by_heads(writer.linear(name, source, config.heads * width, false), width)
        .transpose(1, 2)
        .split({plain_width, second_width});
  };
  const auto rotated = [&](Var part) { return config.rope ? rotary.rotate(part, *config.rope) : part; };

  Var source = x;
  if (latent.query_rank > 0) {
    source = writer.linear("q_a_proj", x, latent.query_rank, config.has_qkv_bias);
    source = writer.norm("q_a_layernorm", source, norm);
  }
  const std::vector<Var> query =
      heads_of(latent.query_rank > 0 ? "q_b_proj" : writer.paths().query, source, latent.rotary_width);
  const std::vector<Var> compressed =
      writer.linear("kv_a_proj_with_mqa", x, latent.key_value_rank + latent.rotary_width, config.has_qkv_bias)
          .split({latent.key_value_rank, latent.rotary_width});
  const std::vector<Var> key_value =
      heads_of("kv_b_proj", writer.norm("kv_a_layernorm", compressed[0], norm), latent.value_width);
  const Var shared_key = rotated(compressed[1].unsqueeze(1)).call("expand", {{"size", query[1].shape()}});
  return {writer.cat({query[0], rotated(query[1])}), writer.cat({key_value[0], shared_key}), key_value[1]};
}

Var with_temperature(ModuleWriter& writer, Var query, const AttentionConfig& config) {
  const Var positions = counting(writer, query.size(2)) + config.temperature_offset;
  const Var periods = (positions / config.temperature_period).call("floor");
  return (query * (periods.call("log1p") * config.temperature + 1).unsqueeze(1)).to(query.dtype());
}

Var attend_unfused(ModuleWriter& writer, const Heads& heads, const AttentionConfig& config) {
  if (config.window > 0 || config.chunk > 0 || config.softcap > 0 || config.has_sinks ||
      heads.key.size(1) != heads.query.size(1))
    throw InputError(
        "--unfused-attention builds only plain attention, with as many key heads as query heads; leave it "
        "out");
  const int64_t length = heads.query.size(2);
  Var scores = heads.query.call("matmul", {{"other", heads.key.transpose(2, 3)}}) * config.scale;
  if (config.is_causal) {
    const Var positions = writer.call("arange", {{"end", length}});
    const Var is_later = positions.call("gt.Tensor", {{"other", positions.unsqueeze(1)}});
    scores = scores.call("masked_fill.Scalar",
                         {{"mask", is_later}, {"value", -std::numeric_limits<double>::infinity()}});
  }
  const Var weights = scores.call("_softmax", {{"dim", -1}, {"half_to_float", false}});
  return writer.dropout(weights, config.dropout).call("matmul", {{"other", heads.value}});
}

/// Calls PyTorch's own kernel where that can do it, and else dtplan's operator.
Var attend(ModuleWriter& writer, const Heads& heads, const AttentionConfig& config) {
  const int64_t length = heads.query.size(2);
  if (writer.config().has_unfused_attention) return attend_unfused(writer, heads, config);
  const double rate = writer.config().is_training ? config.dropout : 0;
  const int64_t chunk = config.chunk < length ? config.chunk : 0;
  // A query that is not causal sees the whole window on each side of itself, as it does in transformers.
  const int64_t reach = config.window > 0 && !config.is_causal ? config.window + 1 : config.window;
  const int64_t window = reach < length ? reach : 0;
  Args arguments = {{"query", heads.query}, {"key", heads.key},      {"value", heads.value},
                    {"dropout_p", rate},    {"scale", config.scale}, {"is_causal", config.is_causal}};
  if (window > 0 || chunk > 0 || config.softcap > 0 || config.has_sinks ||
      heads.value.size(-1) != heads.key.size(-1)) {
    const Var sinks = config.has_sinks ? writer.parameter("sinks", {config.heads}) : Var{};
    // The backward op draws the same dropout mask from this seed.
    const Var seed =
        rate == 0 ? Var{} : writer.call("randint", {{"high", int64_t{1} << 52}, {"size", Shape{}}});
    arguments.insert(arguments.end(), {{"sinks", sinks},
                                       {"softcap", config.softcap},
                                       {"window", window},
                                       {"chunk", chunk},
                                       {"philox_seed", seed}});
    return writer.call("dtplan::attention", arguments, 2)[0];
  }
  if (rate > 0) {
    arguments.emplace_back("compute_log_sumexp", true);
    return writer.call("_scaled_dot_product_efficient_attention", arguments, 4)[0];
  }
  return writer.call("_scaled_dot_product_flash_attention_for_cpu", arguments, 2)[0];
}

}  // namespace

void RotaryTables::add(ModuleWriter& writer, const Rope& rope) {
  if (std::ranges::count(tables_, rope, &Table::rope) > 0) return;
  const ModuleWriter::Scope scope(writer, writer.paths().rotary);
  const int64_t length = writer.config().length;
  const Var frequencies = frequencies_of(writer, rope);
  Var angles = counting(writer, length).view({length, 1}) * frequencies;
  if (rope.style == Rope::rotate_half) angles = writer.cat({angles, angles});
  const auto wave = [&](const char* op) {
    const Var values = scaled(angles.call(op), rope.amplitude);
    return (rope.is_in_float32 ? values : values.to(writer.config().dtype))
        .view({1, 1, length, angles.size(1)});
  };
  tables_.push_back({rope, wave("cos"), wave("sin")});
}

Var RotaryTables::rotate(Var x, const Rope& rope) const {
  const Table& table = *std::ranges::find(tables_, rope, &Table::rope);
  OpWriter& writer = *x.writer;
  const int64_t width = rope.width;
  if (width < x.size(-1)) {
    const Var turned = rotate(x.slice(0, width), rope);
    return writer.cat({turned, x.slice(width, x.size(-1))});
  }
  if (rope.style == Rope::rotate_half) {
    const Var straight = x * table.cosines;
    const Var first = x.slice(0, width / 2);
    return (straight + writer.cat({-x.slice(width / 2, width), first}) * table.sines).to(x.dtype());
  }
  // Interleaved pairs come out as halves. Queries and keys are reordered alike, which changes no score.
  const std::vector<Var> pair = rope.style == Rope::halves
                                    ? x.split({width / 2, width / 2})
                                    : std::vector<Var>{x.slice(0, width, 2), x.slice(1, width, 2)};
  const Var first = pair[0] * table.cosines;
  const Var real = first - pair[1] * table.sines;
  const Var second = pair[1] * table.cosines;
  return writer.cat({real, second + pair[0] * table.sines}).to(x.dtype());
}

Var self_attention(ModuleWriter& writer, Var x, const AttentionConfig& config, const RotaryTables& rotary) {
  const ModuleWriter::Scope scope(writer, writer.paths().attention);
  Heads heads = config.latent ? latent_heads(writer, x, config, *config.latent, rotary)
                              : plain_heads(writer, x, config, rotary);
  if (config.temperature != 0) heads.query = with_temperature(writer, heads.query, config);
  const Var mixed = attend(writer, heads, config).transpose(1, 2).view({x.size(0), x.size(1), -1});
  return writer.linear(writer.paths().output, mixed, x.size(-1), config.has_output_bias);
}

}  // namespace dtplan::models
