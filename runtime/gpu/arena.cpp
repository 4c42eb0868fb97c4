#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/gpu/tape.h"

namespace dtplan::runtime::gpu {
namespace {

constexpr int64_t kAlignment = 256;

/// A buffer's bytes, over the calls from `first` to `last`.
struct Box {
  int buffer;
  int first = INT32_MAX, last = -1;
  int64_t begin = 0, end = 0;
};

template <class Visit>
void for_each_buffer(const Call& call, Visit&& visit) {
  const auto touch = [&](const Place& place, bool is_written) {
    if (place.buffer >= 0) visit(place.buffer, is_written);
  };
  for (const Place& place : call.reads) touch(place, false);
  for (const Place& place : call.writes) touch(place, true);
  touch(call.workspace, true);
}

std::vector<Box> lifetimes(const Tape& tape, int slack) {
  std::vector<Box> boxes;
  for (int buffer = 0; buffer < count(tape.buffers); ++buffer) boxes.push_back({buffer});
  for (int index = 0; index < count(tape.calls); ++index) {
    const int margin = tape.calls[index].origin.stream() == Stream::communication ? slack : 0;
    for_each_buffer(tape.calls[index], [&](int buffer, bool /*is_written*/) {
      Box& box = boxes[buffer];
      if (box.last < 0) box.first = index - margin;
      box.last = std::max(box.last, index + margin);
    });
  }
  for (Box& box : boxes) {
    const Tape::Buffer& buffer = tape.buffers[box.buffer];
    if (buffer.is_input) box.first = -slack;
    if (buffer.is_input || buffer.is_output) box.last = count(tape.calls) + slack;
  }
  std::erase_if(boxes, [](const Box& box) { return box.last < box.first; });
  return boxes;
}

/// Largest first, each at the lowest offset that is free for its whole life. Returns them by offset.
std::vector<Box> place(std::vector<Box> boxes, const Tape& tape) {
  std::ranges::stable_sort(boxes, std::greater(), [&](const Box& box) {
    return std::pair(tape.buffers[box.buffer].is_input, tape.buffers[box.buffer].bytes);
  });
  std::vector<Box> placed;
  for (Box box : boxes) {
    const int64_t bytes = ceil_div(tape.buffers[box.buffer].bytes, kAlignment) * kAlignment;
    for (const Box& other : placed) {
      if (other.begin >= box.begin + bytes) break;
      if (other.first <= box.last && box.first <= other.last) box.begin = std::max(box.begin, other.end);
    }
    box.end = box.begin + bytes;
    placed.insert(std::ranges::upper_bound(placed, box.begin, {}, &Box::begin), box);
  }
  return placed;
}

/// A call waits for the other stream's last write of what it reads, and for its last use of the bytes that it
/// writes, which may have been as another buffer.
void order_streams(Tape& tape, const std::vector<Box>& placed) {
  using ByStream = std::array<int, 2>;
  std::vector<ByStream> used(tape.buffers.size(), {-1, -1});
  for (int index = 0; index < count(tape.calls); ++index) {
    const auto stream = static_cast<int>(tape.calls[index].origin.stream());
    for_each_buffer(tape.calls[index],
                    [&](int buffer, bool /*is_written*/) { used[buffer][stream] = index; });
  }
  std::vector<ByStream> used_before(tape.buffers.size(), {-1, -1});
  for (auto low = placed.begin(); low != placed.end(); ++low) {
    for (auto high = low + 1; high != placed.end() && high->begin < low->end; ++high) {
      const auto [earlier, later] =
          std::minmax(*low, *high, [](const Box& a, const Box& b) { return a.first < b.first; });
      for (const int stream : {0, 1})
        used_before[later.buffer][stream] =
            std::max(used_before[later.buffer][stream], used[earlier.buffer][stream]);
    }
  }
  std::vector<ByStream> written(tape.buffers.size(), {-1, -1});
  ByStream awaited = {-1, -1};
  for (int index = 0; index < count(tape.calls); ++index) {
    Call& call = tape.calls[index];
    const auto stream = static_cast<int>(call.origin.stream());
    int needed = -1;
    for_each_buffer(call, [&](int buffer, bool is_written) {
      needed = std::max(needed, (is_written ? used_before : written)[buffer][1 - stream]);
      used_before[buffer][stream] = index;
      if (is_written) written[buffer][stream] = index;
    });
    const bool is_new = needed > awaited[stream] && tape.calls[needed].origin.command != Origin::kSetUp;
    call.waits_for = is_new ? needed : -1;
    awaited[stream] = std::max(awaited[stream], needed);
  }
}

}  // namespace

int64_t lay_out(Tape& tape, int slack) {
  const std::vector<Box> placed = place(lifetimes(tape, slack), tape);
  int64_t bytes = kAlignment;
  for (const Box& box : placed) {
    tape.buffers[box.buffer].offset = box.begin;
    bytes = std::max(bytes, box.end);
  }
  order_streams(tape, placed);
  return bytes;
}

}  // namespace dtplan::runtime::gpu
