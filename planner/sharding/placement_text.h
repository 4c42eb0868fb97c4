#pragma once

#include <string>
#include <vector>

#include "planner/sharding/placement.h"

namespace dtplan {

/// A placement as users write it, one entry an axis: R, S(d), P(op), DTensor's spellings of those, At(i),
/// or S(d,period=P,unit=U) for a part of a dim. It means something only with a tensor and a mesh.
using PlacementText = std::vector<std::string>;

/// Splits "S(0),R" or "[S(0), R]" into its entries.
PlacementText split_placement(std::string_view text);

/// Returns the canonical placement; throws with the cause and a remedy if `text` does not suit the tensor.
Placement parse_placement(const PlacementText& text, const TensorType& type, const Mesh& mesh);

/// As parse_placement, but keeps what was written on axes of size 1 and on empty dims.
PlacementText respell_placement(const PlacementText& text, const TensorType& type, const Mesh& mesh);

PlacementText format_placement(const Placement& placement, const Shape& shape, const Mesh& mesh);
/// "[S(0), R]"
std::string to_string(const PlacementText& text);

}  // namespace dtplan
