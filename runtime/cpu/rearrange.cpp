#include "runtime/cpu/primitives.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime::cpu {

Array run(const prim::Bitcast& /*bitcast*/, const Launch& launch) {
  return {result_type(launch), launch.operands[0].storage};
}

Array run(const prim::Reshape& /*reshape*/, const Launch& launch) {
  Array result = launch.operands[0].reshaped(launch.result.shape());
  if (result.elements() != launch.operands[0].elements())
    throw Rejection("the shards of its operand and result do not line up");
  return result;
}

Array run(const prim::Transpose& transpose, const Launch& launch) {
  return transposed(launch.operands[0], transpose.order);
}

Array run(const prim::Broadcast& /*broadcast*/, const Launch& launch) {
  return broadcast(launch.operands[0], launch.result.shape());
}

Array run(const prim::Slice& slice, const Launch& launch) {
  Selection selection = everything_in(launch.operands[0].shape());
  selection[slice.dim] = index_range(launch.result.shape()[slice.dim],
                                     launch.regions[0].slice_start(slice.dim, slice.start), slice.step);
  return take(launch.operands[0], selection);
}

Array run(const prim::Concat& concat, const Launch& launch) {
  Array result = Array::allocate(result_type(launch));
  Selection selection = everything_in(result.shape());
  int64_t filled = 0;
  for (const Array& part : launch.operands) {
    selection[concat.dim] = index_range(part.shape()[concat.dim], filled);
    put(result, selection, part);
    filled += part.shape()[concat.dim];
  }
  return result;
}

}  // namespace dtplan::runtime::cpu
