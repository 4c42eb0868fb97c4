#include "planner/problem/split_catalog.h"

#include <algorithm>

namespace dtplan {
namespace {

/// The sets of slots to try as partial together: every set of a few, and otherwise each slot alone and all.
std::vector<std::vector<int>> slot_sets(const std::vector<int>& slots) {
  // Every subset of three slots is seven splits, and each further slot doubles that.
  constexpr int kFew = 3;
  // Splits multiply over the axes, so n slots alone give a wide cat or stack n^axes strategies, each of which
  // saves one operand's reduction out of n.
  constexpr int kMaxAlone = 16;
  if (count(slots) > kMaxAlone) return {slots};
  std::vector<std::vector<int>> sets;
  if (count(slots) > kFew) {
    for (const int slot : slots) sets.push_back({slot});
    sets.push_back(slots);
    return sets;
  }
  for (int mask = 1; mask < 1 << count(slots); ++mask) {
    std::vector<int>& set = sets.emplace_back();
    for (int bit = 0; bit < count(slots); ++bit) {
      if ((mask >> bit & 1) != 0) set.push_back(slots[bit]);
    }
  }
  return sets;
}

}  // namespace

OperationSplits::OperationSplits(const Body& body, SplitFilter allows) : splitter_(body), allows_(allows) {
  add(splitter_.split({}));
}

int OperationSplits::add(std::optional<Split> split) {
  if (!split || (allows_ != nullptr && !allows_(splitter_.body(), *split))) return kIllegal;
  const int id = static_cast<int>(std::ranges::find(splits_, *split) - splits_.begin());
  if (id == count(splits_)) splits_.push_back(std::move(*split));
  return id;
}

int OperationSplits::sharding(int value, const SubDim& sub_dim) {
  return memoized(by_shard_, {value, sub_dim.dim, sub_dim.period, sub_dim.unit}, [&] {
    const AxisPlacement wanted = AxisPlacement::sharded(sub_dim);
    // A shard spreads to the same split from any value that it reaches, so a wide op's operands share one.
    // Only a part of size 1, which may lie on either side of a reshape, depends on where it starts.
    for (int id = 0; id < count(splits_) && sub_dim.size() > 1; ++id) {
      if (splits_[id].values[value].made == wanted) return id;
    }
    return add(splitter_.split({{value, wanted}}));
  });
}

const std::vector<int>& OperationSplits::carrying_some_of(const std::vector<int>& slots,
                                                          const Reduction& reduction) {
  std::vector<double> key = {static_cast<double>(reduction.kind), reduction.order};
  key.insert(key.end(), slots.begin(), slots.end());
  return memoized(by_partials_, key, [&] {
    std::vector<int> ids;
    for (const std::vector<int>& set : slot_sets(slots)) {
      std::vector<Demand> demands;
      demands.reserve(set.size());
      for (const int slot : set) demands.push_back({slot, AxisPlacement::pending(reduction)});
      // Reducing inside the op what could be reduced before it only hides a collective.
      if (std::optional<Split> split = splitter_.split(demands); split && !split->communicates())
        ids.push_back(add(std::move(split)));
    }
    std::erase(ids, kIllegal);
    return ids;
  });
}

const std::vector<int>& OperationSplits::of_whole_dims() {
  if (of_whole_dims_) return *of_whole_dims_;
  const Body& body = splitter_.body();
  std::vector<int> ids;
  for (int value = 0; value < count(body.equations); ++value) {
    const Shape& shape = body.equations[value].type.shape;
    if (value < body.input_count() && !body.reads[value]) continue;
    for (int dim = 0; dim < count(shape); ++dim) {
      const AxisPlacement wanted = AxisPlacement::sharded(SubDim::whole(shape, dim));
      if (shape[dim] < 2 ||
          std::ranges::any_of(ids, [&](int id) { return splits_[id].values[value].made == wanted; }))
        continue;
      if (const int id = sharding(value, wanted.sub_dim); id != kIllegal) ids.push_back(id);
    }
  }
  // A split that shards no input and no result saves no memory, and has to be undone inside the op.
  std::erase_if(ids, [&](int id) {
    const auto is_sharded = [&](int value) { return splits_[id].values[value].made.is_shard(); };
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (is_sharded(slot)) return false;
    }
    return std::ranges::none_of(body.results, is_sharded);
  });
  return of_whole_dims_.emplace(std::move(ids));
}

const std::optional<Strategy>& OperationSplits::through_view(const Placement& input, const Mesh& mesh) {
  return memoized(view_strategies_, input, [&] { return view_strategy(splitter_, input, mesh); });
}

SplitCatalog::SplitCatalog(const Graph& graph, SplitFilter allows) {
  std::unordered_map<const Operation*, int> ids;
  for (const Node& node : graph.nodes) {
    operation_ids_.push_back(memoized(ids, node.operation.get(), [&] {
      operations_.emplace_back(node.body(), allows);
      return count(operations_) - 1;
    }));
  }
}

}  // namespace dtplan
