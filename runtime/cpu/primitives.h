#pragma once

#include "runtime/backend.h"

/// The CPU kernel of each primitive.
namespace dtplan::runtime::cpu {

inline TensorType result_type(const Launch& launch) {
  return {launch.result.shape(), launch.equation.type.dtype};
}

/// Runs the kernel of the launch's primitive.
Array compute(const Launch& launch);

// The kernels that have files of their own: map.cpp and linalg.cpp.
Array run(const prim::Map& map, const Launch& launch);
Array run(const prim::Cast& cast, const Launch& launch);
Array run(const prim::Linalg& linalg, const Launch& launch);

}  // namespace dtplan::runtime::cpu
