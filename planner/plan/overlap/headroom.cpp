#include "planner/plan/overlap/headroom.h"

#include <algorithm>

#include "planner/plan/memory_profile.h"

namespace dtplan {
namespace {

int pool_of(AsyncReshard::Kind kind) { return kind == AsyncReshard::of_weight ? 0 : 1; }

/// Reduced sums all wait for the optimizer anyway.
bool is_capped(AsyncReshard::Kind kind, int step) { return kind != AsyncReshard::of_sum || step > 0; }

}  // namespace

Headroom::Headroom(const Program& program, std::optional<int64_t> memory_limit,
                   const std::vector<AsyncReshard>& reshards) {
  const int64_t room =
      memory_limit.value_or(INT64_MAX / 2) - program.summary.overhead(Overhead::optimizer_state);
  for (const MemoryParts& parts : memory_profile(program).in_use) free_.push_back(room - total(parts));
  free_.push_back(free_.back());
  // Two of the largest in flight keep a lane busy. More would only raise the peak.
  constexpr int64_t kShareOfPeak = 50;
  std::array<int64_t, 2> most{};
  for (const AsyncReshard& reshard : reshards) {
    int64_t& own = most[pool_of(reshard.kind)];
    own = std::max({own, 2 * (reshard.source_bytes + reshard.made_bytes),
                    program.summary.peak_memory_bytes / kShareOfPeak});
  }
  for (const int pool : {0, 1}) allowed_[pool].assign(free_.size(), most[pool]);
}

int Headroom::reach(int from, int wanted, int64_t bytes, AsyncReshard::Kind kind) const {
  const int step = wanted < from ? -1 : 1;
  const auto has_room = [&](int at) {
    return free_[at] >= bytes && (!is_capped(kind, step) || allowed_[pool_of(kind)][at] >= bytes);
  };
  while (from != wanted && has_room(from + step)) from += step;
  return from;
}

void Headroom::take(int from, int to, int64_t bytes, AsyncReshard::Kind kind) {
  const int step = to < from ? -1 : 1;
  while (from != to) {
    from += step;
    free_[from] -= bytes;
    if (is_capped(kind, step)) allowed_[pool_of(kind)][from] -= bytes;
  }
}

}  // namespace dtplan
