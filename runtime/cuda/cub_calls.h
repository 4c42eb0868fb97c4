#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

/// CUB's algorithms behind plain functions, so that nvcc sees nothing else. As in CUB, a call with no
/// workspace only says how large it must be.
namespace dtplan::runtime::cuda {

enum class Combine : uint8_t { sum, max, min, product };

struct CubCall {
  void* workspace;
  size_t workspace_bytes;
  cudaStream_t stream;
};

/// For float, double and int64_t.
template <class Number>
cudaError_t cub_total(CubCall& call, const Number* in, Number* out, int64_t length, Combine combine);
/// For double and int64_t.
template <class Number>
cudaError_t cub_scan_rows(CubCall& call, const Number* in, Number* out, uint32_t rows, uint32_t length,
                          Combine combine);
cudaError_t cub_sort_triples(CubCall& call, int64_t* triples, int64_t length);

}  // namespace dtplan::runtime::cuda
