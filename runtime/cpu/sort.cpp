#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/cpu/primitives.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {

Array run(const prim::Sort& sort, const Launch& launch) {
  const Array& input = launch.operands[0];
  const Shape strides = strides_of(input.shape());
  const int64_t stride = strides[sort.dim];
  Selection firsts = everything_in(input.shape());
  const Indices positions = std::exchange(firsts[sort.dim], {0});
  Indices result(input.elements());
  with_number_type(input.type.dtype, [&]<class Number>(Number) {
    const std::vector<Number> numbers = numbers_of<Number>(input);
    const auto is_less = [](Number a, Number b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    for (const int64_t first : flat_offsets(firsts, strides)) {
      Indices order = positions;
      std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
        if (sort.descending) std::swap(a, b);
        return is_less(numbers[first + a * stride], numbers[first + b * stride]);
      });
      for (const int64_t position : positions) result[first + position * stride] = order[position];
    }
  });
  return array_of({input.shape(), DType::int64}, result);
}

}  // namespace dtplan::runtime::cpu
