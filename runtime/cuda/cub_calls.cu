#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <limits>

#include "kernels/scalar.h"
#include "runtime/cuda/cub_calls.h"

namespace dtplan::runtime::cuda {
namespace {

/// The kind is chosen at run time: these calls are bound by memory, and each instantiation is slow to
/// compile.
struct Combiner {
  Combine kind;

  template <class Number>
  __device__ Number operator()(Number a, Number b) const {
    if (kind == Combine::max) return a > b || a != a ? a : b;
    if (kind == Combine::min) return a < b || a != a ? a : b;
    if constexpr (std::is_integral_v<Number>) {
      return kind == Combine::sum ? kernels::add(a, b) : kernels::multiply(a, b);
    } else {
      return kind == Combine::sum ? a + b : a * b;
    }
  }
};

struct RowOf {
  uint32_t length;
  __host__ __device__ uint32_t operator()(uint32_t index) const { return index / length; }
};

struct Triple {
  int64_t first, second, third;
};

struct InDictionaryOrder {
  __device__ bool operator()(const Triple& a, const Triple& b) const {
    if (a.first != b.first) return a.first < b.first;
    return a.second != b.second ? a.second < b.second : a.third < b.third;
  }
};

}  // namespace

template <class Number>
cudaError_t cub_total(CubCall& call, const Number* in, Number* out, int64_t length, Combine combine) {
  using Limits = std::numeric_limits<Number>;
  Number identity = combine == Combine::product ? 1 : 0;
  if (combine == Combine::max) identity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  if (combine == Combine::min) identity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  return cub::DeviceReduce::Reduce(call.workspace, call.workspace_bytes, in, out, length, Combiner{combine},
                                   identity, call.stream);
}

template <class Number>
cudaError_t cub_scan_rows(CubCall& call, const Number* in, Number* out, uint32_t rows, uint32_t length,
                          Combine combine) {
  const auto row_of = thrust::make_transform_iterator(thrust::counting_iterator<uint32_t>(0), RowOf{length});
  return cub::DeviceScan::InclusiveScanByKey(call.workspace, call.workspace_bytes, row_of, in, out,
                                             Combiner{combine}, rows * length, ::cuda::std::equal_to<>{},
                                             call.stream);
}

cudaError_t cub_sort_triples(CubCall& call, int64_t* triples, int64_t length) {
  return cub::DeviceMergeSort::SortKeys(call.workspace, call.workspace_bytes,
                                        reinterpret_cast<Triple*>(triples), length, InDictionaryOrder{},
                                        call.stream);
}

template cudaError_t cub_total(CubCall&, const float*, float*, int64_t, Combine);
template cudaError_t cub_total(CubCall&, const double*, double*, int64_t, Combine);
template cudaError_t cub_total(CubCall&, const int64_t*, int64_t*, int64_t, Combine);
template cudaError_t cub_scan_rows(CubCall&, const double*, double*, uint32_t, uint32_t, Combine);
template cudaError_t cub_scan_rows(CubCall&, const int64_t*, int64_t*, uint32_t, uint32_t, Combine);

}  // namespace dtplan::runtime::cuda
