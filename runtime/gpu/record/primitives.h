#pragma once

#include "runtime/gpu/record/recorder.h"

/// The primitives that are more than one node of an expression. None records a call until its value is
/// needed.
namespace dtplan::runtime::gpu {

Lazy contract(Recorder& recorder, const prim::Contract& labels, const Lazy& lhs, const Lazy& rhs);

Lazy concat(Recorder& recorder, const std::vector<Lazy>& parts, int dim);
Lazy scan(Recorder& recorder, const prim::Scan& how, const Lazy& x);
Lazy argsort(Recorder& recorder, const prim::Sort& how, const Lazy& x);

/// `table` is the part of the table that this rank holds.
Lazy gather(const prim::Gather& how, std::vector<Lazy> operands, const Region& table, const Shape& shape);
Lazy scatter(Recorder& recorder, const prim::Scatter& how, std::vector<Lazy> operands, const Region& table);

}  // namespace dtplan::runtime::gpu
