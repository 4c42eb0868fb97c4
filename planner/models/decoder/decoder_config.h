#pragma once

#include <cstdint>
#include <vector>

#include "planner/ir/dtype.h"

namespace dtplan::models {

enum class Activation { silu, gelu, gelu_tanh, relu };

/// Rotary position embeddings. Frequency i of n is theta^(-i/n), divided by `factor` in part or in full.
struct Rope {
  enum Scaling { uniform, by_wavelength, by_index };
  double theta = 10000;
  double factor = 1;
  Scaling scaling = uniform;
  /// A frequency is divided in full at one end, not at all at the other, and blended between. The ends are
  /// frequencies if the scaling is by wavelength (Llama 3), and indices if it is by index (YaRN).
  double divided_at = 0, kept_at = 0;
  double amplitude = 1;
};

struct DecoderLayer {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t mlp_width = 0;  ///< Of one expert, if there are experts.
  int64_t experts = 0;
  int64_t window = 0;  ///< How many positions a query sees; 0 for all.
};

/// A decoder-only transformer, and the step to build of it.
struct DecoderConfig {
  /// GPT-2 has learned positions and weights stored as [in, out]. The others have rotary positions.
  bool is_gpt2 = false;
  bool has_gpt_blocks = false;  ///< Layer norms and plain MLPs, in place of RMS norms and gated MLPs.
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t head_width = 0;
  int64_t positions = 0;
  int64_t padding_token = -1;
  std::vector<DecoderLayer> layers;
  int64_t experts_a_token = 0;
  bool normalizes_routing = true;
  double balance_weight = 0;  ///< Of the load-balancing loss.
  double router_jitter = 0;   ///< In training, the experts' input is scaled by noise within this of 1.

  bool is_causal = true;
  bool has_qkv_bias = false, has_output_bias = false, has_mlp_bias = false;
  bool normalizes_heads = false;  ///< Queries and keys, as in Qwen3.
  bool ties_embeddings = false;
  bool scales_scores = true, scales_by_depth = false;
  Activation activation = Activation::silu;
  double norm_epsilon = 1e-6;
  double embedding_dropout = 0, residual_dropout = 0, attention_dropout = 0;
  Rope rope;
  DType dtype = DType::float32;

  int64_t batch = 0, length = 0;
  bool is_training = true;
  /// Activations and the loss are the kernels that eager PyTorch runs, not the pieces that it exports.
  bool has_whole_kernels = false;
};

}  // namespace dtplan::models
