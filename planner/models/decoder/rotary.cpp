#include "planner/models/decoder/rotary.h"

namespace dtplan::models {
namespace {

Var counting(Tape& tape, int64_t end) {
  return tape.call("arange", {{"end", end}, {"dtype", DType::float32}});
}

Var frequencies_of(Tape& tape, const Rope& rope, int64_t pairs) {
  const Var index = counting(tape, pairs);
  const Var plain = tape.call(
      "pow.Scalar", {{"self", rope.theta}, {"exponent", index * (-1 / static_cast<double>(pairs))}});
  if (rope.scaling == Rope::uniform) return rope.factor == 1 ? plain : plain * (1 / rope.factor);
  const Var along = rope.scaling == Rope::by_index ? index : plain;
  const Var ramp = (along + -rope.divided_at) * (1 / (rope.kept_at - rope.divided_at));
  const Var kept = tape.call("clamp", {{"self", ramp}, {"min", 0.0}, {"max", 1.0}});
  return plain * (kept * (1 - 1 / rope.factor) + 1 / rope.factor);
}

}  // namespace

Rotary::Rotary(Tape& tape, const DecoderConfig& config) {
  const Var frequencies = frequencies_of(tape, config.rope, config.head_width / 2);
  const Var half = view(counting(tape, config.length), {config.length, 1}) * frequencies;
  const Var angles = concat(half, half);
  const auto wave = [&](const char* op) {
    const Var scaled = tape.call(op, {{"self", angles}}) * config.rope.amplitude;
    return view(cast(scaled, config.dtype), {1, 1, config.length, config.head_width});
  };
  cosines_ = wave("cos");
  sines_ = wave("sin");
}

Var Rotary::rotate(Var x) const {
  const int64_t width = x.size(-1);
  const Var straight = x * cosines_;
  const Var first = slice(x, 0, width / 2);
  return straight + concat(-slice(x, width / 2, width), first) * sines_;
}

}  // namespace dtplan::models
