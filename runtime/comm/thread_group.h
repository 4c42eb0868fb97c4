#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/comm/bootstrap.h"

namespace dtplan::runtime {

/// Ranks that are threads of this process, and the mailboxes between them.
class ThreadGroup {
 public:
  explicit ThreadGroup(int ranks, Nanoseconds timeout = kDefaultTimeout);
  ~ThreadGroup();
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;

  Messenger& member(int rank);

  /// Runs `act` as every rank, each on its own thread; rank 0's is the caller's. If one throws, the others
  /// are aborted, and the first cause is thrown once all have ended.
  void run(const std::function<void(Messenger&)>& act);

 private:
  class Member;
  std::vector<std::unique_ptr<Member>> members_;
  Nanoseconds timeout_;
};

}  // namespace dtplan::runtime
