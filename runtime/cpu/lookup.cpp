#include <cstring>

#include "runtime/cpu/primitives.h"
#include "runtime/host/combining.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime::cpu {
namespace {

constexpr int64_t kElsewhere = -1;

/// For each element of `space`, its place in this rank's shard of the table, or kElsewhere.
/// The index operands start at operand 1.
Indices table_offsets(const std::vector<int>& addressing, const Launch& launch, const Region& table,
                      const Shape& space) {
  const Shape table_strides = strides_of(table.shape());
  Shape space_strides(space.size());
  for (size_t dim = 0; dim < addressing.size(); ++dim) {
    if (addressing[dim] != prim::kIndexed) space_strides[addressing[dim]] += table_strides[dim];
  }
  Indices offsets = flat_offsets(everything_in(space), space_strides);
  size_t operand = 1;
  for (int dim = 0; dim < count(addressing); ++dim) {
    if (addressing[dim] != prim::kIndexed) continue;
    const int64_t size = table.whole[dim];
    Indices local_index(size, kElsewhere);
    int64_t next = 0;
    for (const int64_t held : table.indices(dim)) local_index[held] = next++;
    const Indices indices = numbers_of<int64_t>(broadcast(launch.operands[operand++], space));
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (indices[i] < -size || indices[i] >= size) {
        throw InputError("index {} is out of range for a dim of size {}; check the inputs' values",
                         indices[i], size);
      }
      const int64_t local = local_index[indices[i] < 0 ? indices[i] + size : indices[i]];
      offsets[i] = offsets[i] == kElsewhere || local == kElsewhere ? kElsewhere
                                                                   : offsets[i] + local * table_strides[dim];
    }
  }
  return offsets;
}

}  // namespace

Array run(const prim::Gather& gather, const Launch& launch) {
  Array result = Array::allocate(result_type(launch));
  const size_t width = size_of(result.type.dtype);
  std::byte* target = result.data();
  for (const int64_t offset : table_offsets(gather.addressing, launch, launch.regions[0], result.shape())) {
    if (offset == kElsewhere) {
      std::memset(target, 0, width);
    } else {
      std::memcpy(target, launch.operands[0].data() + offset * width, width);
    }
    target += width;
  }
  return result;
}

Array run(const prim::Scatter& scatter, const Launch& launch) {
  const TensorType type = result_type(launch);
  const Indices offsets =
      table_offsets(scatter.addressing, launch, launch.result, launch.operands[0].shape());
  return with_number_type(type.dtype, [&]<class Number>(Number) {
    const Combiner<Number> combiner(scatter.combine.value_or(Reduction{}), type.dtype);
    const std::vector<Number> updates = numbers_of<Number>(launch.operands[0]);
    std::vector<Number> table = scatter.combine
                                    ? std::vector<Number>(element_count(type.shape), combiner.identity())
                                    : numbers_of<Number>(launch.operands.back());
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] != kElsewhere)
        table[offsets[i]] = scatter.combine ? combiner.add(table[offsets[i]], updates[i]) : updates[i];
    }
    return array_of(type, table);
  });
}

}  // namespace dtplan::runtime::cpu
