#include "planner/models/decoder/decoder.h"

#include <cmath>

#include "planner/base/hash.h"
#include "planner/models/decoder/experts.h"
#include "planner/models/decoder/layers.h"
#include "planner/models/decoder/rotary.h"

namespace dtplan::models {
namespace {

class DecoderWriter {
 public:
  explicit DecoderWriter(const DecoderConfig& config) : config_(config), tape_(config.is_training) {}

  Graph write() {
    const TensorType text{{config_.batch, config_.length}, DType::int64};
    const Var ids = tape_.input("input_ids", text);
    const Var labels = config_.is_training ? tape_.input("labels", text) : Var{};
    tape_.enter(config_.is_gpt2 ? "transformer.wte" : "model.embed_tokens");
    const Var table = parameter("weight", {config_.vocabulary, config_.width});
    const Var embedded = embedding(table, ids, config_.padding_token);
    const Var hidden = config_.is_gpt2 ? gpt2_stack(embedded) : llama_stack(embedded);
    tape_.enter("lm_head");
    const Var head = config_.ties_embeddings ? table : parameter("weight", table.shape());
    const Var logits = project(hidden, transpose(head, 0, 1), {});
    if (!config_.is_training) return tape_.finish(logits, "logits");
    const Var loss = next_token_loss(logits, labels, config_);
    const bool balances = config_.balance_weight != 0 && !loads_.empty();
    return tape_.finish(balances ? loss + load_balancing_loss(loads_) * config_.balance_weight : loss,
                        "loss");
  }

 private:
  Var parameter(const std::string& name, const Shape& shape) {
    return tape_.parameter(name, {shape, config_.dtype});
  }

  Var linear(const std::string& path, Var x, int64_t width, bool has_bias) {
    tape_.enter(path);
    const Var weight = config_.is_gpt2 ? parameter("weight", {x.size(-1), width})
                                       : transpose(parameter("weight", {width, x.size(-1)}), 0, 1);
    return project(x, weight, has_bias ? parameter("bias", {width}) : Var{});
  }

  Var norm(const std::string& path, Var x) {
    tape_.enter(path);
    const Var weight = parameter("weight", {x.size(-1)});
    return config_.has_gpt_blocks
               ? layer_norm(x, weight, parameter("bias", {x.size(-1)}), config_.norm_epsilon)
               : rms_norm(x, weight, config_.norm_epsilon);
  }

  Var by_heads(Var x) const {
    return view(x, {config_.batch, config_.length, x.size(-1) / config_.head_width, config_.head_width});
  }

  /// From [batch, heads, rows, features] to [batch, rows, heads x features].
  Var attend(Var query, Var key, Var value, int depth) {
    const int64_t window = config_.layers[depth].window;
    const Var mask = window == 0 || window >= config_.length
                         ? Var{}
                         : memoized(masks_, window, [&] { return window_mask(tape_, window, config_); });
    double scale = config_.scales_scores ? 1 / std::sqrt(static_cast<double>(config_.head_width)) : 1;
    if (config_.scales_by_depth) scale /= depth + 1;
    const Var mixed = attention(query, key, value, mask, scale, config_);
    return view(transpose(mixed, 1, 2), {config_.batch, config_.length, query.size(1) * config_.head_width});
  }

  Var llama_attention(const std::string& path, Var x, const Rotary& rotary, int depth) {
    const auto heads_of = [&](const std::string& letter, int64_t heads) {
      Var split = by_heads(linear(fmt::format("{}.{}_proj", path, letter), x, heads * config_.head_width,
                                  config_.has_qkv_bias));
      if (letter == "v") return transpose(split, 1, 2);
      if (config_.normalizes_heads) split = norm(fmt::format("{}.{}_norm", path, letter), split);
      // The gradient that comes back through the rotation is not contiguous.
      return transpose(with_copied_gradient(split), 1, 2);
    };
    const DecoderLayer& layer = config_.layers[depth];
    Var query = heads_of("q", layer.heads);
    Var key = heads_of("k", layer.key_heads);
    const Var value = heads_of("v", layer.key_heads);
    tape_.enter(path);
    query = rotary.rotate(query);
    key = rotary.rotate(key);
    return linear(path + ".o_proj", attend(query, key, value, depth), config_.width, config_.has_output_bias);
  }

