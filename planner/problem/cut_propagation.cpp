#include "planner/problem/cut_propagation.h"

#include <algorithm>

namespace dtplan {

CutPropagation::CutPropagation(const Graph& graph, const OpOrder& op_order, SplitCatalog& catalog)
    : graph_(graph),
      catalog_(catalog),
      mentions_(graph.tensors.size()),
      cuts_(graph.tensors.size()),
      splits_(graph.nodes.size()) {
  for (int node = 0; node < count(graph.nodes); ++node) {
    if (!op_order.is_live(node)) continue;
    for_each_operand(graph.nodes[node], [&](TensorId tensor, int value) {
      mentions_[tensor].push_back({node, value});
    });
  }
}

void CutPropagation::add_cut(TensorId tensor, const SubDim& cut) {
  constexpr int kMaxCutsOfADim = 8;  // Reshapes that regroup a dim again and again would otherwise not stop.
  std::vector<SubDim>& known = cuts_[tensor];
  if (std::ranges::count(known, cut) > 0 ||
      std::ranges::count(known, cut.dim, &SubDim::dim) >= kMaxCutsOfADim)
    return;
  known.push_back(cut);
  pending_.emplace_back(tensor, cut);
}

void CutPropagation::add_split(int node, int split) {
  if (split == OperationSplits::kIllegal || std::ranges::count(splits_[node], split) > 0) return;
  splits_[node].push_back(split);
  const Split& added = catalog_.of(node)[split];
  for_each_operand(graph_.nodes[node], [&](TensorId tensor, int value) {
    if (added.values[value].made.is_shard()) add_cut(tensor, added.values[value].made.sub_dim);
  });
}

void CutPropagation::spread() {
  for (size_t next = 0; next < pending_.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
    const auto [tensor, cut] = pending_[next];
    for (const Mention& mention : mentions_[tensor])
      add_split(mention.node, catalog_.of(mention.node).sharding(mention.value, cut));
  }
  pending_.clear();
}

}  // namespace dtplan
