#include "runtime/gpu/replay/waits.h"

#include <algorithm>
#include <map>

namespace dtplan::runtime::gpu {
namespace {

constexpr Waits kNoWaits = {-1, -1, -1};

void raise_to(Waits& waits, const Waits& others) {
  for (int stream = 0; stream < kStreams; ++stream) waits[stream] = std::max(waits[stream], others[stream]);
}

/// The latest call on each stream that has used each stretch of the arena.
class Uses {
 public:
  /// Those so far in the buffer's bytes, to which the call is added.
  Waits add(const CommandBuffer::Buffer& buffer, int stream, int call) {
    const auto first = cut_at(buffer.offset), end = cut_at(buffer.offset + buffer.bytes);
    Waits before = kNoWaits;
    for (auto stretch = first; stretch != end; ++stretch) {
      raise_to(before, stretch->second);
      stretch->second[stream] = call;
    }
    return before;
  }

 private:
  std::map<int64_t, Waits>::iterator cut_at(int64_t offset) {
    const Waits around = std::prev(from_offset_.upper_bound(offset))->second;
    return from_offset_.emplace(offset, around).first;
  }

  std::map<int64_t, Waits> from_offset_ = {{0, kNoWaits}};
};

}  // namespace

/// A call waits for the other streams' last writes of what it reads, and for their last uses of the bytes
/// that it writes, which may have been as another buffer.
std::vector<Waits> waits_of(const CommandBuffer& recording, Round round) {
  std::vector<Waits> waits(recording.calls.size(), kNoWaits);
  std::vector<Waits> written(recording.buffers.size(), kNoWaits);
  std::array<Waits, kStreams> awaited = {kNoWaits, kNoWaits, kNoWaits};
  Uses uses;
  for (int index = 0; index < count(recording.calls); ++index) {
    const Call& call = recording.calls[index];
    if (call.site.command == CallSite::kSetUp || !call.site.runs_in(round)) continue;
    const auto own = static_cast<int>(call.site.stream);
    Waits needed = kNoWaits;
    call.for_each_buffer([&](int buffer, bool is_written) {
      const Waits used = uses.add(recording.buffers[buffer], own, index);
      raise_to(needed, is_written ? used : written[buffer]);
      if (is_written) written[buffer][own] = index;
    });
    for (int other = 0; other < kStreams; ++other) {
      if (other != own && needed[other] > awaited[own][other]) waits[index][other] = needed[other];
    }
    raise_to(awaited[own], needed);
  }
  return waits;
}

}  // namespace dtplan::runtime::gpu
