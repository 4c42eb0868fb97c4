#include "runtime/cpu/primitives.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "kernels/philox.h"
#include "runtime/cpu/blas.h"
#include "runtime/host/batched_matmul.h"
#include "runtime/host/combining.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {
namespace {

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

Array run(const prim::Bitcast& /*bitcast*/, const Launch& launch) {
  return {result_type(launch), launch.operands[0].storage};
}

Array run(const prim::Reshape& /*reshape*/, const Launch& launch) {
  Array result = launch.operands[0].reshaped(launch.result.shape());
  if (result.elements() != launch.operands[0].elements())
    throw Rejection("the shards of its operand and result do not line up");
  return result;
}

Array run(const prim::Transpose& transpose, const Launch& launch) {
  return transposed(launch.operands[0], transpose.order);
}

Array run(const prim::Broadcast& /*broadcast*/, const Launch& launch) {
  return broadcast(launch.operands[0], launch.result.shape());
}

Array run(const prim::Slice& slice, const Launch& launch) {
  Selection selection = everything_in(launch.operands[0].shape());
  selection[slice.dim] = index_range(launch.result.shape()[slice.dim],
                                     launch.regions[0].slice_start(slice.dim, slice.start), slice.step);
  return take(launch.operands[0], selection);
}

Array run(const prim::Concat& concat, const Launch& launch) {
  Array result = Array::allocate(result_type(launch));
  Selection selection = everything_in(result.shape());
  int64_t filled = 0;
  for (const Array& part : launch.operands) {
    selection[concat.dim] = index_range(part.shape()[concat.dim], filled);
    put(result, selection, part);
    filled += part.shape()[concat.dim];
  }
  return result;
}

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

template <class Number>
Array multiply_batches(const Array& lhs, const Array& rhs, const BatchedMatmul& matmul, DType dtype) {
  const int64_t m = matmul.m, n = matmul.n, k = matmul.k;
  if (std::max({m, n, k}) > INT32_MAX)
    throw MachineError("a matrix has a side of over 2^31, which BLAS cannot take; use more ranks");
  Array result = Array::allocate({matmul.output_shape, dtype});
  std::vector<Number> a(m * k);
  std::vector<Number> b(k * n);
  std::vector<Number> c(m * n);
  for (int64_t batch = 0; batch < matmul.batches && !c.empty(); ++batch) {
    load<Number>(lhs, batch * m * k, a);
    load<Number>(rhs, batch * k * n, b);
    if (k > 0)
      multiply_matrices(static_cast<int>(m), static_cast<int>(n), static_cast<int>(k), a.data(), b.data(),
                        c.data());
    store<Number>(result, batch * m * n, c);
  }
  return result;
}

Array run(const prim::Contract& contract, const Launch& launch) {
  const BatchedMatmul matmul =
      as_batched_matmul(contract, launch.operands[0].shape(), launch.operands[1].shape());
  const Array lhs = transposed(launch.operands[0], matmul.lhs_order);
  const Array rhs = transposed(launch.operands[1], matmul.rhs_order);
  const DType dtype = launch.equation.type.dtype;
  auto* multiply = dtype == DType::float64 ? multiply_batches<double> : multiply_batches<float>;
  if (!is_floating(dtype)) multiply = multiply_batches<int64_t>;
  return transposed(multiply(lhs, rhs, matmul, dtype), matmul.result_order);
}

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

}  // namespace
Array compute(const Launch& launch) {
  return std::visit(
      [&](const auto& primitive) -> Array {
        if constexpr (requires { run(primitive, launch); }) {
          return run(primitive, launch);
        } else {
          throw std::logic_error("a primitive has no CPU kernel");
        }
      },
      launch.equation.primitive);
}

}  // namespace dtplan::runtime::cpu
