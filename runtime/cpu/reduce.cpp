#include <algorithm>

#include "runtime/cpu/primitives.h"
#include "runtime/host/combining.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime::cpu {

Array run(const prim::Reduce& reduce, const Launch& launch) {
  const Array& input = launch.operands[0];
  std::vector<int> order;
  Shape kept;
  for (int dim = 0; dim < input.type.rank(); ++dim) {
    if (std::ranges::binary_search(reduce.dims, dim)) continue;
    order.push_back(dim);
    kept.push_back(input.shape()[dim]);
  }
  order.insert(order.end(), reduce.dims.begin(), reduce.dims.end());
  const Array rows = transposed(input, order);
  return with_number_type(input.type.dtype, [&]<class Number>(Number) {
    const Combiner<Number> combiner(reduce.reduction, input.type.dtype);
    std::vector<Number> totals(element_count(kept));
    const int64_t length = totals.empty() ? 0 : rows.elements() / element_count(kept);
    std::vector<Number> row(length);
    for (size_t index = 0; index < totals.size(); ++index) {
      load<Number>(rows, static_cast<int64_t>(index) * length, row);
      Number total = combiner.identity();
      for (const Number element : row) total = combiner.add(total, element);
      totals[index] = combiner.finish(total, length);
    }
    return array_of({kept, input.type.dtype}, totals);
  });
}

Array run(const prim::Scan& scan, const Launch& launch) {
  const Array& input = launch.operands[0];
  const int64_t stride = strides_of(input.shape())[scan.dim];
  const int64_t length = input.shape()[scan.dim];
  return with_number_type(input.type.dtype, [&]<class Number>(Number) {
    const Combiner<Number> combiner(scan.reduction, input.type.dtype);
    std::vector<Number> numbers = numbers_of<Number>(input);
    for (int64_t flat = 0, elements = input.elements(); flat < elements; ++flat) {
      if (flat / stride % length > 0) numbers[flat] = combiner.add(numbers[flat - stride], numbers[flat]);
    }
    return array_of(input.type, numbers);
  });
}

}  // namespace dtplan::runtime::cpu
