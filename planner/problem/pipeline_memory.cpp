#include <algorithm>

#include "planner/problem/formulation.h"

namespace dtplan {
namespace {

/// One stage's jobs, and the time steps that they get.
struct StageTimes {
  std::vector<int> jobs;
  int turn = INT32_MAX;  ///< The first job after its forward pass.
  int begin = 0;

  int end() const { return begin + count(jobs); }
  /// That of its first job from `job` on.
  int time_step(int job) const {
    return begin + static_cast<int>(std::ranges::lower_bound(jobs, job) - jobs.begin());
  }
};

}  // namespace

void Formulation::lay_out_by_rank() {
  const Graph& graph = space_.graph();
  const Stages& stages = *space_.step().stages;
  const Timetable& table = stages.timetable;
  const std::vector<OpOrder::Job>& jobs = space_.op_order().jobs();
  std::vector<StageTimes> times(table.stages());
  for (int job = 0; job < count(jobs); ++job) {
    const auto [node, output] = jobs[job];
    StageTimes& own = times[node != kNone ? stage_of(stages.segment_of_node[node])
                                          : stages.stage_of_tensor[graph.outputs[output].tensor]];
    own.jobs.push_back(job);
    if (node != kNone && pass_of(stages.segment_of_node[node]) != Pass::forward)
      own.turn = std::min(own.turn, job);
  }
  rank_starts_ = {0};
  for (int rank = 0; rank < table.ranks; ++rank) {
    rank_starts_.push_back(rank_starts_.back());
    for (int stage = 0; stage < table.stages(); ++stage) {
      if (table.rank_of[stage] == rank)
        times[stage].begin =
            std::exchange(rank_starts_.back(), rank_starts_.back() + count(times[stage].jobs));
    }
  }

  const auto is_saved = [&](TensorId tensor, int begin, int end) {
    const int turn = times[stages.stage_of_tensor[tensor]].turn;
    const int producer = graph.tensors[tensor].producer;
    return begin <= turn && turn < end &&
           (producer == kNone || pass_of(stages.segment_of_node[producer]) == Pass::forward);
  };
  for (const Holding& holding : std::exchange(holdings_, {})) {
    const int stage = stages.stage_of_tensor[holding.tensor];
    const StageTimes& own = times[stage];
    const int first = rank_starts_[table.rank_of[stage]], after = rank_starts_[table.rank_of[stage] + 1];
    const auto hold = [&](int begin, int end, int copies) {
      if (begin < end && copies > 0)
        holdings_.push_back({holding.port, holding.tensor, begin, end, 1.0 * copies});
    };
    if (holding.end == time_steps()) {
      hold(holding.begin == 0 ? first : own.time_step(holding.begin), after, 1);
      continue;
    }
    hold(own.time_step(holding.begin), own.time_step(holding.end), 1);
    if (!is_saved(holding.tensor, holding.begin, holding.end)) continue;
    hold(first, own.begin, table.in_flight[stage]);
    hold(own.begin, own.end(), table.in_flight[stage] - 1);
    hold(own.end(), after, table.in_flight[stage]);
  }
  for (Transfer& transfer : transfers_) {
    const int stage = stages.stage_of_tensor[transfer.tensor];
    const int rank = table.rank_of[stage];
    transfer.time_step = times[stage].time_step(transfer.job);
    transfer.copy_begin = transfer.time_step + 1;
    if (transfer.copy_end == time_steps()) {
      transfer.copy_end = rank_starts_[rank + 1];
    } else if (is_saved(transfer.tensor, transfer.job + 1, transfer.copy_end) && table.microbatches > 1) {
      transfer.copy_begin = rank_starts_[rank];
      transfer.copy_end = rank_starts_[rank + 1];
      transfer.copies = std::max(1, table.in_flight[stage]);
    } else if (transfer.copy_end > 0) {
      transfer.copy_end = times[stage].time_step(transfer.copy_end);
    }
  }
}

}  // namespace dtplan
