#pragma once

#include "planner/io/configs/config_keys.h"
#include "planner/models/decoder/decoder_config.h"

namespace dtplan::io {

/// Gives the current layer's attention its rotary embeddings for sequences of `length`, from
/// "rope_parameters", or the older "rope_theta" and "rope_scaling". YaRN may also change its scale.
void read_rope(Settings& settings, int64_t length, models::AttentionConfig& attention);

}  // namespace dtplan::io
