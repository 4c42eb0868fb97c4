#include "planner/io/graphs/model_config.h"

#include <algorithm>
#include <array>

#include "planner/base/arithmetic.h"
#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/graphs/foreign_keys.h"
#include "planner/io/graphs/rope_config.h"

namespace dtplan::io {
namespace {

using models::Activation;
using models::DecoderConfig;
using models::DecoderLayer;

/// What a model type takes for granted. A size of 0 follows from the other sizes.
struct Family {
  std::string_view type, architecture;
  int64_t key_heads, head_width, positions, window;
  double norm_epsilon, rope_theta;

  bool is(std::string_view start) const { return type.starts_with(start); }
  bool has_experts() const { return is("mixtral") || is("qwen3_moe"); }
};

constexpr std::array<Family, 9> kFamilies = {{
    {"llama", "llamaforcausallm", 0, 0, 2048, 0, 1e-6, 1e4},
    {"mistral", "mistralforcausallm", 8, 0, 131072, 4096, 1e-6, 1e4},
    {"ministral", "ministralforcausallm", 8, 0, 131072, 4096, 1e-6, 1e4},
    {"mixtral", "mixtralforcausallm", 8, 0, 131072, 0, 1e-5, 1e6},
    {"qwen2", "qwen2forcausallm", 32, 0, 32768, 4096, 1e-6, 1e4},
    {"qwen3", "qwen3forcausallm", 32, 128, 32768, 4096, 1e-6, 1e4},
    {"qwen3_moe", "qwen3moeforcausallm", 4, 0, 32768, 4096, 1e-6, 1e4},
    {"starcoder2", "starcoder2forcausallm", 2, 0, 4096, 0, 1e-5, 1e4},
    {"gpt2", "gpt2lmheadmodel", 0, 0, 1024, 0, 1e-5, 0},
}};

const Family* family_named(std::string_view Family::*field, const std::string& name) {
  const auto* const found = std::ranges::find(kFamilies, lowercase(name), field);
  return found == kFamilies.end() ? nullptr : found;
}

/// The class that the checkpoint was saved from, which decides its head.
std::optional<Field> architecture_of(ConfigKeys& keys) {
  const std::optional<Field> given = keys.find("architectures");
  if (!given || given->json().is_string()) return given;
  return given->items().empty() ? std::nullopt : std::optional(given->items().front());
}

const Family& family_of(ConfigKeys& keys) {
  const std::optional<Field> architecture = architecture_of(keys);
  const Field name = keys.find("model_type") || !architecture ? keys["model_type"] : *architecture;
  const Family* family = family_named(&Family::type, name.text());
  if (family == nullptr) family = family_named(&Family::architecture, name.text());
  if (family == nullptr) {
    std::vector<std::string> types;
    for (const Family& known : kFamilies) types.emplace_back(known.type);
    name.fail("'{}' is not one of {}; {}", name.text(), join(types, ", "), kExportAdvice);
  }
  if (architecture && family_named(&Family::architecture, architecture->text()) == nullptr) {
    architecture->fail(
        "'{}' is not the causal language model of type {}, which is all that is built; {}, or plan that "
        "language model with --set architectures=null",
        architecture->text(), family->type, kExportAdvice);
  }
  // transformers' AutoConfig does the same.
  return family->is("mistral") && keys.contains("layer_types") ? *family_named(&Family::type, "ministral")
                                                               : *family;
}

/// An override may use any family's name for a key, but transformers reads only the family's own.
void keep_own_spellings(ConfigKeys& keys, const Family& family) {
  keys.ignore({"max_sequence_length"});
  if (family.is("gpt2"))
    return keys.ignore({"intermediate_size", "hidden_act", "rms_norm_eps", "attention_dropout"});
  keys.ignore({"n_positions", "activation_function", "layer_norm_epsilon", "attn_pdrop"});
  if (family.is("starcoder2")) keys.ignore({"rms_norm_eps"});
}

Activation activation_of(ConfigKeys& keys, Activation otherwise) {
  const std::optional<Field> given = keys.find("hidden_act");
  if (!given) return otherwise;
  const std::string name = lowercase(given->text());
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  given->fail("'{}' is not a known activation; use silu, relu, gelu or gelu_new", given->text());
}

DType dtype_of(ConfigKeys& keys) {
  const std::optional<Field> given = keys.find("dtype");
  if (!given) return DType::float32;
  const std::string& name = given->text();
  const DType dtype = given->blame([&] { return parse_dtype(name); });
  if (!is_floating(dtype) || size_of(dtype) < 2)
    given->fail("a model cannot compute in {}; use bfloat16, float16, float32 or float64", name);
  return dtype;
}

/// Whether "layer_types" gives this layer a window. --layers may go past the end of a list that is all alike.
bool is_listed_as_sliding(const Field& types, int layer) {
  const std::vector<Field> listed = types.items();
  const auto differs = [](const Field& a, const Field& b) { return a.json() != b.json(); };
  if (listed.empty() ||
      (layer >= count(listed) && std::ranges::adjacent_find(listed, differs) != listed.end()))
    types.fail("it lists {} layers, but the model has more; give a type for each", listed.size());
  const Field& type = listed[std::min(layer, count(listed) - 1)];
  if (type.text() != "full_attention" && type.text() != "sliding_attention")
    type.fail("'{}' is not built; use full_attention or sliding_attention, or {}", type.text(),
              kExportAdvice);
  return type.text() == "sliding_attention";
}

int64_t window_of(ConfigKeys& keys, const Family& family, int layer) {
  int64_t window = 0;
  if (!family.is("llama") && !family.is("gpt2")) {
    const bool is_on = !family.is("qwen") || keys.flag_or("use_sliding_window", false);
    if (keys.find("sliding_window") && is_on) window = keys.size("sliding_window");
    if (!keys.contains("sliding_window") && is_on) window = family.window;
  }
  const bool is_by_layer = family.is("ministral") || (family.is("qwen") && !family.has_experts());
  if (const std::optional<Field> types = keys.find("layer_types")) {
    const bool slides = is_listed_as_sliding(*types, layer);
    if (slides && window == 0)
      types->fail(
          "layer {} is sliding_attention, but this {} model has no window; turn that on, or --set "
          "layer_types=null",
          layer, family.type);
    if (!slides && window > 0 && !is_by_layer)
      types->fail(
          "layer {} is full_attention, but all of a {} model's layers have its window; drop one with --set "
          "KEY=null",
          layer, family.type);
    return slides ? window : 0;
  }
  if (window == 0 || !is_by_layer || !family.is("qwen")) return window;
  constexpr int64_t kFirstWindowedLayer = 28;
  const std::optional<Field> first = keys.find("max_window_layers");
  return layer >= (first ? first->integer() : kFirstWindowedLayer) ? window : 0;
}

bool has_experts(ConfigKeys& keys, const Family& family, int layer) {
  if (!family.is("qwen3_moe")) return family.has_experts();
  const std::optional<Field> dense = keys.find("mlp_only_layers");
  return (layer + 1) % keys.size_or("decoder_sparse_step", 1) == 0 &&
         !(dense && std::ranges::count(dense->integers(), layer) > 0);
}

DecoderLayer layer_of(ConfigKeys& keys, const Family& family, const DecoderConfig& config, int index) {
  DecoderLayer layer{keys.size_of_layer("num_attention_heads", index)};
  const bool is_grouped = family.key_heads > 0 && !keys.is_null("num_key_value_heads");
  layer.key_heads = config.is_gpt2 ? layer.heads
                                   : keys.size_of_layer("num_key_value_heads", index,
                                                        is_grouped ? family.key_heads : layer.heads);
  if (layer.heads % layer.key_heads != 0) {
    throw InputError("{} attention heads cannot share {} key heads equally; change --heads or --kv-heads",
                     layer.heads, layer.key_heads);
  }
  layer.window = window_of(keys, family, index);
  if (has_experts(keys, family, index)) layer.experts = keys.size("num_local_experts");
  if (layer.experts > 0 && layer.experts < config.experts_a_token) {
    throw InputError("a token cannot go to {} of {} experts; change --experts or --top-k",
                     config.experts_a_token, layer.experts);
  }
  layer.mlp_width = keys.size_of_layer(
      layer.experts > 0 && family.is("qwen") ? "moe_intermediate_size" : "intermediate_size", index,
      config.is_gpt2 ? 4 * config.width : 0);
  return layer;
}

void read_sizes(ConfigKeys& keys, const Family& family, DecoderConfig& config) {
  constexpr int64_t kMaxLayers = 10000;
  config.vocabulary = keys.size("vocab_size");
  config.width = keys.size("hidden_size");
  config.positions = keys.size_or("max_position_embeddings", family.positions);
  if (family.has_experts())
    config.experts_a_token = keys.size_or("num_experts_per_tok", family.is("qwen") ? 8 : 2);
  const int64_t layers = keys.size("num_hidden_layers");
  if (layers > kMaxLayers) keys["num_hidden_layers"].fail("{} is over the limit of {}", layers, kMaxLayers);
  for (int index = 0; index < layers; ++index) config.layers.push_back(layer_of(keys, family, config, index));

  const int64_t heads = config.layers[0].heads;
  if (!config.is_gpt2) config.head_width = keys.size_or("head_dim", family.head_width);
  if (config.head_width == 0 && config.width % heads != 0) {
    throw InputError("a hidden size of {} does not split into {} heads; change --hidden or --heads",
                     config.width, heads);
  }
  if (config.head_width == 0) config.head_width = config.width / heads;
}

void read_gpt2(ConfigKeys& keys, DecoderConfig& config) {
  constexpr double kDropout = 0.1;
  if (config.length > config.positions) {
    throw InputError(
        "--seq {0} is longer than the model's {1} positions; shorten it, or add --set n_positions={0}",
        config.length, config.positions);
  }
  if (keys["num_attention_heads"].json().is_array())
    keys["num_attention_heads"].fail("all of GPT-2's layers have one number of heads");
  if (keys.flag_or("add_cross_attention", false))
    keys["add_cross_attention"].fail("cross-attention is not built; export the model with dtplan.export");
  config.has_mlp_bias = true;
  config.scales_scores = keys.flag_or("scale_attn_weights", true);
  config.scales_by_depth = keys.flag_or("scale_attn_by_inverse_layer_idx", false);
  config.embedding_dropout = keys.rate_or("embd_pdrop", kDropout);
  config.residual_dropout = keys.rate_or("resid_pdrop", kDropout);
  config.attention_dropout = keys.rate_or("attention_dropout", kDropout);
}

void read_llama_like(ConfigKeys& keys, const Family& family, DecoderConfig& config) {
  if (config.head_width % 2 != 0)
    throw InputError("rotary positions need an even head size, not {}; change --head-dim", config.head_width);
  config.rope = rope_from_config(keys, config, family.rope_theta);
  config.has_output_bias =
      (family.is("llama") || family.is("qwen3")) && keys.flag_or("attention_bias", false);
  config.has_qkv_bias = config.has_output_bias || family.is("qwen2");
  config.has_mlp_bias = family.is("llama") && keys.flag_or("mlp_bias", false);
  config.normalizes_heads = family.is("qwen3");
  config.attention_dropout = keys.rate_or("attention_dropout", 0);
  if (const std::optional<Field> padding = keys.find("pad_token_id");
      padding && std::abs(padding->real()) < static_cast<double>(config.vocabulary))
    config.padding_token = (padding->integer() + config.vocabulary) % config.vocabulary;
}

void read_router(ConfigKeys& keys, const Family& family, DecoderConfig& config) {
  const std::optional<Field> count = keys.find("num_local_experts");
  if (const std::optional<Field> other = keys.in_file("num_experts");
      count && other && !keys.is_overridden("num_experts") && other->json() != count->json())
    other->fail("num_local_experts is the same key, and says {}; keep one", compact(count->json()));
  if (family.is("qwen")) keys.find("moe_intermediate_size");  // Its own, even if no layer has experts.
  config.normalizes_routing = !family.is("qwen") || keys.flag_or("norm_topk_prob", false);
  constexpr double kBalanceWeight = 0.001;
  const std::optional<Field> weight = keys.find("router_aux_loss_coef");
  if (keys.flag_or("output_router_logits", false))
    config.balance_weight = weight ? weight->real() : kBalanceWeight;
  if (family.is("mixtral")) config.router_jitter = keys.rate_or("router_jitter_noise", 0);
}

void read_starcoder2(ConfigKeys& keys, DecoderConfig& config) {
  config.has_qkv_bias = config.has_output_bias = config.has_mlp_bias = keys.flag_or("use_bias", true);
  config.norm_epsilon = keys.positive_or("norm_epsilon", config.norm_epsilon);
  config.embedding_dropout = keys.rate_or("embedding_dropout", 0);
  config.residual_dropout = keys.rate_or("residual_dropout", 0);
}

}  // namespace

bool is_model_config(const Json& document) {
  return !document.contains("ops") && (document.contains("model_type") || document.contains("architectures"));
}

DecoderConfig decoder_from_config(Json document, const ModelStep& step) {
  if (step.batch == 0 || step.length == 0)
    throw InputError(
        "a model's config does not say how large a step is; give it, as in --batch 64 --seq 8192");
  ConfigKeys keys(std::move(document), step);
  const Family& family = family_of(keys);
  keep_own_spellings(keys, family);
  DecoderConfig config;
  config.is_gpt2 = family.is("gpt2");
  config.has_gpt_blocks = config.is_gpt2 || family.is("starcoder2");
  config.batch = step.batch;
  config.length = step.length;
  config.is_training = !step.is_forward;
  config.has_whole_kernels = keys.flag_or("whole_kernels", false);
  config.is_causal = keys.flag_or("is_causal", true);
  read_sizes(keys, family, config);
  config.dtype = dtype_of(keys);
  config.activation = activation_of(keys, config.has_gpt_blocks ? Activation::gelu_tanh : Activation::silu);
  config.norm_epsilon = keys.positive_or("rms_norm_eps", family.norm_epsilon);
  config.ties_embeddings = keys.flag_or("tie_word_embeddings", config.has_gpt_blocks);
  if (config.is_gpt2) {
    read_gpt2(keys, config);
  } else {
    read_llama_like(keys, family, config);
  }
  if (family.is("starcoder2")) read_starcoder2(keys, config);
  if (family.has_experts()) read_router(keys, family, config);
  refuse_foreign_keys(keys, family.type);
  if (keys.find("quantization_config"))
    logging::warn("quantization_config is ignored: the weights are planned as {}", to_string(config.dtype));
  keys.check_overrides_were_read();
  return config;
}

}  // namespace dtplan::io
