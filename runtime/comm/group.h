#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

/// How the members of a collective are numbered and share its work, on every backend.
namespace dtplan::runtime {

/// World ranks, in the order that they have in a collective.
using Group = std::vector<int>;

/// The group's size if `rank` is not in it.
inline int member_index(const Group& group, int rank) {
  return static_cast<int>(std::ranges::find(group, rank) - group.begin());
}

/// Some bytes of a buffer.
struct Stretch {
  int64_t offset = 0, bytes = 0;
};

/// Where the elements that `member` reduces in an all-reduce begin.
inline int64_t share_start(const Group& group, int member, int64_t elements) {
  return elements * member / std::ssize(group);
}

/// As a reduce-scatter and an all-gather, which is how plans count it however it is done.
inline int64_t elements_received_in_all_reduce(const Group& group, int member, int64_t elements) {
  const int64_t own = share_start(group, member + 1, elements) - share_start(group, member, elements);
  return own * (std::ssize(group) - 1) + elements - own;
}

}  // namespace dtplan::runtime
