#include "runtime/gpu/device/rank_pool.h"

#include <algorithm>
#include <set>

#include "runtime/comm/nodes.h"
#include "runtime/comm/thread_group.h"
#include "runtime/gpu/device/transports.h"

namespace dtplan::runtime::gpu {

Link::~Link() {
  if (std::uncaught_exceptions() == exceptions_at_start_) return;
  has_failed_ = true;
  transport_->abort();
}

TransportKind RankContext::choose(TransportKind wanted) const {
  if (wanted == TransportKind::automatic)
    return can_use_nccl && !shares_gpus() ? TransportKind::nccl : TransportKind::symmetric;
  if (wanted == TransportKind::nccl && !can_use_nccl) {
    throw MachineError("{}; use --transport symmetric",
                       shares_gpus() ? fmt::format("NCCL needs a GPU for each rank, and {} ranks have {}",
                                                   ranks.size(), gpus)
                                     : "this build has no NCCL");
  }
  return wanted;
}

std::vector<int64_t> RankContext::from_all(int64_t mine, std::string_view what) const {
  std::vector<int64_t> all;
  for (const std::string& text : ranks.all_gather(ranks.everyone(), std::to_string(mine), what))
    all.push_back(std::stoll(text));
  return all;
}

Link RankContext::connect(TransportKind kind, const std::vector<Group>& groups,
                          int64_t largest_input_bytes) const {
  if (groups.empty()) return {std::make_unique<LoopbackTransport>(device), has_failed};
  const int64_t largest = std::ranges::max(from_all(largest_input_bytes, "the start of the transport"));
  try {
    return {device.connect(ranks, {kind, groups, largest, timeout}), has_failed};
  } catch (const TransportUnavailable& error) {
    if (!shares_gpus()) throw;
    throw TransportUnavailable(error.cause(),
                               "give each rank a GPU of its own, or put all on one with --gpus 1");
  }
}

void on_every_rank(Driver& driver, int ranks, const RankPoolOptions& options,
                   const std::function<void(const RankContext&)>& act) {
  const int gpus = std::min({driver.device_count(), options.gpus, ranks});
  std::atomic<bool> has_failed = false;
  const auto run_rank = [&](Bootstrap& world, int index) {
    try {
      const std::unique_ptr<Device> device = driver.open(index);
      const std::vector<std::string> identities =
          world.all_gather(world.everyone(), device->identity(), "start-up");
      const int distinct = count(std::set(identities.begin(), identities.end()));
      // Between processes NCCL itself decides whether ranks may share a GPU.
      const bool can_use_nccl = driver.has_nccl() && (distinct == ranks || options.world != nullptr);
      const std::vector<std::string> in_order =
          world.all_gather(world.everyone(), driver.overlaps_communicators() ? "yes" : "no", "start-up");
      act({world, *device, distinct,
           nodes_of_ranks(world, options.world != nullptr ? options.local_rank : world.rank()), can_use_nccl,
           std::ranges::count(in_order, "no") == 0, options.timeout, has_failed});
    } catch (...) {
      has_failed = true;
      throw;
    }
  };
  if (options.world != nullptr) return run_rank(*options.world, options.local_rank % gpus);
  ThreadGroup(ranks, options.timeout).run([&](Bootstrap& world) {
    run_rank(world, world.rank() * gpus / ranks);
  });
}

}  // namespace dtplan::runtime::gpu
