#pragma once

#include <vector>

#include "planner/cost/cluster.h"
#include "planner/ir/body.h"

namespace dtplan {

/// A batch of [rows, depth] x [depth, columns] matmuls.
struct Matmul {
  double batch = 1, rows = 1, columns = 1, depth = 1;

  double flops() const { return 2 * batch * rows * columns * depth; }
};

Matmul matmul_of(const prim::Contract& contract, const Shape& lhs, const Shape& rhs);

/// The share of its scores that an attention kernel computes: those inside its causal triangle, window and
/// chunks. It is for the rank that has the most, which has the last `own_rows` of the rows; 1 is all.
double touched_share(const Body& body, double keys, double own_rows);

/// The arithmetic alone, in whole waves of the tiles that suit it best. `width` is an operand's, in bytes.
double matmul_ns(const Gpu& gpu, const Matmul& matmul, int width);

/// The roofline: launch + max(arithmetic, bytes / memory bandwidth).
double kernel_ns(const Gpu& gpu, double arithmetic_ns, double bytes);

/// The body as one fused kernel, on values of the shapes `local`, after the casts of its operands if it is in
/// fp8. For `own_rows`, see touched_share().
double kernel_ns(const Gpu& gpu, const Body& body, const std::vector<Shape>& local, double own_rows = 1);

/// The least that the body's shards take in all, however it is split, without their launches.
double least_kernel_ns(const Gpu& gpu, const Body& body);

}  // namespace dtplan
