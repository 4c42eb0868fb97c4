#include "runtime/gpu/replay/progress.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace dtplan::runtime::gpu {
namespace {

/// Well under what a stream's queue holds, past which a launch would block.
constexpr int kMaxCallsAhead = 160;
/// Several marks fit in that window, so the host sees progress before the stream runs dry.
constexpr int kCallsBetweenMarks = 32;

}  // namespace

Progress::Progress(const CommandBuffer& recording, Device& device, const Watch& watch)
    : recording_(recording), device_(device), watch_(watch), ends_(recording.calls.size()) {
  for (Device::Event& end : ends_) end = device.new_event();
}

void Progress::mark_latest(Queue& queue) {
  if (queue.marked == queue.latest.position) return;
  device_.record(ends_[queue.latest.call], recording_.calls[queue.latest.call].site.stream);
  queue.marks.push_back(queue.latest);
  queue.marked = queue.latest.position;
}

void Progress::started(int call, bool needs_end, Transport& transport) {
  Queue& queue = queues_[static_cast<int>(recording_.calls[call].site.stream)];
  queue.latest = {call, queue.latest.position + 1};
  if (needs_end || recording_.calls[call].communicates() ||
      queue.latest.position - queue.marked >= kCallsBetweenMarks)
    mark_latest(queue);
  wait_for(queue, queue.latest.position - kMaxCallsAhead, transport);
}

void Progress::join_streams() {
  for (const Stream stream : {Stream::communication, Stream::network}) {
    Queue& queue = queues_[static_cast<int>(stream)];
    mark_latest(queue);
    if (!queue.marks.empty()) device_.wait(Stream::compute, ends_[queue.latest.call]);
  }
}

void Progress::drain(Transport& transport) {
  for (Queue& queue : queues_) mark_latest(queue);
  for (const Queue& queue : queues_) wait_for(queue, queue.latest.position, transport);
}

bool Progress::retire() {
  bool has_moved = false;
  for (Queue& queue : queues_) {
    if (queue.marks.empty() || !device_.has_happened(ends_[queue.marks.front().call])) continue;
    queue.ended = queue.marks.front().position;
    queue.marks.pop_front();
    has_moved = true;
  }
  return has_moved;
}

const Call& Progress::culprit() const {
  std::pair<bool, int> earliest = {true, INT32_MAX};
  for (const Queue& queue : queues_) {
    if (queue.marks.empty()) continue;
    const int call = queue.marks.front().call;
    earliest = std::min(earliest, {recording_.calls[call].site.collective < 0, call});
  }
  return recording_.calls[earliest.second];
}

void Progress::wait_for(const Queue& queue, int64_t position, Transport& transport) {
  using Clock = std::chrono::steady_clock;
  // A transport that times out by itself can name the peer too, so it is given a moment longer.
  const auto limit =
      std::chrono::nanoseconds(watch_.timeout + std::min<Nanoseconds>(watch_.timeout, 1'000'000'000));
  while (queue.ended < position) {
    for (const Clock::time_point since = Clock::now(); !retire();) {
      transport.check(false);
      if (watch_.has_another_failed) throw Aborted();
      const auto waited = Clock::now() - since;
      if (waited > limit) {
        throw Rejection(
            "{} did not finish on rank {} within {}; a rank has died or hangs, or --timeout is too short",
            watch_.describe(culprit().site), watch_.rank, format_time(watch_.timeout));
      }
      if (waited > std::chrono::microseconds(200)) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace dtplan::runtime::gpu
