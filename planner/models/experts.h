#pragma once

#include "planner/models/decoder_config.h"
#include "planner/models/functions.h"

namespace dtplan::models {

/// A routed mixture of gated MLPs, in the module at `path`. Tokens are sorted by expert, and none is dropped.
Var mixture_of_experts(Var x, const std::string& path, const DecoderConfig& config,
                       const DecoderLayer& layer);

}  // namespace dtplan::models
