#pragma once

#include "planner/ir/graph.h"
#include "planner/models/decoder/decoder_config.h"

namespace dtplan::models {

/// Takes `input_ids` and returns `logits`. In training it also takes `labels`, and returns `loss` and
/// `NAME.grad` for each parameter. Parameters are named as in Hugging Face's state dict.
Graph decoder_graph(const DecoderConfig& config);

}  // namespace dtplan::models
