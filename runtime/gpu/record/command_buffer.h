#pragma once

#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "planner/ir/array.h"
#include "planner/plan/program.h"
#include "runtime/gpu/codegen/expression.h"
#include "runtime/gpu/device/device.h"

namespace dtplan::runtime::gpu {

/// An equation with no GPU kernel, which runs on the host. Its operands and its result are dense.
struct HostCall {
  std::vector<TensorType> operands;
  std::function<Array(std::vector<Array>)> run;
};

/// What a call is part of, for timing and for messages.
struct CallSite {
  static constexpr int kSetUp = -1;
  int command = kSetUp;
  int collective = -1;  ///< Among the command's.
  int64_t bytes = 0;    ///< Of a collective: the larger of the shards before and after.

  /// A collective is packed and unpacked on its own stream, so that compute waits only when it needs the
  /// result.
  Stream stream = Stream::compute;
  bool is_once = false;   ///< It is left out of all micro-batches but the last.
  bool is_first = false;  ///< Likewise, but the first.

  bool runs_in(Round round) const { return (round.is_first || !is_first) && (round.is_last || !is_once); }
  bool operator==(const CallSite&) const = default;
};

/// Collectives that start together, as one bucket. The i-th reads Call::reads[i], and writes Call::writes[i].
using CollectiveBatch = std::vector<Collective>;

struct Call {
  std::variant<Routine*, CollectiveBatch, RowExchange, HostCall> work;
  std::vector<Place> reads, writes;
  Place workspace;
  CallSite site;
  std::vector<int> overwritable{};  ///< Buffers that it reads, and that one of its results may lie in.

  bool communicates() const {
    return std::holds_alternative<CollectiveBatch>(work) || std::holds_alternative<RowExchange>(work);
  }
  template <class Visit>
  void for_each_buffer(Visit&& visit) const {
    const auto touch = [&](const Place& place, bool is_written) {
      if (place.buffer >= 0) visit(place.buffer, is_written);
    };
    for (const Place& place : reads) touch(place, false);
    for (const Place& place : writes) touch(place, true);
    touch(workspace, true);
  }
};

/// One rank's calls, recorded once and replayed in every step, as a CUDA graph is. It holds one
/// micro-batch; all are the same calls, less some that run only in the first or in the last. Calls name
/// buffers, which get addresses only when the arena is laid out.
struct CommandBuffer {
  struct Buffer {
    int64_t bytes;
    bool is_kept = false;                 ///< It keeps its values between micro-batches and steps.
    bool is_output = false;               ///< It lives to the end of the step.
    bool is_tensor = false;               ///< It holds one of the program's values.
    std::optional<int> handed_over_at{};  ///< Of an output: the call before which the program gives it.
    int64_t offset = 0;                   ///< In the arena.
  };
  /// An int64 that the replayer sets before each micro-batch.
  struct Varying {
    Place place;
    std::vector<int64_t> by_microbatch;
  };
  /// The buffers of an input, and of the output that takes its place.
  struct Update {
    int input, output;
  };
  struct Transfer {
    Array host;
    Stored device;
  };

  /// What arrived in a RowExchange is known only once its table has been read back.
  struct Routed {
    CallSite site;
    RowExchange exchange;
    Place table;
    int64_t bytes_received = 0;
  };

  std::vector<Buffer> buffers;
  std::vector<Call> calls;  ///< Those that set inputs up come first.
  std::vector<Transfer> uploads, downloads;
  std::vector<Routed> routed;
  int fault_buffer = -1;
  std::vector<int> fault_commands;  ///< By IndexFault in that buffer.
  std::map<Work, std::unique_ptr<Routine>> routines;

  bool uses_network_stream = false;  ///< Set it before recording.
  int microbatches = 1;
  std::vector<Varying> varying;
  std::vector<Update> updates;

  /// Moves the first collective of the calls from `first` on into the call `bucket`, unless that is -1, with
  /// its packing before it. Returns the call that the next one may join.
  int join_bucket(int bucket, int first);
  /// Puts each update in its input's buffer, if nothing needs the old values after it.
  void update_in_place();
};

}  // namespace dtplan::runtime::gpu
