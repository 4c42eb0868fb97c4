#include "planner/search/critical_path.h"

#include <algorithm>
#include <cmath>

#include "planner/plan/bucket.h"

namespace dtplan {
namespace {

constexpr int kBackward = 1, kUpdate = 2;

int period_of(Phase phase) {
  return phase == Phase::forward ? 0 : phase == Phase::update ? kUpdate : kBackward;
}

/// Of a move for an op in `period`. Gradients are reduced under the backward pass, wherever they are read.
int period_of(TensorRole role, int period) {
  return role == TensorRole::gradient ? kBackward : role == TensorRole::updated_parameter ? kUpdate : period;
}

/// Follows the spans back from the end, each time to the one that the last was waiting for.
std::vector<bool> critical_spans(const std::vector<Timeline::Span>& spans) {
  std::vector<int> by_end = solver::indices(spans.size());
  std::erase_if(by_end, [&](int index) { return spans[index].start == spans[index].end; });
  std::ranges::stable_sort(by_end, {}, [&](int index) { return spans[index].end; });
  std::vector<bool> is_critical(spans.size());
  Nanoseconds time = INT64_MAX;
  for (auto index = by_end.rbegin(); index != by_end.rend(); ++index) {
    if (spans[*index].end > time) continue;
    is_critical[*index] = true;
    time = spans[*index].start;
  }
  return is_critical;
}

}  // namespace

void CriticalShares::blend(const CriticalShares& other, double weight) {
  for (int period = 0; period < kPeriods; ++period) {
    for (int lane = 0; lane < kLanes; ++lane)
      shares[period][lane] = std::lerp(shares[period][lane], other.shares[period][lane], weight);
  }
}

CriticalShares critical_shares(const Program& program) {
  std::vector<int> periods(program.commands.size());
  for (int index = count(periods) - 1, period = kUpdate; index >= 0; --index) {
    const Program::Command& command = program.commands[index];
    if (command.computes())
      period = period_of(program.graph().nodes[command.as<Instruction::Op>()->node].phase);
    periods[index] = period;
  }
  const std::vector<Timeline::Span> spans = simulate(program).spans;
  const std::vector<bool> is_critical = critical_spans(spans);
  CriticalShares result;
  decltype(result.shares) all{};
  double path = 1;
  for (size_t index = 0; index < spans.size(); ++index) {
    const auto [command, start, end, lane] = spans[index];
    const auto time = static_cast<double>(end - start) * program.commands[command].runs(program.graph());
    const double critical = is_critical[index] ? time : 0;
    const auto* move = program.commands[command].as<Instruction::Redistribution>();
    const TensorRole role = move != nullptr ? program.step->roles[move->tensor] : TensorRole::activation;
    path += critical;
    if (lane != Lane::compute && role == TensorRole::activation) continue;
    const int period = period_of(role, periods[command]);
    all[period][static_cast<int>(lane)] += time;
    result.shares[period][static_cast<int>(lane)] += critical;
    result.exposed += lane != Lane::compute ? critical : 0;
  }
  result.exposed /= path;
  for (int period = 0; period < CriticalShares::kPeriods; ++period) {
    for (int lane = 0; lane < kLanes; ++lane) {
      // Nothing hides what the update sends.
      const double unseen = lane == 0 || period == kUpdate ? 1 : 0;
      double& share = result.shares[period][lane];
      share = all[period][lane] > 0 ? share / all[period][lane] : unseen;
    }
  }
  return result;
}

Formulation::Prices prices_of(const Formulation& formulation, const CostModel& costs, const Cluster& cluster,
                              const CriticalShares& critical, int bucket_latencies, bool may_pair) {
  // Work that is off the path is not quite free, or any amount of it would do.
  static constexpr double kLeastPrice = 1.0 / 16;
  // Enough to rule a move out wherever there is another way.
  static constexpr double kLastResort = 100;
  const SearchSpace& space = formulation.space();
  std::vector<int> periods;
  for (const OpOrder::Job& job : space.op_order().jobs())
    periods.push_back(job.node != kNone ? period_of(space.graph().nodes[job.node].phase)
                      : periods.empty() ? 0
                                        : periods.back());

  struct Group {
    int lane;
    std::array<int64_t, static_cast<int>(MoveKind::permute) + 1> full_bucket{};  ///< Its bytes, by kind.
  };
  std::vector<Group> groups;
  for (AxisSet axes = 0; axes < axis_bit(space.mesh().axis_count()); ++axes) {
    Group& group = groups.emplace_back(Group{static_cast<int>(lane_of(axes, space.mesh(), cluster))});
    for (int kind = 1; kind < count(group.full_bucket) && space.mesh().group_size(axes) > 1; ++kind) {
      int64_t& bytes = group.full_bucket[kind] = space.mesh().group_size(axes);
      while (
          bytes < cluster.gpu.memory_bytes / 2 &&
          Bucket{{static_cast<MoveKind>(kind), axes}, bytes / space.mesh().group_size(axes), bytes}.is_small(
              costs, bucket_latencies))
        bytes += 1 + bytes / 4;
    }
  }
  // Weights of several kinds and sizes take turns, so only some of them can meet in one bucket.
  constexpr int kKindsOfWeights = 4;
  const int64_t most_members = std::max<int64_t>(
      1, std::ranges::count(space.graph().inputs, InputKind::parameter, &GraphInput::kind) / kKindsOfWeights);

  const auto of_compute = [&critical](int period) {
    return std::max(kLeastPrice, critical.shares[period][0]);
  };
  return {[&space, periods](int job, TensorId moved) {
            return moved == kNone ? periods[job] : period_of(space.roles()[moved], periods[job]);
          },
          of_compute,
          [=, &critical, &costs, slowdown = cluster.gpu.overlap_slowdown](int period, bool is_activation,
                                                                          const RouteTree::Leg& leg) {
            const double compute = of_compute(period);
            if (!leg.move.is_collective()) return compute * leg.time;
            if (!may_pair && connects_pairs(leg.move.kind)) return kLastResort * leg.time;
            const Group& group = groups[leg.move.axes];
            const double lane = critical.shares[period][group.lane];
            const bool may_circle =
                leg.move.kind == MoveKind::all_gather || leg.move.kind == MoveKind::reduce_scatter;
            if (is_activation)
              return std::min(1.0, compute + lane) * leg.time * (may_circle ? critical.of_rings : 1);
            const int64_t bytes = std::max({leg.bytes_before, leg.bytes_after, int64_t{1}});
            const int64_t members =
                std::min(most_members, 1 + group.full_bucket[static_cast<int>(leg.move.kind)] / bytes);
            const Bucket bucket{leg.move, members * leg.bytes_before, members * leg.bytes_after};
            return std::max(kLeastPrice, lane + (1 - lane) * slowdown * compute) *
                   static_cast<double>(bucket.time(costs)) / static_cast<double>(members);
          }};
}

}  // namespace dtplan
