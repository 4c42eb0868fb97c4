#pragma once

#include "planner/io/text/json.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::io {

Json to_json(const Recipe& recipe);
Recipe recipe_from_json(const Field& field);

}  // namespace dtplan::io
