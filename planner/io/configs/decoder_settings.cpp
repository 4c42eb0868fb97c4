#include "planner/io/configs/decoder_settings.h"

#include <cmath>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"
#include "planner/io/configs/rope_config.h"

namespace dtplan::io {
namespace {

using namespace models;

Activation activation_in(const Field& field) {
  const std::string name = lowercase(field.text());
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  if (name == "relu2") return Activation::relu_squared;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  field.fail("'{}' is not a known activation; use silu, relu, relu2, gelu or gelu_new", field.text());
}

DType dtype_in(const Field& field) {
  const std::string& name = field.text();
  const DType dtype = field.blame([&] { return parse_dtype(name); });
  if (!is_floating(dtype) || size_of(dtype) < 2)
    field.fail("a model cannot compute in {}; use bfloat16, float16, float32 or float64", name);
  return dtype;
}

ModulePaths paths_of(Settings& settings) {
  const auto required = [&](const std::string& name) { return settings["paths." + name].text(); };
  const auto optional = [&](const std::string& name) {
    return settings.find("paths." + name) ? required(name) : "";
  };
  return {.model = required("model"),
          .head = required("head"),
          .embedding = required("embedding"),
          .positions = required("positions"),
          .rotary = required("rotary"),
          .layers = required("layers"),
          .final_norm = optional("final_norm"),
          .norm_before_attention = optional("norm_before_attention"),
          .norm_after_attention = optional("norm_after_attention"),
          .norm_before_mlp = optional("norm_before_mlp"),
          .norm_after_mlp = optional("norm_after_mlp"),
          .attention = required("attention"),
          .query = required("query"),
          .key = required("key"),
          .value = required("value"),
          .qkv = optional("qkv"),
          .output = required("output"),
          .query_norm = required("query_norm"),
          .key_norm = required("key_norm"),
          .mlp = required("mlp"),
          .gate = required("gate"),
          .up = required("up"),
          .gate_up = optional("gate_up"),
          .down = required("down"),
          .router = required("router"),
          .experts = required("experts"),
          .shared_expert = required("shared_expert")};
}

/// Gives the layer its window or its chunks. A config's "layer_types" must agree, even if the family's
/// formulas do not read that key.
void read_span(Settings& settings, AttentionConfig& attention) {
  static const std::vector<std::string> types = {"full_attention", "sliding_attention", "chunked_attention"};
  static const Expression listed_type = Expression::parse("=layer_types and layer_types[layer]");
  int type = settings.choice("attention.type", types);
  const auto span = [&](const char* name) { return settings.find(name) ? settings.size(name) : 0; };
  if (type == 1) attention.window = span("attention.window");
  if (type == 2) attention.chunk = span("attention.chunk");
  if (attention.window + attention.chunk == 0) type = 0;
  const Term listed = settings.evaluate(listed_type);
  if (listed.field && listed.is_true() && listed.field->text() != types[type]) {
    listed.field->fail(
        "it is {}, but the other keys of this {} model make it {}; change those, or --set layer_types=null",
        listed.field->text(), settings.keys().family().model_type, types[type]);
  }
}

std::optional<LatentConfig> latent_of(Settings& settings, int64_t head_width) {
  if (!settings.find("latent.key_value_rank")) return std::nullopt;
  const LatentConfig latent{settings.optional_size("latent.query_rank"),
                            settings.size("latent.key_value_rank"), settings.size("latent.rotary_size"),
                            settings.size("latent.value_size"), settings.positive("latent.norm_epsilon")};
  if (latent.rotary_width >= head_width)
    settings["latent.rotary_size"].fail("it must be below the size of a query head, {}", head_width);
  return latent;
}

AttentionConfig attention_of(Settings& settings, const DecoderConfig& config) {
  AttentionConfig attention;
  attention.heads = settings.size("attention.heads");
  if (settings.find("attention.head_size")) {
    attention.head_width = settings.size("attention.head_size");
  } else if (!config.layers.empty()) {
    attention.head_width = config.layers[0].attention.head_width;
  } else if (config.width % attention.heads == 0) {
    attention.head_width = config.width / attention.heads;
  } else {
    throw InputError("a hidden size of {} does not split into {} heads; change --hidden or --heads",
                     config.width, attention.heads);
  }
  attention.latent = latent_of(settings, attention.head_width);
  attention.key_heads = !attention.latent && settings.find("attention.key_heads")
                            ? settings.size("attention.key_heads")
                            : attention.heads;
  read_span(settings, attention);
  attention.scale = settings.find("attention.scale")
                        ? settings.positive("attention.scale")
                        : 1 / std::sqrt(static_cast<double>(attention.head_width));
  attention.softcap = settings.optional_positive("attention.softcap");
  attention.dropout = settings.rate("attention.dropout");
  attention.is_causal = settings.flag("attention.causal");
  attention.has_qkv_bias = settings.flag("attention.qkv_bias");
  attention.has_output_bias = settings.flag("attention.output_bias");
  attention.has_sinks = settings.flag("attention.sinks");
  attention.qk_norm = static_cast<AttentionConfig::QkNorm>(
      settings.choice("attention.qk_norm", {"none", "head", "projection", "unweighted"}));
  if (attention.latent && attention.qk_norm != AttentionConfig::QkNorm::none)
    settings["attention.qk_norm"].fail("latent attention has norms of its own; use none");
  attention.temperature = settings.optional_positive("attention.temperature");
  if (attention.temperature != 0) {
    attention.temperature_period = settings.positive("attention.temperature_period");
    attention.temperature_offset = settings.optional_positive("attention.temperature_offset");
  }
  return attention;
}

RouterConfig router_of(Settings& settings, int64_t experts) {
  RouterConfig router;
  router.top_k = settings.size("router.top_k");
  if (router.top_k > experts)
    throw InputError("a token cannot go to {} of {} experts; change --experts or --top-k", router.top_k,
                     experts);
  router.is_sigmoid = settings.choice("router.scores", {"softmax", "sigmoid"}) == 1;
  router.scores_after_top_k = settings.flag("router.scores_after_top_k");
  router.has_bias = settings.flag("router.bias");
  router.has_correction_bias = settings.flag("router.correction_bias");
  router.has_logits_in_float32 = settings.flag("router.logits_in_float32");
  router.has_weights_in_float32 = settings.flag("router.weights_in_float32");
  router.normalizes = settings.flag("router.normalize");
  router.scale = settings.positive("router.scale");
  router.weights_inputs = settings.flag("router.weights_inputs");
  router.jitter = settings.rate("router.jitter");
  if (!settings.find("router.groups")) return router;
  router.groups = settings.size("router.groups");
  router.top_groups = settings.size("router.top_groups");
  router.group_top_k = settings.size("router.group_top_k");
  const int64_t in_group = experts / router.groups;
  if (experts % router.groups != 0 || (router.top_groups < router.groups && in_group < router.group_top_k)) {
    settings["router.groups"].fail("{} experts do not make {} equal groups of at least {}", experts,
                                   router.groups, router.group_top_k);
  }
  if (router.top_groups > router.groups || router.top_groups * in_group < router.top_k) {
    settings["router.top_groups"].fail("a token cannot find {} experts in {} of {} groups of {}",
                                       router.top_k, router.top_groups, router.groups, in_group);
  }
  return router;
}

ExpertsConfig experts_of(Settings& settings) {
  ExpertsConfig experts;
  experts.count = settings.size("experts.count");
  experts.width = settings.size("experts.size");
  experts.is_transposed = settings.flag("experts.transposed");
  experts.is_interleaved = settings.flag("experts.interleaved");
  experts.has_bias = settings.flag("experts.bias");
  experts.swiglu_limit = settings.optional_positive("experts.swiglu_limit");
  experts.swiglu_alpha = settings.positive("experts.swiglu_alpha");
  experts.router = router_of(settings, experts.count);
  return experts;
}

DecoderLayer layer_of(Settings& settings, const DecoderConfig& config, int index) {
  settings.go_to_layer(index);
  DecoderLayer layer{attention_of(settings, config), {}, {}};
  if (layer.attention.heads % layer.attention.key_heads != 0) {
    throw InputError("{} attention heads cannot share {} key heads equally; change --heads or --kv-heads",
                     layer.attention.heads, layer.attention.key_heads);
  }
  if (settings.evaluate("rotary.enabled").is_true()) read_rope(settings, config.length, layer.attention);
  if (settings.evaluate("experts.enabled").is_true()) layer.experts = experts_of(settings);
  layer.mlp = {layer.experts ? settings.optional_size("experts.shared_size") : settings.size("mlp.size"),
               settings.flag("mlp.gated"), settings.flag("mlp.bias"),
               activation_in(settings["mlp.activation"])};
  return layer;
}

void read_embedding(Settings& settings, DecoderConfig& config) {
  config.embedding_scale = settings.positive("embedding.scale");
  config.embedding_dropout = settings.rate("embedding.dropout");
  if (const std::optional<Field> padding = settings.find("embedding.padding_token");
      padding && std::abs(padding->real()) < static_cast<double>(config.vocabulary))
    config.padding_token = (padding->integer() + config.vocabulary) % config.vocabulary;
  const int64_t positions = settings.size("model.positions");
  if (!settings.flag("embedding.learned_positions")) return;
  config.learned_positions = positions;
  if (config.length > positions) {
    std::string key = settings.evaluate("model.positions").key;
    if (const std::optional<Field> given = settings.keys().given(key)) key = given->path();
    throw InputError("--seq {} is longer than the model's {} positions; shorten it{}", config.length,
                     positions, key.empty() ? "" : fmt::format(", or add --set {}={}", key, config.length));
  }
}

int layer_count(Settings& settings, const std::string& name, int64_t layers) {
  constexpr int64_t kMaxLayers = 10000;
  if (layers > kMaxLayers) settings[name].fail("{} is over the limit of {}", layers, kMaxLayers);
  return static_cast<int>(layers);
}

}  // namespace

DecoderConfig decoder_from_settings(Settings& settings, const ModelStep& step) {
  DecoderConfig config;
  config.batch = step.batch;
  config.length = step.length;
  config.is_training = !step.is_forward;
  config.vocabulary = settings.size("model.vocabulary");
  config.width = settings.size("model.hidden_size");
  config.dtype = dtype_in(settings["model.dtype"]);
  config.has_transposed_weights = settings.flag("model.transposed_weights");
  read_embedding(settings, config);
  config.norm = {settings.choice("norm.kind", {"rms", "layer"}) == 1, settings.flag("norm.zero_centered"),
                 settings.flag("norm.weight_in_float32"), settings.positive("norm.epsilon")};
  if (config.norm.is_layer_norm) config.norm.has_weight_in_float32 = false;  // Its kernel widens by itself.
  config.residual_scale = settings.positive("residual.scale");
  config.residual_dropout = settings.rate("residual.dropout");
  config.ties_embeddings = settings.flag("head.tied");
  config.logit_scale = settings.positive("head.scale");
  config.logit_softcap = settings.optional_positive("head.softcap");
  config.balance_loss_weight = settings.optional_positive("loss.balance_weight");
  config.paths = paths_of(settings);

  const int layers = layer_count(settings, "model.layers", settings.size("model.layers"));
  const int ahead = config.is_training
                        ? layer_count(settings, "loss.mtp_layers", settings.optional_size("loss.mtp_layers"))
                        : 0;
  if (ahead > 0) config.mtp_loss_weight = settings.positive("loss.mtp_weight");
  for (int index = 0; index < layers + ahead; ++index)
    (index < layers ? config.layers : config.mtp_layers).push_back(layer_of(settings, config, index));
  return config;
}

}  // namespace dtplan::io
