#pragma once

#include <vector>

#include "planner/plan/program.h"

/// What a GPU holds beside a step's live tensors. docs/cost-model.md has the figures' sources.
namespace dtplan {

/// The inputs that an optimizer trains: the parameters that have a gradient.
std::vector<int> trained_inputs(const Graph& graph);
/// The size of a parameter's state, as a multiple of its own shard in `placement`.
double state_per_parameter(const OutsideState& state, DType dtype, const Placement& placement,
                           const Mesh& mesh);

/// Whether NCCL runs it as sends between pairs of ranks, which have buffers of their own.
constexpr bool connects_pairs(MoveKind kind) {
  return kind == MoveKind::all_to_all || kind == MoveKind::permute;
}

/// What NCCL allocates on a GPU for the communicator along some axes, and what more for each kind of send.
struct CommunicatorBytes {
  int64_t collectives, all_to_all, permute;
};
CommunicatorBytes communicator_bytes(AxisSet axes, const Mesh& mesh, const Cluster& cluster);

/// What NCCL allocates on a GPU for the communicators of some collectives.
int64_t nccl_bytes(const std::vector<Move>& collectives, const Mesh& mesh, const Cluster& cluster);

/// Of a program whose peak memory is known.
Overheads overheads_of(const Program& program, int64_t peak_bytes, int pipeline_rank);
/// By rank of the pipeline.
std::vector<int64_t> outside_state_bytes(const Program& program);

/// The overheads that depend on the plan, though not on its peak: NCCL's, and a framework's copy of the
/// gradients.
int64_t own_overheads(const Summary& summary);
/// The most that tensors may take on a GPU where those take `overheads`.
int64_t room_for_tensors(const Cluster& cluster, int64_t overheads);

}  // namespace dtplan
