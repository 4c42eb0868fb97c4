#pragma once

#include <unordered_map>
#include <vector>

#include "planner/io/text/json.h"

namespace dtplan::io {

/// A graph's "ops" in an order in which they can run.
class OpSorter {
 public:
  /// The order is the file's own wherever that works. Throws if the ops form a cycle. Names that nothing
  /// defines, or that two things do, are left for the reader to refuse.
  OpSorter(const Field& inputs, const Field& ops);

  const std::vector<Field>& ops() const { return ops_; }
  bool differs_from_file() const { return differs_; }
  /// How many operands name this tensor. Counted only if the order differs from the file's.
  int readers(const std::string& name) const;

 private:
  std::vector<Field> ops_;
  bool differs_ = false;
  std::unordered_map<std::string_view, int> readers_;
};

}  // namespace dtplan::io
