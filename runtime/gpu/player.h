#pragma once

#include <atomic>
#include <deque>

#include "runtime/gpu/tape.h"

namespace dtplan::runtime::gpu {

/// In place of every collective, copies this rank's own data to where the others' would land. Values stay
/// like real ones, and no other rank is needed.
class StandIn : public Transport {
 public:
  explicit StandIn(Device& device) : device_(device) {}
  void start(const Collective& collective, Memory input, Memory output, const std::string& label) override;
  bool start_rows(const RowExchange& exchange, Memory input, Memory table, Memory output,
                  const std::string& label) override;
  void check(bool /*is_idle*/) override {}
  void abort() override {}

 private:
  Device& device_;
};

/// What keeps a wait from being a hang.
struct Watch {
  int rank;
  Nanoseconds timeout;
  const std::atomic<bool>& has_another_failed;
  std::function<std::string(const Origin&)> describe;
};

/// Plays a tape on its device, in one arena. The host never blocks on the device: it stays a bounded number
/// of calls ahead and polls, so that it can always give up.
class Player {
 public:
  enum class Pass : uint8_t {
    rehearsal,
    plain,
    profiled,  ///< With events round each Span.
  };
  struct Span {
    Origin origin;
    Nanoseconds start, duration;
  };

  /// Lays the arena out, compiles the kernels, and puts the inputs in place.
  Player(Tape& tape, Device& device, Watch watch);

  int64_t arena_bytes() const { return arena_bytes_; }
  /// Loads every kernel, which can stall the whole GPU, while no rank waits for another.
  void rehearse();
  /// One step, to its end. Returns its time on the device.
  Nanoseconds play(Transport& transport, Pass pass);
  /// The runs of calls with one origin, in the last pass, which was profiled.
  std::vector<Span> spans();
  /// Throws if an index was out of range, and otherwise fills the tape's downloads.
  void collect();

 private:
  Memory memory_at(const Place& place) const;
  Nanoseconds play(int first, int end, Transport& transport, Pass pass);
  void start(int index, Transport& transport, Pass pass);
  void start_rows(int index, const RowExchange& exchange, Transport& transport);
  void run_on_host(const Call& call, const HostStep& step);
  /// Waits for the marked calls before `index`.
  void catch_up(int index, Transport& transport);
  bool begins_span(int index) const;

  Tape& tape_;
  Device& device_;
  Watch watch_;
  int64_t arena_bytes_ = 0;
  std::shared_ptr<std::byte> arena_;
  int first_step_call_ = 0;
  std::vector<bool> is_marked_;  ///< By call: whether its end is always recorded.
  std::vector<Device::Event> starts_, ends_;
  std::map<int, std::string> labels_;  ///< By call, of the collectives.
  Device::Event step_start_, step_end_;
  std::deque<int> in_flight_;  ///< Marked calls that may not have ended.
};

}  // namespace dtplan::runtime::gpu
