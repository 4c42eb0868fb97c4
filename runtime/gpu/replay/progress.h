#pragma once

#include <array>
#include <atomic>
#include <deque>

#include "runtime/gpu/record/command_buffer.h"

namespace dtplan::runtime::gpu {

/// A watchdog's settings: when a rank gives up waiting, and how it names the call that hangs.
struct Watch {
  int rank;
  Nanoseconds timeout;
  const std::atomic<bool>& has_another_failed;
  std::function<std::string(const CallSite&)> describe;
};

/// Follows a command buffer's calls through the streams. The host never blocks on the device: it stays a
/// bounded number of calls ahead of each stream and polls, so that it can always give up.
class Progress {
 public:
  /// The arguments must outlive this.
  Progress(const CommandBuffer& recording, Device& device, const Watch& watch);

  /// Call it after each start. end_of() that call is recorded if `needs_end`.
  void started(int call, bool needs_end, Transport& transport);
  Device::Event end_of(int call) const { return ends_[call]; }
  /// Has the compute stream wait for the others.
  void join_streams();
  /// Returns once all that was started has ended.
  void drain(Transport& transport);

 private:
  /// A call whose end is recorded, and how many its stream has been given with it.
  struct Mark {
    int call = -1;
    int64_t position = 0;
  };
  struct Queue {
    std::deque<Mark> marks;  ///< Those that may not have happened.
    Mark latest;
    int64_t marked = 0, ended = 0;  ///< Positions.
  };

  void mark_latest(Queue& queue);
  /// Whether any stream has moved on.
  bool retire();
  void wait_for(const Queue& queue, int64_t position, Transport& transport);
  /// The earliest collective that has not ended, since it holds up the rest; failing that, the earliest call.
  const Call& culprit() const;

  const CommandBuffer& recording_;
  Device& device_;
  const Watch& watch_;
  std::vector<Device::Event> ends_;
  std::array<Queue, kStreams> queues_;
};

}  // namespace dtplan::runtime::gpu
