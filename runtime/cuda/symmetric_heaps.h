#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "runtime/comm/bootstrap.h"

namespace dtplan::runtime::cuda {

/// Throws a MachineError that says what was being done.
void check_symmetric(cudaError_t status, std::string_view doing);

/// A zeroed heap on the current GPU, and every other rank's mapped beside it. Making one is a collective.
class MappedHeaps {
 public:
  MappedHeaps(Bootstrap& bootstrap, int64_t bytes, cudaStream_t stream);
  ~MappedHeaps();
  MappedHeaps(const MappedHeaps&) = delete;
  MappedHeaps& operator=(const MappedHeaps&) = delete;

  const std::vector<std::byte*>& starts() const { return starts_; }
  /// The same list, on the GPU.
  std::byte* const* table() const { return table_; }
  bool some_share_a_gpu() const { return some_share_a_gpu_; }

 private:
  struct Card;
  Card allocate(int64_t bytes, cudaStream_t stream);
  std::byte* map(const Card& mine, const Card& theirs, int peer);
  void agree(const std::string& complaint);

  Bootstrap& bootstrap_;
  std::vector<std::byte*> starts_;
  std::byte** table_ = nullptr;
  /// This rank's heap, then the others of this process: a peer's kernel may still signal a rank that has
  /// failed.
  std::vector<std::shared_ptr<void>> owned_;
  std::vector<std::shared_ptr<void>> imported_;
  bool some_share_a_gpu_ = false;
};

}  // namespace dtplan::runtime::cuda
