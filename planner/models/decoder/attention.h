#pragma once

#include "planner/models/decoder/modules.h"

namespace dtplan::models {

/// The cosines and sines of every position, computed once in the graph for all the layers that use them.
class RotaryTables {
 public:
  /// Computes them for `rope`, unless it has them.
  void add(ModuleWriter& writer, const Rope& rope);
  /// Turns the first `rope.width` features of `x`, which is [batch, heads, rows, features].
  Var rotate(Var x, const Rope& rope) const;

 private:
  struct Table {
    Rope rope;
    Var cosines, sines;
  };
  std::vector<Table> tables_;
};

/// A layer's attention module, from [batch, rows, width] to the same shape.
Var self_attention(ModuleWriter& writer, Var x, const AttentionConfig& config, const RotaryTables& rotary);

}  // namespace dtplan::models
