#pragma once

#include "planner/io/graphs/model_step.h"
#include "planner/io/text/json.h"
#include "planner/models/decoder/decoder_config.h"

/// Hugging Face's config.json.
namespace dtplan::io {

bool is_model_config(const Json& document);

/// Reads it by the family of its model type. `path` is its file, for the commands that errors suggest.
models::DecoderConfig decoder_from_config(Json document, const ModelStep& step,
                                          const std::string& path = "CONFIG");

}  // namespace dtplan::io
