#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <stdexcept>

#include "runtime/host/combining.h"
#include "runtime/host/copying.h"
#include "tests/runtime/gpu/host_routines.h"

namespace dtplan::test {
namespace {

using namespace runtime::gpu;

Array array_at(const Memory& memory, int64_t length, DType dtype) {
  require_within(memory, length * size_of(dtype));
  return {{{length}, dtype}, std::shared_ptr<std::byte>(memory.data, [](std::byte*) {})};
}

/// A strided tensor as doubles. One that is written starts as zeros, and goes back when this ends.
class Numbers {
 public:
  Numbers(const TensorDescriptor& layout, const Memory& memory, bool is_written = false)
      : layout_(layout), is_written_(is_written) {
    int64_t last = 0;
    for (size_t dim = 0; dim < layout.sizes.size(); ++dim)
      last += (layout.sizes[dim] - 1) * layout.strides[dim];
    array_ = array_at(memory, last + 1, layout.dtype);
    values_ = is_written ? std::vector<double>(last + 1) : runtime::numbers_of<double>(array_);
  }
  ~Numbers() {
    if (is_written_) runtime::store<double>(array_, 0, values_);
  }
  Numbers(const Numbers&) = delete;
  Numbers& operator=(const Numbers&) = delete;

  int64_t size(int dim) const { return layout_.sizes[dim]; }
  /// A dim of size 1 broadcasts.
  double& operator[](const Shape& position) {
    int64_t offset = 0;
    for (int dim = 0; dim < count(position); ++dim)
      offset += size(dim) == 1 ? 0 : position[dim] * layout_.strides[dim];
    return values_.at(offset);
  }

 private:
  TensorDescriptor layout_;
  bool is_written_;
  Array array_;
  std::vector<double> values_;
};

void for_each_position(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  Shape position(shape.size());
  for (int64_t left = element_count(shape); left > 0; --left) {
    visit(position);
    for (size_t dim = shape.size(); dim-- > 0 && ++position[dim] == shape[dim];) position[dim] = 0;
  }
}

TensorDescriptor layout_of(const Gemm& gemm, const Gemm::Operand& operand, const Memory& memory, int64_t rows,
                           int64_t columns) {
  if (reinterpret_cast<uintptr_t>(memory.data) % operand.alignment != 0 ||
      operand.leading < (operand.is_row_major ? columns : rows))
    throw std::logic_error("cuBLAS would refuse a matrix");
  return {gemm.dtype,
          {gemm.batches, rows, columns},
          {operand.batch_stride, operand.is_row_major ? operand.leading : 1,
           operand.is_row_major ? 1 : operand.leading}};
}

}  // namespace

void require_within(const Memory& memory, int64_t bytes) {
  if (bytes > memory.bytes)
    throw std::logic_error(fmt::format("{} bytes are used of a buffer of {}", bytes, memory.bytes));
}

void run_on_host(const Gemm& gemm, const Tensors& tensors) {
  Numbers a(layout_of(gemm, gemm.a, tensors[0], gemm.m, gemm.k), tensors[0]);
  Numbers b(layout_of(gemm, gemm.b, tensors[1], gemm.k, gemm.n), tensors[1]);
  Numbers c({gemm.dtype, {gemm.batches, gemm.m, gemm.n}, {gemm.m * gemm.n, gemm.n, 1}}, tensors[2], true);
  Shape in_a(3), in_b(3);
  for_each_position({gemm.batches, gemm.m, gemm.n}, [&](const Shape& at) {
    double& total = c[in_a = in_b = at];
    for (in_a[2] = in_b[1] = 0; in_a[2] < gemm.k; ++in_a[2], ++in_b[1]) total += a[in_a] * b[in_b];
  });
}

void run_on_host(const Total& total, const Tensors& tensors) {
  const Array running = Array::allocate({{total.length}, total.dtype});
  run_on_host(RowScan{total.dtype, total.kind, 1, total.length},
              {tensors[0], {running.data(), running.type.bytes()}});
  const int width = size_of(total.dtype);
  std::copy_n(running.data() + running.type.bytes() - width, width,
              array_at(tensors[1], 1, total.dtype).data());
}

void run_on_host(const RowScan& scan, const Tensors& tensors) {
  runtime::with_number_type(scan.dtype, [&]<class Number>(Number) {
    const runtime::Combiner<Number> combiner({scan.kind}, scan.dtype);
    std::vector<Number> numbers =
        runtime::numbers_of<Number>(array_at(tensors[0], scan.rows * scan.length, scan.dtype));
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (i % scan.length > 0) numbers[i] = combiner.add(numbers[i - 1], numbers[i]);
    }
    runtime::store<Number>(array_at(tensors[1], count(numbers), scan.dtype), 0, numbers);
  });
}

