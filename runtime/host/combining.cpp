#include "runtime/host/combining.h"

namespace dtplan::runtime {

Array combine(const std::vector<Array>& parts, const Reduction& reduction) {
  const TensorType& type = parts[0].type;
  return with_number_type(type.dtype, [&]<class Number>(Number) {
    const Combiner<Number> combiner(reduction, type.dtype);
    std::vector<Number> totals(parts[0].elements(), combiner.identity());
    for (const Array& part : parts) {
      const std::vector<Number> numbers = numbers_of<Number>(part);
      for (size_t i = 0; i < totals.size(); ++i) totals[i] = combiner.add(totals[i], numbers[i]);
    }
    for (Number& total : totals) total = combiner.finish(total, count(parts));
    return array_of(type, totals);
  });
}

Array neutral_array(const TensorType& type, const Reduction& reduction) {
  return with_number_type(type.dtype, [&]<class Number>(Number) {
    const Combiner<Number> combiner(reduction, type.dtype);
    return array_of(type,
                    std::vector<Number>(element_count(type.shape), combiner.finish(combiner.identity(), 1)));
  });
}

}  // namespace dtplan::runtime
