#pragma once

#include "planner/models/decoder/decoder_config.h"
#include "planner/models/decoder/functions.h"

namespace dtplan::models {

/// The cosines and sines of every position, computed once in the graph and shared by all layers.
class Rotary {
 public:
  Rotary(Tape& tape, const DecoderConfig& config);

  /// `x` is [batch, heads, rows, features].
  Var rotate(Var x) const;

 private:
  Var cosines_, sines_;
};

}  // namespace dtplan::models
