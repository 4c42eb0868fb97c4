#include "runtime/gpu/replay/arena.h"

#include <algorithm>

namespace dtplan::runtime::gpu {
namespace {

/// That of cudaMalloc, which cuBLASLt is told that it may count on.
constexpr int64_t kAlignment = 256;

/// A buffer's bytes, over the calls from `first` to `last`.
struct Box {
  int buffer;
  int first = INT32_MAX, last = -1;
  int64_t begin = 0, end = 0;
};

/// By call: the first call on the compute stream that needs what it leads to.
std::vector<int> first_needs(const CommandBuffer& recording) {
  constexpr int kNever = INT32_MAX;
  std::vector<int> needed_at;
  for (const CommandBuffer::Buffer& buffer : recording.buffers)
    needed_at.push_back(buffer.handed_over_at.value_or(kNever));
  std::vector<int> needs(recording.calls.size());
  for (int index = count(recording.calls) - 1; index >= 0; --index) {
    const Call& call = recording.calls[index];
    int need = kNever;
    call.for_each_buffer([&](int buffer, bool is_written) {
      if (is_written) need = std::min(need, needed_at[buffer]);
    });
    if (need == kNever || call.site.stream == Stream::compute) need = index;
    needs[index] = std::clamp(need, index, count(recording.calls) - 1);
    for (const Place& place : call.reads) {
      if (place.buffer >= 0) needed_at[place.buffer] = std::min(needed_at[place.buffer], need);
    }
  }
  return needs;
}

std::vector<Box> lifetimes(const CommandBuffer& recording, bool overlaps) {
  const std::vector<int> needs = first_needs(recording);
  std::vector<Box> boxes;
  for (int buffer = 0; buffer < count(recording.buffers); ++buffer) boxes.push_back({buffer});
  for (int index = 0; index < count(recording.calls); ++index) {
    recording.calls[index].for_each_buffer([&](int buffer, bool /*is_written*/) {
      Box& box = boxes[buffer];
      box.first = std::min(box.first, index);
      box.last = std::max(box.last, overlaps || recording.buffers[buffer].is_tensor ? needs[index] : index);
    });
  }
  for (Box& box : boxes) {
    const CommandBuffer::Buffer& buffer = recording.buffers[box.buffer];
    if (buffer.is_kept) box.first = 0;
    if (buffer.is_kept || buffer.is_output) box.last = count(recording.calls);
  }
  std::erase_if(boxes, [](const Box& box) { return box.last < box.first; });
  return boxes;
}

int64_t peak_of(const CommandBuffer& recording, const std::vector<Box>& boxes, bool only_tensors) {
  std::vector<int64_t> changes(recording.calls.size() + 2);
  for (const Box& box : boxes) {
    const CommandBuffer::Buffer& buffer = recording.buffers[box.buffer];
    if (only_tensors && !buffer.is_tensor) continue;
    changes[box.first] += buffer.bytes;
    changes[box.last + 1] -= buffer.bytes;
  }
  int64_t in_use = 0;
  int64_t peak = 0;
  for (const int64_t change : changes) peak = std::max(peak, in_use += change);
  return peak;
}

/// Largest first, each at the lowest offset that is free for its whole life.
std::vector<Box> place(std::vector<Box> boxes, const CommandBuffer& recording) {
  std::ranges::stable_sort(boxes, std::greater(), [&](const Box& box) {
    return std::pair(recording.buffers[box.buffer].is_kept, recording.buffers[box.buffer].bytes);
  });
  std::vector<Box> placed;
  for (Box box : boxes) {
    const int64_t bytes = ceil_div(recording.buffers[box.buffer].bytes, kAlignment) * kAlignment;
    for (const Box& other : placed) {
      if (other.begin >= box.begin + bytes) break;
      if (other.first <= box.last && box.first <= other.last) box.begin = std::max(box.begin, other.end);
    }
    box.end = box.begin + bytes;
    placed.insert(std::ranges::upper_bound(placed, box.begin, {}, &Box::begin), box);
  }
  return placed;
}

}  // namespace

ArenaSize lay_out(CommandBuffer& recording, bool overlaps) {
  const std::vector<Box> boxes = lifetimes(recording, overlaps);
  ArenaSize size{peak_of(recording, boxes, true), peak_of(recording, boxes, false), kAlignment};
  for (const Box& box : place(boxes, recording)) {
    recording.buffers[box.buffer].offset = box.begin;
    size.bytes = std::max(size.bytes, box.end);
  }
  return size;
}

}  // namespace dtplan::runtime::gpu
