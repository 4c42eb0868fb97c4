#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/ir/dtype.h"

/// A decoder-only transformer, and the step to build of it. docs/families.md explains the choices.
namespace dtplan::models {

enum class Activation { silu, gelu, gelu_tanh, relu, relu_squared };

struct NormConfig {
  bool is_layer_norm = false;     ///< Else an RMS norm, which has no bias.
  bool is_zero_centered = false;  ///< It scales by 1 + weight.
  bool has_weight_in_float32 = false;
  double epsilon = 0;
};

/// Rotary position embeddings. Frequency i of n is theta^(-i/n), divided by `factor` in part or in full.
struct Rope {
  enum Scaling { uniform, by_wavelength, by_index };
  /// Which features make a pair, and by which ops it is turned.
  enum Style { rotate_half, halves, interleaved };
  Style style = rotate_half;
  bool is_in_float32 = false;
  int64_t width = 0;  ///< How many of a head's features it turns.
  double theta = 0;
  double factor = 1;
  Scaling scaling = uniform;
  /// A frequency is divided in full at one end, not at all at the other, and blended between. The ends are
  /// frequencies if the scaling is by wavelength (Llama 3), and indices if it is by index (YaRN).
  double divided_at = 0, kept_at = 0;
  std::vector<double> divisors;  ///< LongRoPE's: one for each frequency, or none.
  double amplitude = 1;

  bool operator==(const Rope&) const = default;
};

/// Multi-head latent attention: keys and values come up from one narrow projection, and all heads share the
/// rotary part of the key.
struct LatentConfig {
  int64_t query_rank = 0;  ///< 0 if queries are projected directly.
  int64_t key_value_rank = 0;
  int64_t rotary_width = 0, value_width = 0;
  double norm_epsilon = 0;
};

struct AttentionConfig {
  /// A norm of queries and keys: over each head, over all heads, or over each head with no weight.
  enum class QkNorm { none, head, projection, unweighted };
  int64_t heads = 0, key_heads = 0, head_width = 0;
  int64_t window = 0;  ///< How many positions a causal query sees, with its own; 0 for all.
  int64_t chunk = 0;   ///< A query sees only its own block of this many positions; 0 for all.
  double scale = 0, softcap = 0, dropout = 0;
  bool is_causal = true, has_qkv_bias = false, has_output_bias = false, has_sinks = false;
  QkNorm qk_norm = QkNorm::none;
  /// The query at position p is scaled by 1 + temperature * log(1 + floor((p + offset) / period)).
  double temperature = 0, temperature_offset = 0, temperature_period = 1;
  std::optional<Rope> rope;
  std::optional<LatentConfig> latent;
};

struct MlpConfig {
  int64_t width = 0;  ///< In a layer with experts, that of the shared expert; 0 for none.
  bool is_gated = true, has_bias = false;
  Activation activation = Activation::silu;
};

struct RouterConfig {
  int64_t top_k = 0;
  bool is_sigmoid = false;           ///< Else a softmax.
  bool scores_after_top_k = false;   ///< It picks by the logits, and scores only those that it picked.
  bool has_bias = false;             ///< In its logits.
  bool has_correction_bias = false;  ///< A buffer that sways the choice, but not the weights.
  bool has_logits_in_float32 = false, has_weights_in_float32 = false;
  /// A token's experts are in its `top_groups` best groups. A group scores the sum of its best `group_top_k`.
  int64_t groups = 1, top_groups = 1, group_top_k = 1;
  bool normalizes = false;
  double scale = 1;
  bool weights_inputs = false;  ///< The weights multiply what an expert is given, and not what it returns.
  double jitter = 0;            ///< In training, the layer's input is scaled by noise within this of 1.
};

struct ExpertsConfig {
  int64_t count = 0, width = 0;
  bool is_transposed = false;   ///< Weights are [experts, in, out].
  bool is_interleaved = false;  ///< Gates and values alternate, in place of one half each.
  bool has_bias = false;
  /// If there is a limit, both are clamped by it, and give (value + 1) * gate * sigmoid(alpha * gate).
  double swiglu_limit = 0, swiglu_alpha = 1;
  RouterConfig router;
};

struct DecoderLayer {
  AttentionConfig attention;
  MlpConfig mlp;
  std::optional<ExpertsConfig> experts;
};

/// Modules' names, each within its parent. The first two are from the root.
struct ModulePaths {
  std::string model, head;
  std::string embedding, positions, rotary, layers, final_norm;
  /// A layer has the norms whose names are not empty.
  std::string norm_before_attention, norm_after_attention, norm_before_mlp, norm_after_mlp;
  /// If `qkv` or `gate_up` is not empty, it is one matmul in place of its parts.
  std::string attention, query, key, value, qkv, output, query_norm, key_norm;
  std::string mlp, gate, up, gate_up, down;
  std::string router, experts, shared_expert;
};

struct DecoderConfig {
  int64_t vocabulary = 0, width = 0;
  int64_t learned_positions = 0;  ///< The rows of their table; 0 for none.
  int64_t padding_token = -1;
  DType dtype = DType::float32;
  bool has_transposed_weights = false;  ///< Linear layers' weights are [in, out].
  bool ties_embeddings = false;
  double embedding_scale = 1, embedding_dropout = 0, residual_scale = 1, residual_dropout = 0;
  double logit_scale = 1, logit_softcap = 0;
  NormConfig norm;
  ModulePaths paths;
  std::vector<DecoderLayer> layers;
  /// Multi-token prediction: each of these layers predicts one token further ahead than the last.
  std::vector<DecoderLayer> mtp_layers;
  double mtp_loss_weight = 0, balance_loss_weight = 0;

  int64_t batch = 0, length = 0;
  bool is_training = true;
  bool has_unfused_attention = false;
};

}  // namespace dtplan::models
