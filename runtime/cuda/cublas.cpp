#include <cublasLt.h>
#include <cublas_v2.h>

#include <numeric>

#include "runtime/cuda/libraries.h"

// cuBLAS is column-major, so it is asked for the transpose of the matmul: b first, then a.
namespace dtplan::runtime::cuda {
namespace {

using gpu::Gemm;

void require_success(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw MachineError("cuBLAS failed: {}", cublasGetStatusString(status));
}

/// What `create` makes, until `destroy` is due.
template <class Object, class Create, class... Arguments>
std::shared_ptr<Object> owned(cublasStatus_t (*destroy)(Object*), Create create, Arguments... arguments) {
  Object* object = nullptr;
  require_success(create(&object, arguments...));
  return {object, destroy};
}

cudaDataType_t type_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::float32 ? CUDA_R_32F : CUDA_R_64F;
}

/// Never TF32, whose results would not match the unsharded run's.
cublasComputeType_t arithmetic_of(DType dtype) {
  return dtype == DType::float64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
}

template <int Value>
const void* scalar(DType dtype) {
  static constexpr float kSingle = Value;
  static constexpr double kDouble = Value;
  return dtype == DType::float64 ? static_cast<const void*>(&kDouble) : &kSingle;
}

cublasOperation_t operation_for(const Gemm::Operand& operand) {
  return operand.is_row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
}

auto layout_of(const Gemm& gemm, const Gemm::Operand& operand, uint64_t rows, uint64_t columns) {
  if (operand.is_row_major) std::swap(rows, columns);
  auto layout = owned(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutCreate, type_of(gemm.dtype), rows,
                      columns, operand.leading);
  const auto batches = static_cast<int32_t>(gemm.batches);
  require_success(cublasLtMatrixLayoutSetAttribute(layout.get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches,
                                                   sizeof batches));
  require_success(cublasLtMatrixLayoutSetAttribute(layout.get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                   &operand.batch_stride, sizeof operand.batch_stride));
  return layout;
}

}  // namespace

std::unique_ptr<gpu::Routine> prepare_gemm(const Gemm& gemm, const Streams& streams, Handle& handle) {
  constexpr uint64_t kMaxWorkspace = uint64_t{32} << 20;  // What the library's guide advises for Hopper.
  if (!handle) handle = owned(cublasLtDestroy, cublasLtCreate);
  const Gemm::Operand result{true, gemm.n, gemm.batches == 1 ? 0 : gemm.m * gemm.n, 256};
  const auto a = layout_of(gemm, gemm.a, gemm.m, gemm.k);
  const auto b = layout_of(gemm, gemm.b, gemm.k, gemm.n);
  const auto c = layout_of(gemm, result, gemm.m, gemm.n);
  const auto matmul = owned(cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate, arithmetic_of(gemm.dtype),
                            type_of(compute_type(gemm.dtype)));
  for (const auto& [attribute, operation] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, operation_for(gemm.b)),
                                             {CUBLASLT_MATMUL_DESC_TRANSB, operation_for(gemm.a)}})
    require_success(cublasLtMatmulDescSetAttribute(matmul.get(), attribute, &operation, sizeof operation));

  const auto wishes = owned(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
  const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require_success(cublasLtMatmulPreferenceSetAttribute(wishes.get(), attribute, &value, sizeof value));
  };
  wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
  for (const auto& [attribute, operand] : {std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.b),
                                           {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.a},
                                           {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result},
                                           {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result}})
    wish(attribute, static_cast<uint32_t>(
                        std::gcd<int64_t>(operand.alignment, operand.batch_stride * size_of(gemm.dtype))));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  require_success(cublasLtMatmulAlgoGetHeuristic(static_cast<cublasLtHandle_t>(handle.get()), matmul.get(),
                                                 b.get(), a.get(), c.get(), c.get(), wishes.get(), 1, &best,
                                                 &found));
  if (found == 0)
    throw MachineError("cuBLASLt has no kernel for {} matmuls of {} x {} x {}", gemm.batches, gemm.m, gemm.n,
                       gemm.k);
  return routine_of(
      streams, static_cast<int64_t>(best.workspaceSize),
      [=, dtype = gemm.dtype](Tensors tensors, gpu::Memory workspace, cudaStream_t stream) {
        require_success(cublasLtMatmul(static_cast<cublasLtHandle_t>(handle.get()), matmul.get(),
                                       scalar<1>(dtype), tensors[1].data, b.get(), tensors[0].data, a.get(),
                                       scalar<0>(dtype), tensors[2].data, c.get(), tensors[2].data, c.get(),
                                       &best.algo, workspace.data, workspace.bytes, stream));
      });
}

std::unique_ptr<gpu::Routine> prepare_plain_gemm(const Gemm& gemm, const Streams& streams, Handle& handle) {
  if (!handle) handle = owned(cublasDestroy_v2, cublasCreate_v2);
  return routine_of(streams, 0, [=](Tensors tensors, gpu::Memory /*workspace*/, cudaStream_t stream) {
    auto* blas = static_cast<cublasHandle_t>(handle.get());
    const cudaDataType_t type = type_of(gemm.dtype);
    require_success(cublasSetStream_v2(blas, stream));
    require_success(cublasGemmStridedBatchedEx_64(
        blas, operation_for(gemm.b), operation_for(gemm.a), gemm.n, gemm.m, gemm.k, scalar<1>(gemm.dtype),
        tensors[1].data, type, gemm.b.leading, gemm.b.batch_stride, tensors[0].data, type, gemm.a.leading,
        gemm.a.batch_stride, scalar<0>(gemm.dtype), tensors[2].data, type, gemm.n, gemm.m * gemm.n,
        gemm.batches, arithmetic_of(gemm.dtype), CUBLAS_GEMM_DEFAULT));
  });
}

}  // namespace dtplan::runtime::cuda
