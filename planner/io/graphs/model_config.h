#pragma once

#include "planner/io/graphs/model_step.h"
#include "planner/io/text/json.h"
#include "planner/models/decoder/decoder_config.h"

/// Hugging Face's config.json.
namespace dtplan::io {

bool is_model_config(const Json& document);

/// A key that is left out has the default of the family's class in transformers, but for the main sizes.
models::DecoderConfig decoder_from_config(Json document, const ModelStep& step);

}  // namespace dtplan::io
