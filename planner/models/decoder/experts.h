#pragma once

#include "planner/models/decoder/decoder_config.h"
#include "planner/models/decoder/functions.h"

namespace dtplan::models {

/// How one layer's router shared the tokens out.
struct ExpertLoad {
  Var probabilities;  ///< [tokens, experts]
  Var counts;         ///< [experts]: the tokens that each was sent.
};

/// A routed mixture of gated MLPs, in the module at `path`. Tokens are sorted by expert, and none is dropped.
/// Adds the layer's entry to `loads`.
Var mixture_of_experts(Var x, const std::string& path, const DecoderConfig& config, const DecoderLayer& layer,
                       std::vector<ExpertLoad>& loads);

/// The Switch Transformer's auxiliary loss: the number of experts, times the sum over them of the share of
/// tokens that each is sent times its mean probability. As in transformers, the means are over all layers.
Var load_balancing_loss(const std::vector<ExpertLoad>& loads);

}  // namespace dtplan::models