void run_on_host(const TripleSort& sort, const Tensors& tensors) {
  auto* triples =
      reinterpret_cast<std::array<int64_t, 3>*>(array_at(tensors[0], 3 * sort.length, DType::int64).data());
  std::sort(triples, triples + sort.length);
}

void run_on_host(const Attention& work, const Tensors& tensors) {
  std::deque<Numbers> all;
  for (int i = 0; i < count(tensors); ++i)
    all.emplace_back(work.tensors.at(i), tensors[i], i >= count(tensors) - (work.is_backward ? 3 : 2));
  Numbers &query = all[0], &key = all[1], &value = all[2];
  const int rest = work.has_bias ? 4 : 3;
  Numbers &output = all[rest], &normalizers = all[rest + (work.is_backward ? 2 : 1)];
  for_each_position({query.size(0), query.size(1), query.size(2)}, [&](const Shape& at) {
    const auto of_row = [&](int64_t last) { return Shape{at[0], at[1], at[2], last}; };
    const auto of_key = [&](int64_t index, int64_t d) {
      return Shape{at[0], at[1] / (query.size(1) / key.size(1)), index, d};
    };
    const int64_t diagonal =
        at[2] + (work.causal == Attention::bottom_right ? key.size(2) - query.size(2) : 0);
    std::vector<double> weights(work.causal == Attention::no ? key.size(2)
                                                             : std::min(key.size(2), diagonal + 1));
    double total = 0;
    for (int index = 0; index < count(weights); ++index) {
      double score = work.has_bias ? all[3][of_row(index)] : 0;
      for (int d = 0; d < query.size(3); ++d) score += work.scale * query[of_row(d)] * key[of_key(index, d)];
      total += weights[index] = std::exp(score);
    }
    if (!work.is_backward) normalizers[of_row(0)] = std::log(total);
    for (int index = 0; index < count(weights) && total > 0; ++index) {
      const double weight = weights[index] / std::exp(normalizers[of_row(0)]);
      double of_score = 0;
      for (int d = 0; d < value.size(3); ++d) {
        if (!work.is_backward) {
          output[of_row(d)] += weight * value[of_key(index, d)];
          continue;
        }
        const double upstream = all[rest + 1][of_row(d)];
        all[rest + 5][of_key(index, d)] += weight * upstream;
        of_score += work.scale * weight * upstream * (value[of_key(index, d)] - output[of_row(d)]);
      }
      for (int d = 0; d < query.size(3) && work.is_backward; ++d) {
        all[rest + 3][of_row(d)] += of_score * key[of_key(index, d)];
        all[rest + 4][of_key(index, d)] += of_score * query[of_row(d)];
      }
    }
  });
}

void run_on_host(const Convolution& work, const Tensors& tensors) {
  // Which of the tensors has the shape of the input, of the weight, and of the output, in each pass.
  constexpr std::array<std::array<int, 3>, 3> kRoles = {{{0, 1, 2}, {2, 1, 0}, {1, 2, 0}}};
  const auto [input, weight, output] = kRoles[work.pass];
  std::array<Numbers, 3> all = {Numbers(work.tensors[0], tensors[0]), Numbers(work.tensors[1], tensors[1]),
                                Numbers(work.tensors[2], tensors[2], true)};
  const Shape& filters = work.tensors[weight].sizes;
  const int64_t groups = all[input].size(1) / filters[1];
  std::array<Shape, 3> at;
  for_each_position(work.tensors[output].sizes,
                    [&, input = input, weight = weight, output = output](const Shape& place) {
                      for_each_position({filters.begin() + 1, filters.end()}, [&](const Shape& tap) {
                        at[output] = at[input] = at[weight] = place;
                        at[weight][0] = place[1];
                        std::ranges::copy(tap, at[weight].begin() + 1);
                        at[input][1] = place[1] / (filters[0] / groups) * filters[1] + tap[0];
                        for (int dim = 2; dim < count(place); ++dim) {
                          at[input][dim] = place[dim] * work.stride[dim - 2] +
                                           tap[dim - 1] * work.dilation[dim - 2] - work.padding[dim - 2];
                          if (at[input][dim] < 0 || at[input][dim] >= all[input].size(dim)) return;
                        }
                        all[2][at[2]] += all[0][at[0]] * all[1][at[1]];
                      });
                    });
}

}  // namespace dtplan::test
