#pragma once

#include "planner/io/plans/origin.h"
#include "planner/io/text/json.h"

/// A plan's "origin". `folder` is the plan file's.
namespace dtplan::io {

Origin origin_from_json(const Field& field, const Path& folder);
Json to_json(const Origin& origin, const Path& folder);

}  // namespace dtplan::io
