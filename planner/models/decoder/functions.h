#pragma once

#include "planner/models/decoder/tape.h"

/// Differentiable functions. Each writes the ops that PyTorch writes for it in a joint graph, forward and
/// backward, so that a built model costs what an exported one does.
namespace dtplan::models {

Var view(Var x, const Shape& shape);
/// Swaps two dims.
Var transpose(Var x, int first, int second);
/// Of the last dim.
Var slice(Var x, int64_t start, int64_t end);
Var concat(Var left, Var right);
Var cast(Var x, DType dtype);
/// At least float32.
Var widened(Var x);
/// The same tensor, whose gradient is copied into a buffer of its own.
Var with_copied_gradient(Var x);

Var operator-(Var x);
Var operator+(Var a, Var b);
Var operator*(Var a, Var b);
Var operator+(Var x, double number);
Var operator*(Var x, double number);
Var power(Var x, double exponent);
Var rsqrt(Var x);
/// Over the last dim, which is kept.
Var mean(Var x);

/// `x` times `weight`, [in, out], over the last dim. `bias` may be absent.
Var project(Var x, Var weight, Var bias);

}  // namespace dtplan::models
