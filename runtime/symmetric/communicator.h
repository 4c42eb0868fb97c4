#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "planner/sharding/mesh.h"
#include "runtime/comm/bootstrap.h"
#include "runtime/symmetric/device.h"

namespace dtplan::runtime::symmetric {

struct Options {
  int64_t heap_bytes = 0;  ///< For buffers: what is allocated, and the input of the largest staged call.
  Nanoseconds timeout = kDefaultTimeout;
};

struct Span {
  std::byte* data = nullptr;
  int64_t bytes = 0;
};

/// A matrix whose rows are the unit of a variable-size exchange.
struct Rows {
  std::byte* data;
  int64_t count, row_bytes;
};

/// A view of a matrix.
struct Tile {
  std::byte* data;
  int64_t rows, columns;
  int64_t stride;  ///< Elements from row to row.
};

/// One rank's symmetric heap, and the operations on it; docs/symmetric-memory.md defines them.
///
/// Pointers are the device's. Calls run in order, and on a GPU of the rank's own they return at once; what
/// goes wrong in a kernel is thrown by check(). Every member of a group makes the same calls in the same
/// order. An input outside the heap is first copied into it, and one inside must be the same allocation on
/// every member. An output may lie anywhere. When a collective has ended, no peer reads its input any more.
class Communicator {
 public:
  Communicator(std::unique_ptr<Device> device, Bootstrap& bootstrap, Nanoseconds timeout);
  /// Aborts the others if it is destroyed by an exception.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return bootstrap_.rank(); }
  Device& device() { return *device_; }
  /// The ranks that differ from this one only along `axes`.
  Group team(const Mesh& mesh, AxisSet axes) const { return mesh.group(rank(), axes); }

  /// Every rank allocates and frees alike, and so gets the same offsets. Neither waits for the others.
  std::byte* allocate(int64_t bytes);
  void free(std::byte* buffer);

  // Between two ranks, on buffers and signal words in the heap. The peer makes no call.
  void put(Span buffer, int peer);
  void get(Span buffer, int peer);
  void put_with_signal(Span buffer, uint64_t* signal, uint64_t value, int peer);
  /// Holds later calls until the local word equals `value`. `peer` is named if it never does.
  void wait_for_signal(uint64_t* signal, uint64_t value, int peer);

  // Collectives. A root is a position in the group.
  void barrier(const Group& group);
  void broadcast(const Group& group, Span buffer, int root);
  void all_gather(const Group& group, Span in, std::byte* out);
  void all_to_all(const Group& group, Span in, std::byte* out);
  /// sends[i] goes to member i, and receives[i] comes from it. Sizes may differ from pair to pair.
  void exchange(const Group& group, const std::vector<Span>& sends, const std::vector<Span>& receives);

  // The tables of splits are on the device, and count rows.
  void all_to_all_vdev(const Group& group, Rows in, Rows out, const int64_t* in_splits,
                       int64_t* out_splits_offsets);
  void all_to_all_vdev_2d(const Group& group, Rows in, Rows out, const int64_t* in_splits,
                          int64_t* out_splits_offsets, int experts, int64_t major_align = 1);
  void all_to_all_vdev_2d_offset(const Group& group, Rows in, Rows out, const int64_t* in_splits_offsets,
                                 int64_t* out_splits_offsets, int experts);

  void tile_reduce(const Group& group, Tile in, Tile out, int root, DType dtype, Reduction reduction = {});
  void multi_root_tile_reduce(const Group& group, const std::vector<Tile>& in, Tile out,
                              const std::vector<int>& roots, DType dtype, Reduction reduction = {});
  /// Member i gets the reduction of the i-th stretch of `in`, which has counts[i] elements.
  void reduce_scatter(const Group& group, const std::byte* in, std::byte* out,
                      const std::vector<int64_t>& counts, DType dtype, Reduction reduction = {});
  /// A one-shot all-reduce has every member read and reduce all n messages. A two-shot one is a
  /// reduce-scatter and an all-gather, which reads about two messages but synchronises twice. `automatic`
  /// takes one shot while the n - 2 extra messages are small.
  enum class Shots : uint8_t { automatic, one, two };
  void all_reduce(const Group& group, const std::byte* in, std::byte* out, int64_t elements, DType dtype,
                  Reduction reduction = {}, Shots shots = Shots::automatic);

  /// Names the calls that follow, in errors.
  void set_label(std::string label) { label_ = std::move(label); }
  /// Waits for the calls so far, and throws the first thing that went wrong in them. After wrong splits the
  /// communicator can go on; after a timeout or an abort it cannot.
  void check();
  /// Ends this rank's waits and its peers'. Any thread may call it.
  void abort();

 private:
  class Scratch;
  struct Grid {
    int blocks, tile_bytes;
  };

  Grid grid_for(int64_t bytes, int max_blocks) const;
  kernel::Context context_for(std::string_view operation, const Group& group);
  void run_collective(kernel::Context context, const Kernel& kernel, int blocks);

  std::byte* heap() const { return device_->heaps[rank()]; }
  bool holds(const std::byte* data, int64_t bytes) const;
  /// Where a buffer of this rank's heap lies in the peer's.
  std::byte* on_peer(std::string_view operation, Span buffer, int peer) const;
  void copy(std::string_view operation, std::byte* to, Span from, uint64_t* signal = nullptr,
            uint64_t value = 0);

  /// `in`'s offset in the heap, after a copy into `scratch` if it lies outside or overlaps `out`.
  int64_t stage(Span in, Span out, Scratch& scratch);
  void pull(const kernel::Context& context, kernel::Exchange& exchange);
  void exchange_rows(std::string_view operation, const Group& group, kernel::VariableExchange::Form form,
                     Rows in, Rows out, const int64_t* in_splits, int64_t* out_splits, int experts,
                     int64_t align);
  void reduce(const kernel::Context& context, const kernel::TileAddress& tile, DType dtype,
              Reduction reduction);

  std::unique_ptr<Device> device_;
  Bootstrap& bootstrap_;
  Nanoseconds timeout_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::map<int64_t, int64_t> allocations_;  ///< Offset to size.
  std::string label_;
  std::map<std::string, int> label_ids_;
  std::vector<std::string> labels_;
};

}  // namespace dtplan::runtime::symmetric
