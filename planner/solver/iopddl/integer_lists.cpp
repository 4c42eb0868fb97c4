#include "planner/solver/iopddl/integer_lists.h"

#include <algorithm>

#include "planner/base/arithmetic.h"
#include "planner/base/hash.h"

namespace dtplan::solver {

int IntegerLists::add(std::span<const int64_t> packed) {
  uint64_t sum = 0;
  uint64_t weighted = 0;
  for (const int64_t value : packed) {
    sum += static_cast<uint64_t>(value) + 1;
    weighted += sum ^ (sum >> 31);
  }
  const uint64_t hash = mix(sum, weighted);
  for (auto [same, end] = ids_.equal_range(hash); same != end; ++same) {
    if (std::ranges::equal(lists_[same->second], packed)) return same->second;
  }
  ids_.emplace(hash, count(lists_));
  lists_.emplace_back(packed.begin(), packed.end());
  return count(lists_) - 1;
}

}  // namespace dtplan::solver
