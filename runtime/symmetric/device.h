#pragma once

#include <variant>
#include <vector>

#include "kernels/symmetric/reduce.h"
#include "kernels/symmetric/transfer.h"
#include "kernels/symmetric/vdev.h"

namespace dtplan::runtime::symmetric {

namespace kernel = kernels::symmetric;

using Kernel = std::variant<kernel::Copy, kernel::AwaitSignal, kernel::Exchange, kernel::VariableExchange,
                            kernel::TileSum<kernel::Float32>, kernel::TileSum<kernel::BFloat16>,
                            kernel::TileSum<kernel::Float16>, kernel::TileReduce>;

/// How a device's kernels are laid out, and where its ranks meet.
struct Geometry {
  int max_blocks;        ///< Of a collective. If they spin, they should leave room for other work.
  int max_copy_blocks;   ///< Of a put, a get or a copy into the heap.
  int least_tile_bytes;  ///< A message gets a block for each of these, up to those limits.
  /// Whether kernels wait for their peers themselves. If not, the host waits between launches, which is
  /// slower but cannot deadlock when ranks share a device.
  bool spins;
};

/// What a Communicator needs of the CPU or a GPU. Work is done in the order in which it is asked for.
class Device {
 public:
  virtual ~Device() = default;

  virtual void launch(const kernel::Context& context, const Kernel& kernel, int blocks) = 0;
  /// Waits for all that was launched.
  virtual void finish() = 0;
  /// Copies between the host and the heap. Both first wait for all that was launched.
  virtual void read(void* host, const std::byte* from, int64_t bytes) = 0;
  virtual void write(std::byte* to, const void* host, int64_t bytes) = 0;
  /// Reads a word that a peer may be writing, and makes what the peer wrote before it visible.
  virtual uint64_t poll(uint64_t* word) = 0;
  /// Sets `stopped_by` in every heap, whatever is running. Any thread may call it.
  virtual void stop(int rank) noexcept = 0;

  Geometry geometry{};
  std::vector<std::byte*> heaps;           ///< By rank, as this rank addresses them; they start zeroed.
  std::byte* const* heap_table = nullptr;  ///< The same, where kernels can read it.
  int64_t heap_bytes = 0;
};

/// The size of a heap that has `buffer_bytes` to give out.
int64_t heap_bytes_for(int world, int64_t buffer_bytes);

}  // namespace dtplan::runtime::symmetric
