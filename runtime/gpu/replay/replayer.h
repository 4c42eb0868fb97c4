#pragma once

#include "runtime/gpu/replay/arena.h"
#include "runtime/gpu/replay/progress.h"
#include "runtime/gpu/replay/waits.h"

namespace dtplan::runtime::gpu {

/// Replays a command buffer on its device, in one arena. Micro-batches do not overlap one another.
class Replayer {
 public:
  enum class Pass : uint8_t {
    rehearsal,  ///< The last micro-batch alone.
    checked,    ///< It counts the routed bytes.
    plain,
    profiled,  ///< With events round each Span of the last micro-batch.
  };
  struct Span {
    CallSite site;
    Nanoseconds start, duration;
  };

  /// Lays the arena out, compiles the kernels, and puts the inputs in place. `reserved` bytes of the
  /// GPU are left for what the libraries allocate later.
  Replayer(CommandBuffer& recording, Device& device, Watch watch, int64_t reserved = 0);

  const ArenaSize& arena_size() const { return size_; }
  /// A warm-up over the loopback transport. It loads every kernel, which can stall the whole GPU, while no
  /// rank waits for another.
  void rehearse();
  /// One step, to its end. Returns its time on the device.
  Nanoseconds replay(Transport& transport, Pass pass);
  /// The time of each run of calls that share a CallSite, in the last pass, which must have been profiled.
  /// Times count from the start of its last micro-batch.
  std::vector<Span> spans();
  /// Throws if an index was out of range, and otherwise fills the command buffer's downloads.
  void collect();

 private:
  Memory memory_at(const Place& place) const;
  void set_inputs_up();
  void replay_microbatch(Round round, Transport& transport, Pass pass);
  void start(int index, Transport& transport, Pass pass);
  std::vector<int64_t> download_table(const RowExchange& exchange, const Place& place);
  void start_rows(int index, const RowExchange& exchange, Transport& transport);
  void run_on_host(const Call& call, const HostCall& host);
  void count_routed_bytes(Round round);
  bool begins_span(int index) const;

  CommandBuffer& recording_;
  Device& device_;
  Watch watch_;
  ArenaSize size_;
  std::shared_ptr<std::byte> arena_;
  int first_step_call_ = 0;
  std::array<std::vector<Waits>, 4> waits_;  ///< By kind of Round.
  std::vector<bool> is_awaited_;             ///< By call.
  std::vector<Device::Event> starts_;
  std::map<int, std::string> labels_;  ///< By call, of the collectives.
  Device::Event step_start_, microbatch_start_, step_end_;
  Progress progress_;
};

}  // namespace dtplan::runtime::gpu
