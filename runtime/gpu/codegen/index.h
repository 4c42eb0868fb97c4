#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/ir/tensor_type.h"

namespace dtplan::runtime::gpu {

/// Symbolic index arithmetic. An Index is a non-negative integer in a kernel: a constant plus a sum of
/// mixed-radix digits, factor * (variable / unit % range). Digits that a reshape took apart join again, so a
/// kernel divides only where it must, and can see which accesses are contiguous.
class Index {
 public:
  /// What a value changes with. Each kind includes those before it.
  enum Variation : uint8_t { with_row, with_thread, with_lane };

  Index(int64_t constant = 0) : constant_(constant) {}
  /// One that lies in [0, range).
  static Index variable(std::string text, int64_t range, Variation variation);
  static Index lane(int lanes) { return variable("lane", lanes, with_lane); }

  Index operator+(const Index& other) const;
  Index operator*(int64_t factor) const;
  /// The quotient and the remainder.
  std::pair<Index, Index> divide(int64_t divisor) const;

  Variation variation() const;
  int64_t largest() const;
  std::string text() const;
  /// Whether it is a multiple of `lanes`, plus the lane.
  bool is_aligned_run(int lanes) const;
  Index at_first_lane() const;
  /// Its remainder by `divisor`, if that never changes.
  std::optional<int64_t> fixed_remainder(int64_t divisor) const;

 private:
  struct Variable {
    std::string text;
    int64_t range;
    Variation variation;
    std::shared_ptr<const Index> sum{};  ///< If it only names one, to take digits of it.
  };
  /// factor * (variable / unit % range)
  struct Term {
    Variable variable;
    int64_t unit, range, factor;

    bool reaches_top() const { return unit * range >= variable.range; }
  };
  void simplify();
  bool join_two_terms();

  std::vector<Term> terms_;
  int64_t constant_;
};

using Position = std::vector<Index>;

Index offset_of(const Position& position, const Shape& strides);
/// The position of the element at row-major offset `flat`.
Position position_in(const Shape& shape, Index flat);

}  // namespace dtplan::runtime::gpu
