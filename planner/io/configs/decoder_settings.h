#pragma once

#include "planner/io/configs/config_keys.h"
#include "planner/models/decoder/decoder_config.h"

namespace dtplan::io {

/// Evaluates the family's settings for every layer, and checks that they make a decoder.
models::DecoderConfig decoder_from_settings(Settings& settings, const ModelStep& step);

}  // namespace dtplan::io
