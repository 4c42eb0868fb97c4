#include "kernels/philox.h"
#include "runtime/cpu/primitives.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {

Array run(const prim::Constant& constant, const Launch& launch) {
  const TensorType& type = launch.equation.type;
  return is_floating(type.dtype) ? array_of<double>(type, {constant.real})
                                 : array_of<int64_t>(type, {constant.integer});
}

Array run(const prim::Iota& /*iota*/, const Launch& launch) {
  return array_of(result_type(launch), launch.result.indices(0));
}

Array run(const prim::Random& random, const Launch& launch) {
  const uint64_t stream = launch.operands.empty() ? prim::random_stream(launch.node, random.draw)
                                                  : numbers_of<int64_t>(launch.operands[0])[0];
  std::vector<double> numbers;
  for (const int64_t index : flat_offsets(global_selection(launch.result), strides_of(launch.result.whole))) {
    numbers.push_back(kernels::uniform(launch.seed, stream, index));
  }
  return array_of(result_type(launch), numbers);
}

}  // namespace dtplan::runtime::cpu
