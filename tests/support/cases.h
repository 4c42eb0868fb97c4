#pragma once

#include <string>

#include "planner/ir/array.h"
#include "planner/models/model.h"

namespace dtplan::test {

/// A graph with values for its inputs and outputs.
struct Case {
  std::string id;
  Model model;
  NamedArrays inputs, expected;
};

/// From one line of a file of cases.
Case case_from(const std::string& line);

}  // namespace dtplan::test
