#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace dtplan::solver {

__extension__ using Wide = __int128;

/// Lists of whole numbers, in which equal lists are stored once. An entry takes 8 bytes, and the rare one
/// that needs more is kept on the side.
class IntegerLists {
 public:
  /// The form in which add() takes a number.
  int64_t pack(Wide value) {
    if (value >= 0 && value <= INT64_MAX) return static_cast<int64_t>(value);
    outsize_.push_back(value);
    return -static_cast<int64_t>(outsize_.size());
  }
  int add(std::span<const int64_t> packed);

  size_t size(int list) const { return lists_[list].size(); }
  Wide at(int list, size_t index) const {
    const int64_t packed = lists_[list][index];
    return packed >= 0 ? packed : outsize_[-packed - 1];
  }

 private:
  std::vector<std::vector<int64_t>> lists_;
  std::vector<Wide> outsize_;
  std::unordered_multimap<uint64_t, int> ids_;
};

}  // namespace dtplan::solver
