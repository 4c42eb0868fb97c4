#pragma once

#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "planner/ir/array.h"
#include "runtime/gpu/device.h"
#include "runtime/gpu/expression.h"

namespace dtplan::runtime::gpu {

/// A step with no GPU kernel. Its operands and its result are dense.
struct HostStep {
  std::vector<TensorType> operands;
  std::function<Array(std::vector<Array>)> run;
};

/// What a call is part of, for timing and for messages.
struct Origin {
  static constexpr int kSetUp = -1;
  int command = kSetUp;
  int collective = -1;  ///< Among the command's.
  int64_t bytes = 0;    ///< Of a collective: the larger of the shards before and after.

  /// A collective takes its packing and unpacking along, so that compute waits only when it needs the result.
  Stream stream() const { return collective < 0 ? Stream::compute : Stream::communication; }
  bool operator==(const Origin&) const = default;
};

struct Call {
  std::variant<Routine*, Collective, RowExchange, HostStep> work;
  std::vector<Place> reads, writes;
  Place workspace;
  Origin origin;
  int waits_for = -1;  ///< A call on the other stream.
};

/// One rank's step, recorded once and played many times.
struct Tape {
  struct Buffer {
    int64_t bytes;
    bool is_input = false;   ///< It outlives the step, and holds its values before.
    bool is_output = false;  ///< It lives to the end of the step.
    int64_t offset = 0;      ///< In the arena.
  };
  struct Transfer {
    Array host;
    Stored device;
  };

  /// What arrived in a RowExchange is known only once its table has been downloaded.
  struct Routed {
    int command;
    RowExchange exchange;
    Array table;
  };

  std::vector<Buffer> buffers;
  std::vector<Call> calls;  ///< Those that set inputs up come first.
  std::vector<Transfer> uploads, downloads;
  std::vector<Routed> routed;
  int fault_buffer = -1;
  std::vector<int> fault_commands;  ///< By IndexFault in that buffer.
  std::map<Work, std::unique_ptr<Routine>> routines;
};

/// Gives each buffer an offset, so that those which are live together do not meet, and each call the wait
/// that keeps the streams from racing. Buffers that collectives touch live `slack` calls longer each way,
/// which is what lets those overlap with compute. Returns the arena's size.
int64_t lay_out(Tape& tape, int slack);

}  // namespace dtplan::runtime::gpu
