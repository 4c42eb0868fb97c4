#pragma once

#include "planner/models/decoder/decoder_config.h"
#include "planner/models/decoder/functions.h"

/// The pieces of a decoder that have no parameters of their own to declare.
namespace dtplan::models {

/// The row `padding` gets no gradient; -1 for none.
Var embedding(Var table, Var indices, int64_t padding = -1);
Var rms_norm(Var x, Var weight, double epsilon);
Var layer_norm(Var x, Var weight, Var bias, double epsilon);
Var activate(Var x, const DecoderConfig& config);
/// Does nothing outside training.
Var dropout(Var x, double rate);

/// Over [batch, heads, rows, features]. `mask` may be absent.
Var attention(Var query, Var key, Var value, Var mask, double scale, const DecoderConfig& config);
/// What is added to the [length, length] scores: 0 inside the window, and minus infinity outside. As in
/// transformers, a causal query sees `window` keys with its own, and any other sees that many on each side.
Var window_mask(Tape& tape, int64_t window, const DecoderConfig& config);

/// The mean cross-entropy of each position's logits against the next position's label, but for -100.
Var next_token_loss(Var logits, Var labels, const DecoderConfig& config);

}  // namespace dtplan::models
