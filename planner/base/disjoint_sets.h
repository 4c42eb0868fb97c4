#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace dtplan {

/// Union-find with path halving, over the numbers below `size`. Each starts in a set of its own.
class DisjointSets {
 public:
  explicit DisjointSets(size_t size) : parents_(size) { std::iota(parents_.begin(), parents_.end(), 0); }

  int leader(int member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  /// The leader of `into` leads both.
  void merge(int member, int into) {
    const int kept = leader(into);
    parents_[leader(member)] = kept;
  }

 private:
  std::vector<int> parents_;
};

}  // namespace dtplan
