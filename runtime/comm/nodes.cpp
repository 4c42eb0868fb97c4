#include "runtime/comm/nodes.h"

#include <algorithm>

namespace dtplan::runtime {
namespace {

/// 0 if the cluster has one level, on which all ranks are equally near.
int ranks_a_node(const Cluster& cluster) { return std::min(cluster.host.gpus, cluster.levels.front().gpus); }

}  // namespace

std::vector<int> nodes_of_ranks(Bootstrap& ranks, int local_rank) {
  std::vector<int> nodes;
  for (const std::string& place : ranks.all_gather(ranks.everyone(), std::to_string(local_rank), "start-up"))
    nodes.push_back(nodes.empty() ? 0 : nodes.back() + (place == "0" ? 1 : 0));
  return nodes;
}

int planned_nodes(const Program& program) {
  const int each = ranks_a_node(program.cluster);
  return each == 0 ? 1 : static_cast<int>(ceil_div(program.mesh.gpu_count(), each));
}

std::string split_node_complaint(const Program& program, const std::vector<int>& nodes) {
  const int each = ranks_a_node(program.cluster);
  for (int rank = 1; rank < count(nodes) && each > 0; ++rank) {
    if (rank % each == 0 || nodes[rank] == nodes[rank - 1]) continue;
    const int wanted = std::min(each, count(nodes));
    return fmt::format(
        "the plan is for nodes of {} GPUs, with ranks {} and {} on one, but rank {}'s node has {} of the "
        "processes; launch {} a node ('mpirun -N {}', 'srun --ntasks-per-node {}'), or plan with a --cluster "
        "that has these nodes",
        each, rank - 1, rank, rank - 1, std::ranges::count(nodes, nodes[rank - 1]), wanted, wanted, wanted);
  }
  return "";
}

}  // namespace dtplan::runtime
