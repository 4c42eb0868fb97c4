#include "planner/io/configs/foreign_keys.h"

#include <array>

#include "planner/base/text.h"

namespace dtplan::io {
namespace {

struct Feature {
  std::string_view description;
  std::string_view keys;   ///< Globs, with spaces between them.
  bool is_factor = false;  ///< Whether 1 turns it off, and not 0.
};

constexpr std::array<Feature, 12> kFeatures = {{
    {"such experts",
     "*_expert *_experts *expert_* *experts_per_* moe_* *_moe router_* topk_* *_topk n_group scoring_func "
     "first_k_dense_replace mlp_layer_types"},
    {"such experts", "routed_scaling_factor", true},
    {"latent attention", "*_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"},
    {"soft caps or clipping", "*softcap* clip_qkv swiglu_limit"},
    {"scaled activations",
     "attention_multiplier embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb "
     "scale_depth query_pre_attn_scalar",
     true},
    {"such attention", "attention_chunk_size sliding_window_pattern multi_query use_bidirectional_attention"},
    {"such positions", "alibi no_rope_layers rope_local_base_freq rope_interleaved"},
    {"partial rotary embeddings", "partial_rotary_factor rotary_pct rope_pct", true},
    {"parallel attention and MLPs", "parallel_attn use_parallel_residual"},
    {"layers that differ in this way", "per_layer_config pruned_heads block_configs"},
    {"further heads", "num_nextn_predict_layers medusa_num_heads"},
    {"encoder", "is_encoder_decoder vision_config audio_config mm_vision_tower"},
}};

bool is_off(const Json& value, const Feature& feature) {
  if (value.is_number()) return value == (feature.is_factor ? 1 : 0);
  return value.empty() || value == false;
}

}  // namespace

void refuse_foreign_keys(const ConfigKeys& keys, const std::string& export_advice) {
  for (const auto& [name, field] : keys.unknown()) {
    for (const Feature& feature : kFeatures) {
      for (const std::string_view glob : split(feature.keys, ' ')) {
        if (!glob_matches(glob, name) || is_off(field.json(), feature)) continue;
        field.fail(
            "a {} model has no {}; under the model's own model_type, {}, or drop the key with --set {}=null",
            keys.family().model_type, feature.description, export_advice, name);
      }
    }
  }
}

}  // namespace dtplan::io
