#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "planner/base/limits.h"
#include "runtime/host/elements.h"
#include "runtime/mpi/mpi.h"

namespace dtplan::runtime::mpi {
namespace {

/// MPI counts in ints.
constexpr int64_t kLongestMessage = int64_t{1} << 30;

/// Goes before an array's bytes.
struct Header {
  std::array<int64_t, 2 * limits::kTensorRank> shape;
  int rank;
  DType dtype;
  bool has_storage;  ///< A rank outside a submesh has none.
};

/// MPI may still use the buffer of a transfer that was given up on.
void keep_forever(std::shared_ptr<const void> buffer) {
  static auto* const kept = new std::vector<std::shared_ptr<const void>>();
  kept->push_back(std::move(buffer));
}

}  // namespace

World::~World() {
  for (Pending& pending : sends_) keep_forever(std::move(pending.buffer));
}

void World::wait_for(Pending pending, std::string_view what) {
  using Clock = std::chrono::steady_clock;
  // A wait spins for this long, so that a short one does not pay for a sleep.
  constexpr std::chrono::milliseconds kEager{1};
  const Clock::time_point start = Clock::now();
  while (!library_.is_done(pending.request)) {
    const auto waited = Clock::now() - start;
    if (is_aborted_ || waited > std::chrono::nanoseconds(timeout_)) {
      keep_forever(std::move(pending.buffer));
      if (is_aborted_) throw Aborted();
      throw timed_out(what, rank(), pending.peer, timeout_);
    }
    // There may be more processes than cores.
    if (waited > kEager) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void World::send(int to, Array message) {
  if (to == rank()) return to_self_.push_back(std::move(message));
  const auto header = std::make_shared<Header>();
  if (message.shape().size() > header->shape.size())
    throw InputError("a tensor of {} dims is too many to send", message.shape().size());
  *header = {{}, message.type.rank(), message.type.dtype, message.storage != nullptr};
  std::ranges::copy(message.shape(), header->shape.begin());
  sends_.push_back(
      {library_.start_send(to, reinterpret_cast<std::byte*>(header.get()), sizeof(Header)), to, header});
  const int64_t bytes = header->has_storage ? message.type.bytes() : 0;
  for (int64_t at = 0; at < bytes; at += kLongestMessage) {
    const auto length = static_cast<int>(std::min(kLongestMessage, bytes - at));
    sends_.push_back({library_.start_send(to, message.data() + at, length), to, message.storage});
  }
}

Array World::receive(int from, std::string_view what) {
  if (from == rank()) {
    Array message = std::move(to_self_.at(0));
    to_self_.pop_front();
    return message;
  }
  const auto header = std::make_shared<Header>();
  wait_for({library_.start_receive(from, reinterpret_cast<std::byte*>(header.get()), sizeof(Header)), from,
            header},
           what);
  TensorType type{{header->shape.begin(), header->shape.begin() + header->rank}, header->dtype};
  if (!header->has_storage) return {std::move(type), nullptr};
  Array message = Array::allocate(std::move(type));
  for (int64_t at = 0; at < message.type.bytes(); at += kLongestMessage) {
    const auto length = static_cast<int>(std::min(kLongestMessage, message.type.bytes() - at));
    wait_for({library_.start_receive(from, message.data() + at, length), from, message.storage}, what);
  }
  return message;
}

void World::flush(std::string_view what) {
  while (!sends_.empty()) {
    Pending first = std::move(sends_.front());
    sends_.pop_front();
    wait_for(std::move(first), what);
  }
}

std::vector<RankResult> World::gather_results(const RankResult& mine) {
  constexpr std::string_view kWhat = "gathering the outputs";
  std::vector<int64_t> numbers = mine.bytes_received;
  numbers.push_back(mine.peak_bytes);
  const Array counts = array_of({{std::ssize(numbers)}, DType::int64}, numbers);
  for (int peer = 0; peer < size(); ++peer) {
    send(peer, counts);
    for (const Array& output : mine.outputs) send(peer, output);
  }
  std::vector<RankResult> results(size());
  for (int peer = 0; peer < size(); ++peer) {
    results[peer].bytes_received = numbers_of<int64_t>(receive(peer, kWhat));
    results[peer].peak_bytes = results[peer].bytes_received.back();
    results[peer].bytes_received.pop_back();
    while (results[peer].outputs.size() < mine.outputs.size())
      results[peer].outputs.push_back(receive(peer, kWhat));
  }
  flush(kWhat);
  return results;
}

std::vector<std::byte*> World::share_memory(int64_t bytes) {
  constexpr int64_t kPage = 4096;
  all_gather(everyone(), "", "sharing memory");  // MPI's own wait has no end.
  if (local_size() < size()) {
    throw InputError(
        "--transport symmetric needs all ranks on one node, and this one has {} of {}; leave it out",
        local_size(), size());
  }
  std::vector<std::byte*> starts = library_.share_memory(bytes + kPage);
  for (std::byte*& start : starts) start += -reinterpret_cast<uintptr_t>(start) % kPage;
  return starts;
}

}  // namespace dtplan::runtime::mpi
