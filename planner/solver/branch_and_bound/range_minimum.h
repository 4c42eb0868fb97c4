#pragma once

#include <algorithm>
#include <bit>
#include <vector>

namespace dtplan::solver {

/// The least of any range of fixed values, in constant time.
class RangeMinimum {
 public:
  explicit RangeMinimum(std::vector<double> values) : levels_{std::move(values)} {
    for (size_t width = 1; width < levels_.back().size(); width *= 2) {
      const std::vector<double>& below = levels_.back();
      std::vector<double> level(below.size() - width);
      for (size_t i = 0; i < level.size(); ++i) level[i] = std::min(below[i], below[i + width]);
      levels_.push_back(std::move(level));
    }
  }

  /// Of [begin, end), which is not empty.
  double operator()(int begin, int end) const {
    const int level = std::bit_width(static_cast<unsigned>(end - begin)) - 1;
    return std::min(levels_[level][begin], levels_[level][end - (1 << level)]);
  }

 private:
  std::vector<std::vector<double>> levels_;
};

}  // namespace dtplan::solver
