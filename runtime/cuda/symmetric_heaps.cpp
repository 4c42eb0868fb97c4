#include "runtime/cuda/symmetric_heaps.h"

#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <set>

namespace dtplan::runtime::cuda {
namespace {

/// Identifies this process. A process id alone repeats across containers, and a random number alone across
/// forks.
uint64_t process_token() {
  static const uint64_t token = uint64_t{std::random_device()()} << 32;
  return token | ::getpid();
}

/// The heaps of this process, by address, for its other ranks to share the ownership of.
class Registry {
 public:
  static void add(const std::shared_ptr<void>& heap) {
    const std::lock_guard lock(mutex_);
    std::erase_if(heaps_, [](const auto& entry) { return entry.second.expired(); });
    heaps_[heap.get()] = heap;
  }
  static std::shared_ptr<void> find(void* address) {
    const std::lock_guard lock(mutex_);
    return heaps_[address].lock();
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<void*, std::weak_ptr<void>> heaps_;
};

}  // namespace

void check_symmetric(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it.
  throw MachineError("cannot {}: {}", doing, cudaGetErrorString(status));
}

/// What a rank tells the others about its heap.
struct MappedHeaps::Card {
  std::array<char, 256> host;
  uint64_t process;
  cudaUUID_t gpu;
  int device;
  void* address;
  int64_t bytes;
  cudaError_t export_status;
  cudaIpcMemHandle_t handle;
};

MappedHeaps::Card MappedHeaps::allocate(int64_t bytes, cudaStream_t stream) {
  Card card{};
  ::gethostname(card.host.data(), card.host.size() - 1);
  card.process = process_token();
  card.bytes = bytes;
  cudaDeviceProp properties{};
  check_symmetric(cudaGetDevice(&card.device), "find the current GPU");
  check_symmetric(cudaGetDeviceProperties(&properties, card.device), "read the GPU's properties");
  card.gpu = properties.uuid;
  const int64_t total = bytes + bootstrap_.size() * sizeof(std::byte*);
  check_symmetric(cudaMalloc(&card.address, total),
                  fmt::format("allocate a symmetric heap of {}", format_bytes(bytes)));
  Registry::add(owned_.emplace_back(card.address, cudaFree));
  table_ = reinterpret_cast<std::byte**>(static_cast<std::byte*>(card.address) + bytes);
  check_symmetric(cudaMemsetAsync(card.address, 0, total, stream), "clear the symmetric heap");
  check_symmetric(cudaStreamSynchronize(stream), "clear the symmetric heap");
  // It matters only if some peer is another process.
  card.export_status = cudaIpcGetMemHandle(&card.handle, card.address);
  if (card.export_status != cudaSuccess) cudaGetLastError();
  return card;
}

std::byte* MappedHeaps::map(const Card& mine, const Card& theirs, int peer) {
  const std::string doing = fmt::format("map rank {}'s heap", peer);
  if (theirs.bytes != mine.bytes) throw MachineError("cannot {}: it has another size", doing);
  if (theirs.host != mine.host) throw MachineError("cannot {}: it is on another node", doing);
  if (theirs.process != mine.process) {
    void* mapped = nullptr;
    check_symmetric(theirs.export_status, doing);
    check_symmetric(cudaIpcOpenMemHandle(&mapped, theirs.handle, cudaIpcMemLazyEnablePeerAccess), doing);
    imported_.emplace_back(mapped, cudaIpcCloseMemHandle);
    return static_cast<std::byte*>(mapped);
  }
  if (theirs.device != mine.device) {
    const cudaError_t status = cudaDeviceEnablePeerAccess(theirs.device, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check_symmetric(status, doing);
    cudaGetLastError();
  }
  if (!owned_.emplace_back(Registry::find(theirs.address))) throw Aborted();
  return static_cast<std::byte*>(theirs.address);
}

/// A collective: throws on every rank if any has a complaint, so that all can turn to another transport
/// together.
void MappedHeaps::agree(const std::string& complaint) {
  const std::vector<std::string> complaints =
      bootstrap_.all_gather(bootstrap_.everyone(), complaint, "opening the symmetric heap");
  for (size_t rank = 0; rank < complaints.size(); ++rank) {
    if (!complaints[rank].empty())
      throw TransportUnavailable(fmt::format("rank {} {}", rank, complaints[rank]), "use --transport nccl");
  }
}

MappedHeaps::MappedHeaps(Bootstrap& bootstrap, int64_t bytes, cudaStream_t stream) : bootstrap_(bootstrap) {
  const auto together = [&](const auto& work) {
    std::string complaint;
    try {
      work();
    } catch (const MachineError& error) {
      complaint = error.what();
    }
    agree(complaint);
  };
  Card mine{};
  together([&] { mine = allocate(bytes, stream); });
  const std::vector<std::string> cards =
      bootstrap.all_gather(bootstrap.everyone(), {reinterpret_cast<const char*>(&mine), sizeof mine},
                           "opening the symmetric heap");
  together([&] {
    std::set<std::string> gpus;
    for (int peer = 0; peer < bootstrap.size(); ++peer) {
      Card theirs{};
      std::memcpy(&theirs, cards[peer].data(), std::min(sizeof theirs, cards[peer].size()));
      starts_.push_back(map(mine, theirs, peer));
      some_share_a_gpu_ |= !gpus.emplace(theirs.gpu.bytes, sizeof theirs.gpu.bytes).second;
    }
    check_symmetric(cudaMemcpyAsync(table_, starts_.data(), starts_.size() * sizeof(std::byte*),
                                    cudaMemcpyHostToDevice, stream),
                    "upload the table of heaps");
    check_symmetric(cudaStreamSynchronize(stream), "upload the table of heaps");
  });
}

MappedHeaps::~MappedHeaps() {
  if (imported_.empty()) return;
  imported_.clear();
  // CUDA wants every importer to close a heap before its owner frees it. If they may not have, it is kept.
  try {
    bootstrap_.all_gather(bootstrap_.everyone(), "", "closing the symmetric heap");
  } catch (const Error&) {
    static std::vector<std::shared_ptr<void>> kept;
    kept.push_back(owned_.front());
  }
}

}  // namespace dtplan::runtime::cuda