  Var plain_mlp(const std::string& path, Var x, const DecoderLayer& layer) {
    const Var wide = linear(path + ".c_fc", x, layer.mlp_width, config_.has_mlp_bias);
    return linear(path + ".c_proj", activate(wide, config_), config_.width, config_.has_mlp_bias);
  }

  Var llama_mlp(const std::string& path, Var x, const DecoderLayer& layer) {
    if (layer.experts > 0) return mixture_of_experts(x, path, config_, layer, loads_);
    if (config_.has_gpt_blocks) return plain_mlp(path, x, layer);
    const Var gate = activate(linear(path + ".gate_proj", x, layer.mlp_width, config_.has_mlp_bias), config_);
    const Var gated = gate * linear(path + ".up_proj", x, layer.mlp_width, config_.has_mlp_bias);
    return linear(path + ".down_proj", gated, config_.width, config_.has_mlp_bias);
  }

  Var llama_stack(Var x) {
    x = dropout(x, config_.embedding_dropout);
    tape_.enter("model.rotary_emb");
    const Rotary rotary(tape_, config_);
    for (int depth = 0; depth < count(config_.layers); ++depth) {
      const std::string path = fmt::format("model.layers.{}", depth);
      x = x + dropout(llama_attention(path + ".self_attn", norm(path + ".input_layernorm", x), rotary, depth),
                      config_.residual_dropout);
      x = x + dropout(llama_mlp(path + ".mlp", norm(path + ".post_attention_layernorm", x),
                                config_.layers[depth]),
                      config_.residual_dropout);
    }
    return norm("model.norm", x);
  }

  Var gpt2_attention(const std::string& path, Var x, int depth) {
    const Var all = linear(path + ".c_attn", x, 3 * config_.width, true);
    tape_.enter(path);
    std::vector<Var> parts;
    for (int64_t start = 0; start < all.size(-1); start += config_.width)
      parts.push_back(transpose(by_heads(slice(all, start, start + config_.width)), 1, 2));
    return linear(path + ".c_proj", attend(parts[0], parts[1], parts[2], depth), config_.width, true);
  }

  Var gpt2_stack(Var x) {
    tape_.enter("transformer.wpe");
    const Var table = parameter("weight", {config_.positions, config_.width});
    x = dropout(x + embedding(table, tape_.call("arange", {{"end", config_.length}})),
                config_.embedding_dropout);
    for (int depth = 0; depth < count(config_.layers); ++depth) {
      const std::string path = fmt::format("transformer.h.{}", depth);
      x = x +
          dropout(gpt2_attention(path + ".attn", norm(path + ".ln_1", x), depth), config_.residual_dropout);
      x = x + dropout(plain_mlp(path + ".mlp", norm(path + ".ln_2", x), config_.layers[depth]),
                      config_.residual_dropout);
    }
    return norm("transformer.ln_f", x);
  }

  const DecoderConfig& config_;
  Tape tape_;
  std::map<int64_t, Var> masks_;
  std::vector<ExpertLoad> loads_;
};

/// Parameters were declared where they are used, but a graph's inputs have the first ids.
Graph with_inputs_first(Graph graph) {
  std::vector<TensorId> new_ids(graph.tensors.size());
  std::vector<Tensor> tensors;
  for (const bool is_input : {true, false}) {
    for (TensorId id = 0; id < count(new_ids); ++id) {
      if ((graph.tensors[id].producer == kNone) != is_input) continue;
      new_ids[id] = count(tensors);
      tensors.push_back(graph.tensors[id]);
    }
  }
  graph.tensors = std::move(tensors);
  for (GraphInput& input : graph.inputs) input.tensor = new_ids[input.tensor];
  for (GraphOutput& output : graph.outputs) output.tensor = new_ids[output.tensor];
  for (auto& [name, id] : graph.by_name) id = new_ids[id];
  for (Node& node : graph.nodes) {
    for (TensorId& id : node.inputs) id = new_ids[id];
    for (TensorId& id : node.outputs) id = new_ids[id];
  }
  return graph;
}

}  // namespace

Graph decoder_graph(const DecoderConfig& config) { return with_inputs_first(DecoderWriter(config).write()); }

}  // namespace dtplan::models
