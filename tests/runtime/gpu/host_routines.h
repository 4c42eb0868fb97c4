#pragma once

#include "runtime/gpu/device/device.h"

/// What each kind of Work means, on host memory. They throw if a tensor does not lie within its buffer.
namespace dtplan::test {

using Tensors = std::vector<runtime::gpu::Memory>;

/// Compiles those that are new with the host's C++ compiler.
void compile_for_host(const std::vector<runtime::gpu::Kernel>& kernels);

void run_on_host(const runtime::gpu::Kernel& kernel, const Tensors& tensors);
void run_on_host(const runtime::gpu::Gemm& gemm, const Tensors& tensors);
void run_on_host(const runtime::gpu::Total& total, const Tensors& tensors);
void run_on_host(const runtime::gpu::RowScan& scan, const Tensors& tensors);
void run_on_host(const runtime::gpu::TripleSort& sort, const Tensors& tensors);
void run_on_host(const runtime::gpu::Attention& work, const Tensors& tensors);
void run_on_host(const runtime::gpu::Convolution& work, const Tensors& tensors);

void require_within(const runtime::gpu::Memory& memory, int64_t bytes);

}  // namespace dtplan::test
