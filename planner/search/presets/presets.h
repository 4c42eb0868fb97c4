#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/sharding/mesh.h"

namespace dtplan {

/// A hand-written layout, as a job for each mesh axis.
struct Layout {
  AxisSet data_axes = 0;      ///< These split the batch.
  AxisSet sharding_axes = 0;  ///< Those of them that also split each parameter between its uses.
  int tensor_axis = kNone;
  AxisSet gradient_axes = 0;  ///< Those that split the sums of gradients: the sharding axes, or more.
  AxisSet state_axes = 0;     ///< Those that split the optimizer's state: the gradient axes, or more.

  bool operator==(const Layout&) const = default;
};

/// "ddp", "zero1", "zero2", "fsdp", "hzero1" and "hsdp", then each with "+tp"; "ddp+tp" is called "tp".
const std::vector<std::string>& layout_names();

/// The tensor-parallel axis is the one named tp, else the last. Every other axis is a data axis, and hsdp
/// and hzero1 shard within the last of those. On a mesh of one axis, hsdp and fsdp+tp lose what they have no
/// axis for.
Layout layout_named(std::string_view name, const Mesh& mesh);

/// How many mesh axes a hand-written layout needs to be all that its name says.
int axes_needed(std::string_view name);

/// Says so if a strategy cannot mean on this graph or mesh what its name promises.
void warn_of_misfit(const std::string& strategy, const Graph& graph, const Mesh& mesh);

}  // namespace dtplan
