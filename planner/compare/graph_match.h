#pragma once

#include <vector>

#include "planner/models/model.h"

namespace dtplan {

/// Which things of an old graph are which of a new one. kNone stands for one that has no partner.
struct Pairing {
  Pairing(size_t olds, size_t news) : to_new(olds, kNone), to_old(news, kNone) {}

  void pair(int old_one, int new_one) {
    to_new[old_one] = new_one;
    to_old[new_one] = old_one;
  }

  std::vector<int> to_new, to_old;
};

struct GraphMatch {
  Pairing inputs, nodes, outputs, tensors;
  /// Everything has a partner with the same wiring. Sizes, arguments and pins may differ.
  bool has_same_form = false;
  /// The two differ only in names and in the order of independent ops.
  bool is_same = false;
};

/// Seed-and-extend graph matching. Ops are hashed with all that leads to them and all that follows, as in a
/// Merkle tree. Equal hashes and module paths seed the match, which then grows along edges, likeliest pair
/// first. Names only break ties, since an export renumbers every op that follows an inserted one. Partners
/// always have the same operator.
GraphMatch match_graphs(const Model& before, const Model& after);
/// The same, with no regard to pins.
GraphMatch match_graphs(const Graph& before, const Graph& after);

}  // namespace dtplan
