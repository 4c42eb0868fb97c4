#include <algorithm>
#include <array>

#include "runtime/cuda/cub_calls.h"
#include "runtime/cuda/libraries.h"

namespace dtplan::runtime::cuda {
namespace {

Combine combine_of(Reduction::Kind kind) {
  if (kind == Reduction::max) return Combine::max;
  if (kind == Reduction::min) return Combine::min;
  return kind == Reduction::product ? Combine::product : Combine::sum;
}

template <class Number>
Number* numbers_in(const gpu::Memory& memory) {
  return reinterpret_cast<Number*>(memory.data);
}

template <class Algorithm>
std::unique_ptr<gpu::Routine> cub_routine(const Streams& streams, Algorithm algorithm) {
  CubCall sizing{nullptr, 0, streams.compute};
  require_success(algorithm(sizing, std::array<gpu::Memory, 2>{}), "sizing a CUB call");
  return routine_of(streams, std::max<int64_t>(1, static_cast<int64_t>(sizing.workspace_bytes)),
                    [=](Tensors tensors, gpu::Memory workspace, cudaStream_t stream) {
                      CubCall call{workspace.data, static_cast<size_t>(workspace.bytes), stream};
                      require_success(algorithm(call, tensors), "starting a CUB call");
                    });
}

template <class Number>
std::unique_ptr<gpu::Routine> total_of(const gpu::Total& total, const Streams& streams) {
  return cub_routine(streams, [total](CubCall& call, Tensors tensors) {
    return cub_total(call, numbers_in<const Number>(tensors[0]), numbers_in<Number>(tensors[1]), total.length,
                     combine_of(total.kind));
  });
}

template <class Number>
std::unique_ptr<gpu::Routine> scan_of(const gpu::RowScan& scan, const Streams& streams) {
  return cub_routine(streams, [scan](CubCall& call, Tensors tensors) {
    return cub_scan_rows(call, numbers_in<const Number>(tensors[0]), numbers_in<Number>(tensors[1]),
                         static_cast<uint32_t>(scan.rows), static_cast<uint32_t>(scan.length),
                         combine_of(scan.kind));
  });
}

}  // namespace

std::unique_ptr<gpu::Routine> prepare_total(const gpu::Total& total, const Streams& streams) {
  if (total.dtype == DType::float32) return total_of<float>(total, streams);
  return total.dtype == DType::float64 ? total_of<double>(total, streams) : total_of<int64_t>(total, streams);
}

std::unique_ptr<gpu::Routine> prepare_scan(const gpu::RowScan& scan, const Streams& streams) {
  if (scan.rows * scan.length > INT32_MAX)
    throw MachineError("a scan of over 2^31 elements does not fit one GPU; use more ranks");
  return scan.dtype == DType::float64 ? scan_of<double>(scan, streams) : scan_of<int64_t>(scan, streams);
}

std::unique_ptr<gpu::Routine> prepare_sort(const gpu::TripleSort& sort, const Streams& streams) {
  return cub_routine(streams, [sort](CubCall& call, Tensors tensors) {
    return cub_sort_triples(call, numbers_in<int64_t>(tensors[0]), sort.length);
  });
}

}  // namespace dtplan::runtime::cuda
