#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/io/text/files.h"

namespace dtplan::app {

/// A file that a command is about to write.
struct Output {
  enum class Kind : uint8_t {
    plan,
    graph,
    cluster,
    problem,
    solution,
    tensors,
    timeline,
    page,
    comparison,  ///< The JSON of `check` or `diff`.
    junit,
    markdown,
    sweep,
    bench,
  };

  io::Path path;  ///< Empty if it was not asked for.
  Kind kind;
  std::string flag = "-o";
};

/// Every command calls this before it starts work. Throws unless each output can be written, is none of the
/// `inputs` and no other output under any name, and replaces nothing but an earlier file of its own kind.
/// Streams and devices lose nothing by being written to, so they may take several outputs.
void guard_outputs(const std::vector<Output>& outputs, const std::vector<io::Path>& inputs);

}  // namespace dtplan::app
