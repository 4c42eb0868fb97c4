#include "planner/search/stage_balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner/plan/timeline.h"

namespace dtplan {
namespace {

double whole_time(const LayerLoad& load) { return load.time[0] + load.time[1] + load.time[2]; }

void include(LayerLoad& sum, const LayerLoad& more, double in_flight = 1) {
  std::ranges::transform(sum.time, more.time, sum.time.begin(), std::plus());
  for (const auto storage : {&LayerLoad::fast, &LayerLoad::lean}) {
    (sum.*storage).bytes += (more.*storage).bytes;
    (sum.*storage).traffic += (more.*storage).traffic;
    (sum.*storage).once += (more.*storage).once;
  }
  sum.saved += in_flight * more.saved;
  sum.deferred += more.deferred;
  sum.transient = std::max(sum.transient, more.transient);
  sum.send = more.send;
}

}  // namespace

StageBalancer::StageBalancer(const Timetable& table, Loads loads, int levels, double room,
                             double overlap_slowdown)
    : table_(table),
      loads_(std::move(loads)),
      levels_(levels),
      room_(room),
      slowdown_(overlap_slowdown),
      stages_of_(table.ranks) {
  for (int stage = 0; stage < table.stages(); ++stage) stages_of_[table.rank_of[stage]].push_back(stage);
  backlogs_.resize(table.stages());
  std::vector<Backlog> now(table.stages());
  std::vector<int> put_off(table.ranks), most(table.ranks, 1);
  for (const auto& [stage, pass, microbatch] : table.order) {
    if (!table.splits_backward || pass == Pass::update) continue;
    const int rank = table.rank_of[stage];
    const int change = pass == Pass::weight_gradient ? -1 : 1;
    now[stage].in_flight += pass == Pass::backward ? 0 : change;
    if (pass == Pass::forward) continue;
    now[stage].put_off += change;
    put_off[rank] += change;
    if (put_off[rank] <= most[rank]) continue;
    most[rank] = put_off[rank];
    for (const int own : stages_of_[rank]) backlogs_[own] = now[own];
  }
}

LayerLoad StageBalancer::stage_load(const std::vector<int>& firsts, int stage, int level) const {
  const std::vector<LayerLoad>& layers = loads_(level);
  LayerLoad sum;
  for (int layer = firsts[stage]; layer < firsts[stage + 1]; ++layer) include(sum, layers[layer]);
  return sum;
}

/// The time of so much compute with so much traffic beside it.
double StageBalancer::hidden(double compute, double traffic) const {
  return compute + slowdown_ * traffic + (1 - slowdown_) * std::max(0.0, traffic - kHidingShare * compute);
}

StageBalancer::RankLoad StageBalancer::rank_load(const std::vector<int>& firsts, int rank) const {
  uint64_t key = mix(0, rank);
  for (const int stage : stages_of_[rank]) key = mix(mix(key, firsts[stage]), firsts[stage + 1]);
  return memoized(known_, key, [&] { return fresh_rank_load(firsts, rank); });
}

StageBalancer::RankLoad StageBalancer::fresh_rank_load(const std::vector<int>& firsts, int rank) const {
  const auto cost = [&](const RankLoad& load) { return std::pair(std::max(load.bytes, room_), load.time); };
  RankLoad best{};
  for (int level = 0; level < levels_; ++level) {
    LayerLoad sum;
    double in_backlog = 0, one_deferred = 0;
    for (const int stage : stages_of_[rank]) {
      const LayerLoad own = stage_load(firsts, stage, level);
      include(sum, own, table_.in_flight[stage]);
      in_backlog += backlogs_[stage].in_flight * own.saved + backlogs_[stage].put_off * own.deferred;
      if (table_.splits_backward) one_deferred = std::max(one_deferred, own.deferred);
    }
    const double bytes =
        sum.lean.bytes + std::max(sum.saved + std::max(sum.transient, one_deferred), in_backlog);
    const double share =
        std::clamp((room_ - bytes) / std::max(1.0, sum.fast.bytes - sum.lean.bytes), 0.0, 1.0);
    const RankLoad own{level, hidden(whole_time(sum), std::lerp(sum.lean.traffic, sum.fast.traffic, share)),
                       bytes, share};
    if (level == 0 || cost(own) < cost(best)) best = own;
    if (share == 1 || (bytes <= room_ && best.level < level)) break;
  }
  for (const int stage : stages_of_[rank])
    best.squares += std::pow(whole_time(stage_load(firsts, stage, best.level)), 2);
  return best;
}

std::vector<int> StageBalancer::even_cuts() const {
  std::vector<double> before = {0};
  for (const LayerLoad& layer : loads_(0)) before.push_back(before.back() + whole_time(layer));
  const int layers = count(before) - 1, stages = table_.stages();
  std::vector<int> firsts = {0};
  for (int stage = 1; stage < stages; ++stage) {
    const double wanted = before.back() * stage / stages;
    const auto nearest =
        std::ranges::min_element(before, {}, [&](double time) { return std::abs(time - wanted); });
    firsts.push_back(
        std::clamp(static_cast<int>(nearest - before.begin()), firsts.back() + 1, layers - stages + stage));
  }
  firsts.push_back(layers);
  return firsts;
}

std::pair<std::array<double, 3>, int> StageBalancer::score(const std::vector<int>& firsts) const {
  std::array<double, 3> score{};
  std::pair<double, double> worst{};
  int worst_rank = 0;
  for (int rank = 0; rank < table_.ranks; ++rank) {
    const RankLoad load = rank_load(firsts, rank);
    const std::pair own(std::max(0.0, load.bytes - room_), load.time);
    if (own > worst) std::tie(worst, worst_rank) = std::pair(own, rank);
    score[0] += own.first * own.first;
    score[1] = std::max(score[1], load.time);
    score[2] += load.time * load.time + load.squares;
  }
  return {score, worst_rank};
}

void StageBalancer::improve(std::vector<int>& firsts) const {
  // In layers looked at. It bounds the search to a few milliseconds where there are hundreds of stages.
  constexpr int64_t kMaxWork = 200'000;
  auto [best, worst_rank] = score(firsts);
  for (int64_t work = 0; work < kMaxWork;) {
    const std::vector<int> before = firsts;
    for (const int from : std::vector(stages_of_[worst_rank])) {
      for (int to = 0; to < table_.stages() && before[from + 1] - before[from] > 1; ++to) {
        std::vector<int> moved = before;
        for (int cut = std::min(from, to) + 1; cut <= std::max(from, to); ++cut)
          moved[cut] += to < from ? 1 : -1;
        work += before.back();
        if (const auto own = score(moved); own.first < best)
          std::tie(best, worst_rank, firsts) = std::tuple(own.first, own.second, moved);
      }
    }
    if (firsts == before) return;
  }
}

Balance StageBalancer::balance(std::vector<int> firsts) const {
  if (firsts.empty()) {
    firsts = even_cuts();
    double bytes = 0;
    for (int rank = 0; rank < table_.ranks; ++rank) bytes += rank_load(firsts, rank).bytes;
    // Moving layers lowers the ranks' mean by little. With no room at all, the leanest cuts are wanted.
    constexpr double kHopeless = 1.15;
    if (room_ == 0 || bytes < kHopeless * room_ * table_.ranks) improve(firsts);
  }
  Balance result{std::move(firsts), std::vector<int>(table_.stages())};
  std::vector<SegmentCost> costs(result.levels.size() * kPasses);
  std::vector<Nanoseconds> sends(table_.stages());
  for (int rank = 0; rank < table_.ranks; ++rank) {
    const RankLoad load = rank_load(result.firsts, rank);
    result.bytes = std::max(result.bytes, load.bytes);
    for (const int stage : stages_of_[rank]) {
      result.levels[stage] = load.level;
      const LayerLoad own = stage_load(result.firsts, stage, load.level);
      const double compute = std::max(1.0, whole_time(own));
      const double stretch =
          hidden(compute, std::lerp(own.lean.traffic, own.fast.traffic, load.fast_share)) / compute;
      for (const Pass pass : {Pass::forward, Pass::backward, Pass::weight_gradient}) {
        const Pass in = pass == Pass::weight_gradient && !table_.splits_backward ? Pass::backward : pass;
        costs[segment_of(stage, in)].time += std::llround(stretch * own.time[static_cast<int>(pass)]);
      }
      costs[segment_of(stage, Pass::update)].time =
          std::llround(std::lerp(own.lean.once, own.fast.once, load.fast_share));
      const bool stays = stage + 1 == table_.stages() || table_.rank_of[stage + 1] == rank;
      sends[stage] = stays ? 0 : std::llround(own.send);
    }
  }
  chain_stages(sends, costs);
  result.step_time = static_cast<double>(replay(table_, costs, costs).step_time);
  return result;
}

}  // namespace dtplan
