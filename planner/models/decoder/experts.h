#pragma once

#include "planner/models/decoder/modules.h"

namespace dtplan::models {

/// How one layer's router shared the tokens out, for the load-balancing loss.
struct ExpertLoad {
  Var probabilities;  ///< [tokens, experts]
  Var chosen;         ///< [tokens, top_k]
};

/// A layer's routed mixture of gated MLPs, with its shared expert `shared` if that has a width. No token is
/// dropped. If the model has a load-balancing loss, the layer's entry is added to `loads`.
Var mixture_of_experts(ModuleWriter& writer, Var x, const ExpertsConfig& experts, const MlpConfig& shared,
                       std::vector<ExpertLoad>& loads);

/// The Switch Transformer's auxiliary loss: the number of experts, times the sum over them of the share of
/// tokens that each is sent times its mean probability. As in transformers, the means are over all layers.
Var load_balancing_loss(const std::vector<ExpertLoad>& loads);

}  // namespace dtplan::models
