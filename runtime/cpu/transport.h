#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "planner/ir/array.h"

namespace dtplan::runtime::cpu {

/// Thrown in the ranks that were waiting when another one failed.
struct Aborted {};

/// Ordered messages between ranks that are threads. It is the only thing that they share.
class Transport {
 public:
  explicit Transport(int ranks) : mailboxes_(ranks) {}

  /// Never blocks.
  void send(int from, int to, Array message);
  Array receive(int from, int to);
  /// Wakes every waiting rank, so that one failure is never a hang.
  void abort();

 private:
  struct Mailbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<int, std::deque<Array>> by_sender;
    bool is_aborted = false;
  };
  std::vector<Mailbox> mailboxes_;
};

}  // namespace dtplan::runtime::cpu
