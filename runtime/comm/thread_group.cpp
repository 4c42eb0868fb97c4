#include "runtime/comm/thread_group.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "planner/base/arithmetic.h"

namespace dtplan::runtime {

class ThreadGroup::Member : public Messenger {
 public:
  Member(ThreadGroup& group, int rank) : group_(group), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return count(group_.members_); }

  void send(int to, Array message) override {
    Member& receiver = *group_.members_[to];
    const std::lock_guard lock(receiver.mutex_);
    receiver.by_sender_[rank_].push_back(std::move(message));
    receiver.changed_.notify_one();
  }

  Array receive(int from, std::string_view what) override {
    std::unique_lock lock(mutex_);
    std::deque<Array>& queue = by_sender_[from];
    if (!changed_.wait_for(lock, std::chrono::nanoseconds(group_.timeout_),
                           [&] { return is_aborted_ || !queue.empty(); }))
      throw timed_out(what, rank_, from, group_.timeout_);
    if (queue.empty()) throw Aborted();
    Array message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void abort() override {
    for (const auto& member : group_.members_) {
      const std::lock_guard lock(member->mutex_);
      member->is_aborted_ = true;
      member->changed_.notify_one();
    }
  }

 private:
  ThreadGroup& group_;
  int rank_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::deque<Array>> by_sender_;
  bool is_aborted_ = false;
};

ThreadGroup::ThreadGroup(int ranks, Nanoseconds timeout) : timeout_(timeout) {
  for (int rank = 0; rank < ranks; ++rank) members_.push_back(std::make_unique<Member>(*this, rank));
}

ThreadGroup::~ThreadGroup() = default;

Messenger& ThreadGroup::member(int rank) { return *members_[rank]; }

void ThreadGroup::run(const std::function<void(Messenger&)>& act) {
  std::mutex mutex;
  std::exception_ptr cause, consequence;
  const auto fail = [&](std::exception_ptr& slot) {
    const std::lock_guard lock(mutex);
    if (!slot) slot = std::current_exception();
    member(0).abort();
  };
  const auto act_as = [&](int rank) {
    try {
      act(member(rank));
    } catch (const Aborted&) {
      fail(consequence);
    } catch (...) {
      fail(cause);
    }
  };
  // No rank starts before all have a thread, or it might wait for one that never comes.
  std::promise<bool> all_started;
  const std::shared_future<bool> may_start = all_started.get_future();
  std::vector<std::thread> threads;
  try {
    for (int rank = 1; rank < count(members_); ++rank) {
      threads.emplace_back([&act_as, may_start, rank] {
        if (may_start.get()) act_as(rank);
      });
    }
  } catch (const std::system_error& error) {
    cause = std::make_exception_ptr(
        MachineError("cannot start a thread for each of {} ranks ({}); use a smaller mesh", members_.size(),
                     error.what()));
  }
  all_started.set_value(!cause);
  if (may_start.get()) act_as(0);
  for (std::thread& thread : threads) thread.join();
  if (cause || consequence) std::rethrow_exception(cause ? cause : consequence);
}

}  // namespace dtplan::runtime
