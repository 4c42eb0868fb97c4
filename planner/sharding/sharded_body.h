#pragma once

#include <optional>
#include <vector>

#include "planner/sharding/splitter.h"

namespace dtplan {

/// The SPMD form of a body: one split for each mesh axis. The cost model prices it, and every rank executes
/// it on its own shards.
struct ShardedBody {
  struct Entry {
    Placement made;
    AxisSet reduced_axes = 0;  ///< The result is all-reduced over these before anything reads it.
    AxisSet filled_axes = 0;   ///< Along these, replicated data operands are first made partial.
    AxisSet routed_axes = 0;   ///< For a Route: the ranks along these exchange rows.

    Placement held() const;
  };
  std::vector<Entry> values;
};

/// The placements in which an op takes its inputs and gives its results. An input that is not read is R.
struct Strategy {
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  bool operator==(const Strategy&) const = default;
};

/// Nothing if the splits cut across each other, leave a value partial under reductions that don't commute, or
/// give a rank blocks of a Route that are not consecutive.
std::optional<ShardedBody> combine_splits(const std::vector<const Split*>& splits, const Mesh& mesh);

Strategy strategy_of(const Body& body, const ShardedBody& sharded);

/// What the split along `axis` must meet to give `strategy`.
std::vector<Demand> demands_of(const Body& body, const Strategy& strategy, int axis);

/// How the body runs under `strategy`; nothing if the strategy is illegal.
std::optional<ShardedBody> shard_body(const Splitter& splitter, const Strategy& strategy, const Mesh& mesh);

/// Whether shard_body() finds `sharded` again from its strategy alone, as lowering must. That can fail only
/// where a pin splits a dim of size 1, which has no one place in a reshape.
bool follows_from_operands(const Splitter& splitter, const ShardedBody& sharded, const Mesh& mesh);

/// The strategy of a view whose input arrives in `input`; nothing if the placement cannot pass through it.
std::optional<Strategy> view_strategy(const Splitter& splitter, const Placement& input, const Mesh& mesh);

}  // namespace dtplan
