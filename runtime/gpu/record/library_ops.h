#pragma once

#include <string_view>

#include "planner/ir/graph.h"
#include "planner/sharding/sharded_body.h"
#include "runtime/gpu/record/recorder.h"

/// Operators that a library runs whole. Where it does not take a call, the op's primitives run instead.
namespace dtplan::runtime::gpu {

/// One op on one rank. Its results are still expressions, so one that is replaced was never computed.
struct LocalOp {
  const Operation& operation;
  const ShardedBody& sharded;
  const Mesh& mesh;
  int rank;
  std::vector<Lazy> operands;  ///< Null where it is not read.
  std::vector<Lazy> results;

  /// Null if the argument was left out, or is None.
  const Attribute* argument(std::string_view name) const;
  double number(std::string_view name, double otherwise) const;
  /// Null if there is no such tensor, or it is not read.
  Lazy tensor(std::string_view name) const;
  /// For a backward op, ATen's own or one that --train derived: the slot of its first result's gradient, or
  /// kNone.
  int upstream_slot() const;
  /// For a backward op: the result that is the gradient of `name`, which ATen's own op has at `position`.
  /// Null if that gradient is not asked for.
  Lazy* gradient_of(std::string_view name, int position);
  Region region(int value) const {
    return {operation.body.equations[value].type.shape, sharded.values[value].made, mesh, rank};
  }
  Region region(std::string_view name) const { return region(argument(name)->as<Slot>()->index); }
};

/// Replaces the results of an attention or a convolution by cuDNN's, if it takes the call and the op needs no
/// other rank.
void use_libraries(Recorder& recorder, LocalOp& op);

}  // namespace dtplan::runtime::gpu
