#pragma once

#include <atomic>
#include <exception>

#include "runtime/gpu/device/device.h"

/// The rank pool: starts ranks on GPUs, and ends them all when one fails.
namespace dtplan::runtime::gpu {

struct RankPoolOptions {
  int gpus = 1;  ///< The most to use on a node.
  Nanoseconds timeout = kDefaultTimeout;
  /// If set, this process is one rank of that world, and the `local_rank`-th on its node.
  Bootstrap* world = nullptr;
  int local_rank = 0;
};

/// A transport that ends its collectives when an exception passes, before the memory that they use is freed.
class Link {
 public:
  Link(std::unique_ptr<Transport> transport, std::atomic<bool>& has_failed)
      : transport_(std::move(transport)), has_failed_(has_failed) {}
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  Transport& operator*() const { return *transport_; }

 private:
  std::unique_ptr<Transport> transport_;
  std::atomic<bool>& has_failed_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// A rank's device and peers, and what all ranks have agreed about the job.
struct RankContext {
  Bootstrap& ranks;
  Device& device;
  int gpus;                ///< How many all the ranks are on.
  std::vector<int> nodes;  ///< By rank.
  bool can_use_nccl;
  bool overlaps_communicators;  ///< On every rank.
  Nanoseconds timeout;
  std::atomic<bool>& has_failed;

  bool shares_gpus() const { return gpus < ranks.size(); }
  int node_count() const { return nodes.back() + 1; }
  /// NCCL if each rank has a GPU, and otherwise symmetric memory. Throws if `wanted` cannot be had.
  TransportKind choose(TransportKind wanted) const;
  /// Every rank calls it together. With no groups, no transport is opened.
  Link connect(TransportKind kind, const std::vector<Group>& groups, int64_t largest_input_bytes) const;
  void barrier(std::string_view what) const { ranks.all_gather(ranks.everyone(), {}, what); }
  std::vector<int64_t> from_all(int64_t mine, std::string_view what) const;
};

/// Runs `act` as each of `ranks` ranks on a thread of its own, or as this process's rank of the world.
void on_every_rank(Driver& driver, int ranks, const RankPoolOptions& options,
                   const std::function<void(const RankContext&)>& act);

}  // namespace dtplan::runtime::gpu
