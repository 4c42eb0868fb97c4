#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/base/error.h"
#include "planner/base/units.h"
#include "planner/ir/array.h"
#include "runtime/comm/group.h"

namespace dtplan::runtime {

/// Ten minutes, as PyTorch's default for NCCL.
constexpr Nanoseconds kDefaultTimeout = 600'000'000'000;

/// Thrown in the ranks that were waiting when another one failed. That one has the reason.
class Aborted : public Error {
 public:
  explicit Aborted(const std::string& message = "another rank failed") : Error(1, message) {}
};

/// A transport cannot be opened on this machine. All ranks throw it together, so they can go on without it.
class TransportUnavailable : public MachineError {
 public:
  TransportUnavailable(const std::string& cause, std::string_view remedy)
      : MachineError("{}; {}", cause, remedy), cause_(cause) {}
  std::string cause() const { return cause_.what(); }

 private:
  std::runtime_error cause_;  // Unlike a string, it is copied without throwing.
};

/// What a rank throws when `peer` has kept it waiting in the collective `what` for too long.
Rejection timed_out(std::string_view what, int rank, int peer, Nanoseconds timeout);

/// How ranks find each other on the host, be they threads or processes.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Every member's text, in the group's order. It is a barrier too. `what` names it if it times out.
  virtual std::vector<std::string> all_gather(const Group& group, const std::string& mine,
                                              std::string_view what) = 0;
  /// Ends every rank's waits, so that one failure is never a hang. Any thread may call it.
  virtual void abort() = 0;

  Group everyone() const;
};

/// One rank's end of the ordered messages between ranks.
class Messenger : public Bootstrap {
 public:
  /// Never blocks.
  virtual void send(int to, Array message) = 0;
  /// Throws if the message is not there within the timeout, naming the collective `what`.
  virtual Array receive(int from, std::string_view what) = 0;
  /// Ends a collective: after it, what was sent arrives with no more help from this rank.
  virtual void flush(std::string_view /*what*/) {}

  std::vector<std::string> all_gather(const Group& group, const std::string& mine,
                                      std::string_view what) final;
};

}  // namespace dtplan::runtime
