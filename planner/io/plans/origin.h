#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "planner/io/text/files.h"

namespace dtplan::io {

/// How a plan was made, so that it can be made again. Paths here open from the working folder; in a plan file
/// they are relative to that file. kStandardInput stands for any stream, which cannot be read again.
struct Origin {
  struct Option {
    std::string flag;                    ///< "--mesh"
    std::optional<std::string> value{};  ///< Nothing for a switch.
    bool is_file = false;
  };

  Path graph{};  ///< Empty if the plan does not say.
  std::vector<Option> options{};

  bool gives(std::string_view flag) const { return std::ranges::count(options, flag, &Option::flag) > 0; }
};

}  // namespace dtplan::io
