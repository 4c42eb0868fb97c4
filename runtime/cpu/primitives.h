#pragma once

#include "runtime/backend.h"

/// The CPU kernel of each primitive.
namespace dtplan::runtime::cpu {

inline TensorType result_type(const Launch& launch) {
  return {launch.result.shape(), launch.equation.type.dtype};
}

/// Runs whichever of those below the launch's step names.
Array compute(const Launch& launch);

// generate.cpp
Array run(const prim::Constant& constant, const Launch& launch);
Array run(const prim::Iota& iota, const Launch& launch);
Array run(const prim::Random& random, const Launch& launch);

// map.cpp
Array run(const prim::Map& map, const Launch& launch);
Array run(const prim::Cast& cast, const Launch& launch);

// reduce.cpp
Array run(const prim::Reduce& reduce, const Launch& launch);
Array run(const prim::Scan& scan, const Launch& launch);

// sort.cpp
Array run(const prim::Sort& sort, const Launch& launch);

// linalg.cpp
Array run(const prim::Linalg& linalg, const Launch& launch);

// contract.cpp
Array run(const prim::Contract& contract, const Launch& launch);

// rearrange.cpp
Array run(const prim::Bitcast& bitcast, const Launch& launch);
Array run(const prim::Reshape& reshape, const Launch& launch);
Array run(const prim::Transpose& transpose, const Launch& launch);
Array run(const prim::Broadcast& broadcast, const Launch& launch);
Array run(const prim::Slice& slice, const Launch& launch);
Array run(const prim::Concat& concat, const Launch& launch);

// lookup.cpp
Array run(const prim::Gather& gather, const Launch& launch);
Array run(const prim::Scatter& scatter, const Launch& launch);

}  // namespace dtplan::runtime::cpu
