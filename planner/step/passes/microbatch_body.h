#pragma once

#include <optional>
#include <vector>

#include "planner/sharding/splitter.h"
#include "planner/step/passes/structure.h"

/// Bodies for one micro-batch. The micro-batches act as one more mesh axis, whose ranks run in turn: a shard
/// along it is one micro-batch's samples, and a partial is its part of a sum over all of them.
namespace dtplan {

struct MicrobatchBody {
  /// What a slot takes: a value of the whole body, which is one of its inputs or is worked out apart.
  struct Operand {
    int value;
    AxisPlacement placement;
  };
  Body body;
  std::vector<Operand> operands;
};

/// Gives the `results` of `body` under `split`. A value that needs all samples, such as a count of labels,
/// becomes an operand. Nothing if such a value is an activation, since the op then mixes its samples.
std::optional<MicrobatchBody> microbatch_body(const Body& body, const Split& split,
                                              const std::vector<Sources>& sources,
                                              const std::vector<int>& results, int microbatches);

/// Takes a whole tensor and a micro-batch's index, and gives that one's shard along `cut`.
Body taking_body(const TensorType& whole, const SubDim& cut);
/// The reverse of taking_body(): a whole tensor of zeros, with the shard in its place.
Body placing_body(const TensorType& whole, const SubDim& cut);

}  // namespace dtplan
