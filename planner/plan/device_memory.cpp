#include "planner/plan/device_memory.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "planner/cost/collectives.h"
#include "planner/plan/segments.h"

namespace dtplan {
namespace {

constexpr int64_t kMib = int64_t{1} << 20;

/// With its kernels loaded lazily, which is CUDA's default.
constexpr int64_t kCudaContext = 563 * kMib;
/// cuBLAS and cuBLASLt take 32 MiB each for the forward and for the backward thread. As much again is for
/// cuDNN's and the other libraries' scratch.
constexpr int64_t kWorkspaces = 256 * kMib;

// Measured sizes of NCCL's buffers. The first communicator also brings in NCCL's kernels.
constexpr int64_t kFirstCommunicator = 1536 * kMib;
constexpr int64_t kCommunicatorOfTwo = 544'000'000, kCommunicatorOfMore = 688'000'000;
/// For each GPU of a node that sums through the NVLink switch: 2 MiB on each of 16 channels.
constexpr int64_t kSwitchBuffers = 32 * kMib;
/// An all-to-all among 8 GPUs connects each pair on 32 channels, and takes 3.3 GB. With more peers NCCL
/// gives each fewer channels, and the peers in other nodes share one set of buffers.
constexpr int64_t kPeerBuffers = 3'300'000'000 / 7;
constexpr int kMaxPeerBuffers = 7;
/// A permute sends to one peer, and receives from one.
constexpr int kPeersOfPermute = 2;

}  // namespace

std::vector<int> trained_inputs(const Graph& graph) {
  std::vector<int> inputs;
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone && graph.inputs[output.gradient_of].kind == InputKind::parameter)
      inputs.push_back(output.gradient_of);
  }
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  return inputs;
}

std::vector<int64_t> outside_state_bytes(const Program& program) {
  std::vector<int64_t> by_rank(program.mesh.pipeline_size());
  if (!program.outside_state) return by_rank;
  const Graph& graph = program.graph();
  for (const int input : trained_inputs(graph)) {
    const TensorType& type = graph.tensors[graph.inputs[input].tensor].type;
    const Placement& placement = program.inputs[input];
    const double own = state_per_parameter(*program.outside_state, type.dtype, placement, program.mesh) *
                       static_cast<double>(local_bytes(type, placement, program.mesh));
    int64_t& bytes = by_rank[pipeline_rank_of(program, graph.inputs[input].tensor)];
    bytes = checked_add(bytes, std::llround(std::min(std::ceil(own), 9e18)));
  }
  return by_rank;
}

double state_per_parameter(const OutsideState& state, DType dtype, const Placement& placement,
                           const Mesh& mesh) {
  const DType own = state.is_mixed ? compute_type(dtype) : dtype;
  const int tensors = own == dtype ? 2 : 3;
  const int parts = mesh.group_size(state.split_axes & axes_of_kind(placement, AxisPlacement::replicate));
  return static_cast<double>(tensors * size_of(own)) / static_cast<double>(size_of(dtype) * parts);
}

CommunicatorBytes communicator_bytes(AxisSet axes, const Mesh& mesh, const Cluster& cluster) {
  const Spread in_node = spread_of(mesh, axes, cluster).front();
  const bool uses_switch = in_node.members > 2 && cluster.levels.front().tuning.switch_rate > 0;
  const int peers = std::min(in_node.members - 1, kMaxPeerBuffers) + (in_node.domains > 1 ? 1 : 0);
  return {(mesh.group_size(axes) > 2 ? kCommunicatorOfMore : kCommunicatorOfTwo) +
              (uses_switch ? kSwitchBuffers * cluster.host.gpus : 0),
          peers * kPeerBuffers, std::min(peers, kPeersOfPermute) * kPeerBuffers};
}

int64_t nccl_bytes(const std::vector<Move>& collectives, const Mesh& mesh, const Cluster& cluster) {
  std::map<AxisSet, int64_t> communicators;
  for (const Move& move : collectives) {
    const CommunicatorBytes own = communicator_bytes(move.axes, mesh, cluster);
    const int64_t of_sends = move.kind == MoveKind::all_to_all ? own.all_to_all
                             : move.kind == MoveKind::permute  ? own.permute
                                                               : 0;
    communicators[move.axes] = std::max(communicators[move.axes], own.collectives + of_sends);
  }
  if (mesh.has_pipeline()) {
    const CommunicatorBytes own =
        communicator_bytes(axis_bit(mesh.pipeline_position()), mesh.whole(), cluster);
    communicators[0] = own.collectives + own.permute;
  }
  int64_t bytes = communicators.empty() ? 0 : kFirstCommunicator - kCommunicatorOfTwo;
  for (const auto& [axes, own] : communicators) bytes += own;
  return bytes;
}

Overheads overheads_of(const Program& program, int64_t peak_bytes, int pipeline_rank) {
  std::vector<Move> collectives;
  for (const Program::Command& command : program.commands) {
    for (const Program::Collective& collective : command.collectives) {
      if (std::ranges::count(collectives, collective.move) == 0) collectives.push_back(collective.move);
    }
  }
  const int64_t state = outside_state_bytes(program)[pipeline_rank];
  const int64_t tensors = checked_add(peak_bytes, state);
  const Framework& framework = program.cluster.framework;
  int64_t copies = 0;
  for (const GraphOutput& output : program.graph().outputs) {
    const int input = output.placed_like();
    if (!framework.keeps_half_gradients || input == kNone ||
        program.graph().inputs[input].kind != InputKind::parameter)
      continue;
    const TensorId tensor = program.graph().inputs[input].tensor;
    if (pipeline_rank_of(program, tensor) == pipeline_rank)
      copies += local_bytes(program.graph().tensors[tensor].type, program.inputs[input], program.mesh);
  }
  return {state, kWorkspaces + copies,
          std::llround(std::min(framework.allocator_waste * static_cast<double>(tensors), 1e18)),
          nccl_bytes(collectives, program.mesh, program.cluster), kCudaContext};
}

int64_t own_overheads(const Summary& summary) {
  return summary.overhead(Overhead::nccl) + summary.overhead(Overhead::workspaces) - kWorkspaces;
}

int64_t room_for_tensors(const Cluster& cluster, int64_t overheads) {
  // A byte less, since the waste is rounded.
  const auto left =
      static_cast<double>(cluster.gpu.memory_bytes - kCudaContext - kWorkspaces - overheads - 1);
  return static_cast<int64_t>(std::clamp(left / (1 + cluster.framework.allocator_waste), 0.0, 9e18));
}

}  // namespace dtplan
