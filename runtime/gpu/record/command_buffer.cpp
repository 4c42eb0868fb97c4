#include "runtime/gpu/record/command_buffer.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace dtplan::runtime::gpu {
namespace {

bool is_bucket(const Call& call) { return std::holds_alternative<CollectiveBatch>(call.work); }

template <class Item>
void append(std::vector<Item>& to, const std::vector<Item>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

int CommandBuffer::join_bucket(int bucket, int first) {
  const auto found = std::find_if(calls.begin() + first, calls.end(), is_bucket);
  if (found == calls.end()) return bucket;
  const auto own = static_cast<int>(found - calls.begin());
  if (bucket < 0 || calls[bucket].site.stream != found->site.stream ||
      calls[bucket].site.is_once != found->site.is_once ||
      calls[bucket].site.is_first != found->site.is_first)
    return own;
  Call& joined = calls[bucket];
  append(std::get<CollectiveBatch>(joined.work), std::get<CollectiveBatch>(found->work));
  append(joined.reads, found->reads);
  append(joined.writes, found->writes);
  const CallSite head = joined.site;
  CallSite whole = head;
  whole.bytes += found->site.bytes;
  calls.erase(found);
  for (int index = count(calls) - 1; index >= first || (index >= 0 && calls[index].site == head); --index)
    calls[index].site = whole;
  std::rotate(calls.begin() + bucket, calls.begin() + first, calls.begin() + own);
  return bucket + own - first;
}

void CommandBuffer::update_in_place() {
  std::vector<int> first_use(buffers.size(), -1), last_use(buffers.size(), -1);
  for (int index = 0; index < count(calls); ++index) {
    calls[index].for_each_buffer([&](int buffer, bool /*is_written*/) {
      if (first_use[buffer] < 0) first_use[buffer] = index;
      last_use[buffer] = index;
    });
  }
  std::vector<int> home(buffers.size());
  std::iota(home.begin(), home.end(), 0);
  for (const auto& [input, update] : std::exchange(updates, {})) {
    const int made_at = first_use[update];
    if (buffers[update].is_kept || home[update] != update || buffers[input].is_output ||
        (microbatches > 1 && !calls[made_at].site.is_once) || buffers[input].bytes != buffers[update].bytes ||
        last_use[input] > made_at ||
        (last_use[input] == made_at && std::ranges::count(calls[made_at].overwritable, input) == 0))
      continue;
    home[update] = input;
    buffers[input].is_output = true;
    buffers[input].handed_over_at = buffers[update].handed_over_at;
  }
  const auto move = [&](Place& place) {
    if (place.buffer >= 0) place.buffer = home[place.buffer];
  };
  for (Call& call : calls) {
    std::ranges::for_each(call.reads, move);
    std::ranges::for_each(call.writes, move);
  }
  for (Transfer& download : downloads) move(download.device.place);
}

}  // namespace dtplan::runtime::gpu
