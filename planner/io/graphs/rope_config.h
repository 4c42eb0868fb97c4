#pragma once

#include "planner/io/graphs/config_keys.h"
#include "planner/models/decoder/decoder_config.h"

namespace dtplan::io {

/// From "rope_parameters", or the older "rope_theta" and "rope_scaling". `sizes` has its sizes already.
models::Rope rope_from_config(ConfigKeys& keys, const models::DecoderConfig& sizes, double default_theta);

}  // namespace dtplan::io
