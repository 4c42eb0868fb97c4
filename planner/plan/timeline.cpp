#include "planner/plan/timeline.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner/plan/microbatches.h"
#include "planner/plan/ring.h"

namespace dtplan {
namespace {

class Simulation {
 public:
  /// Of one micro-batch.
  Simulation(const Program& program, Round round)
      : program_(program), costs_(program.segments.size()), ready_(program.values.size()) {
    std::vector<int> order(costs_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, flow_order);
    for (const int segment : order) run(segment, round);
  }
  /// Of parts of two.
  Simulation(const Program& program, const std::vector<Program::Turn>& turns, Round behind, Round ahead)
      : program_(program), ready_(program.values.size()) {
    std::vector<Nanoseconds> of_behind(ready_.size());
    for (const Program::Turn& turn : turns) {
      if (turn.is_behind) ready_.swap(of_behind);
      for (int index = turn.begin; index < turn.end; ++index) step(index, turn.is_behind ? behind : ahead);
      if (turn.is_behind) ready_.swap(of_behind);
    }
  }

  Nanoseconds end() const { return std::ranges::max(free_at_); }
  const std::vector<SegmentCost>& costs() const { return costs_; }
  std::vector<Timeline::Span> take_spans() { return std::move(spans_); }

 private:
  Nanoseconds& free_at(Lane lane) { return free_at_[static_cast<int>(lane)]; }

  void step(int index, Round round) {
    const Program::Command& command = program_.commands[index];
    if (command.joins_bucket || !command.runs_in(round)) return;
    if (command.ring) {
      if (command.ring_place == 0) run_ring(index, *command.ring);
    } else if (command.as<Instruction::Redistribution>() != nullptr && !command.collectives.empty()) {
      int after = index + 1;
      while (after < count(program_.commands) && program_.commands[after].joins_bucket) ++after;
      issue_bucket(index, after);
    } else {
      compute(index);
    }
  }

  void run(int segment, Round round) {
    const Nanoseconds began = host_ = end();
    free_at_.fill(began);
    SegmentCost& cost = costs_[segment];
    for (const int index : program_.segments[segment]) {
      step(index, round);
      const Program::Command& command = program_.commands[index];
      if (command.send && command.runs_in(round))
        cost.sends.push_back({command.send->to, free_at(Lane::compute) - began, command.send->time});
    }
    // What the last micro-batch reduces is not needed before the update.
    cost.time = (round.is_last ? free_at(Lane::compute) : end()) - began;
    cost.trailing = end() - began - cost.time;
  }

  /// When the host has issued one more thing. It runs ahead of the GPU as far as it can.
  Nanoseconds issued(double microseconds) { return host_ += std::llround(1e3 * std::min(microseconds, 1e9)); }

  Nanoseconds operands_ready(int index) const {
    Nanoseconds time = 0;
    for (const int value : program_.commands[index].reads) {
      if (value != kNone) time = std::max(time, ready_[value]);
    }
    return time;
  }

  void finish(int index, Nanoseconds time) {
    for (const int value : program_.commands[index].writes) ready_[value] = time;
  }

  Nanoseconds send(int index, const Program::Collective& collective, Nanoseconds earliest) {
    const Lane lane = lane_of(collective.move.axes, program_.mesh, program_.cluster);
    const Nanoseconds start = std::max(earliest, free_at(lane));
    const Program::Command& command = program_.commands[index];
    const Nanoseconds end = start + collective.time - (command.computes() ? 0 : command.hidden);
    spans_.push_back({index, start, end, lane});
    return free_at(lane) = end;
  }

  void issue_bucket(int begin, int end) {
    Nanoseconds time = std::max(free_at(Lane::compute), issued(program_.cluster.host.collective_us));
    for (int index = begin; index < end; ++index) time = std::max(time, operands_ready(index));
    for (int index = begin; index < end; ++index)
      time = send(index, program_.commands[index].collectives[0], time);
    for (int index = begin; index < end; ++index) finish(index, time);
  }

  /// Its sends are drawn from its start, and its kernels up to its end.
  void run_ring(int begin, const Ring& ring) {
    const Lane lane = lane_of(ring.axes, program_.mesh, program_.cluster);
    Nanoseconds start = std::max({free_at(Lane::compute), free_at(lane), host_});
    Nanoseconds kernels = 0;
    for (int place = 0; place < ring.size(); ++place) {
      start = std::max(start, operands_ready(begin + place));
      kernels += ring.members[place].operation ? ring.members[place].time : 0;
    }
    const auto shared = static_cast<double>(std::clamp<Nanoseconds>(end() - start, 0, ring.time));
    const Nanoseconds done = std::max<Nanoseconds>(
        start + ring.time + std::llround(program_.cluster.gpu.overlap_slowdown * shared),
        host_ += ring.host_time);
    Nanoseconds computed = done - kernels;
    for (int place = 0; place < ring.size(); ++place) {
      const Ring::Member& member = ring.members[place];
      Nanoseconds& clock = member.operation ? computed : start;
      if (member.time > 0)
        spans_.push_back(
            {begin + place, clock, clock + member.time, member.operation ? Lane::compute : lane});
      clock += member.time;
      finish(begin + place, done);
    }
    free_at(Lane::compute) = free_at(lane) = done;
  }

  void compute(int index) {
    const Program::Command& command = program_.commands[index];
    if (command.is_view()) {
      finish(index, operands_ready(index));
      return;
    }
    Nanoseconds time = std::max(free_at(Lane::compute), operands_ready(index));
    if (command.computes() && command.hidden < 0)
      host_ = time -= command.hidden;  // The host waits for the GPU.
    if (command.compute > std::max<Nanoseconds>(command.hidden, 0)) {
      time = std::max(time, issued(program_.cluster.host.op_us));
      const Nanoseconds shared = std::clamp<Nanoseconds>(end() - time, 0, command.compute);
      const Nanoseconds duration =
          command.compute + std::llround(program_.cluster.gpu.overlap_slowdown * static_cast<double>(shared));
      spans_.push_back({index, time, time + duration, Lane::compute});
      time += duration;
    }
    for (const Program::Collective& collective : command.collectives)
      time = send(index, collective, std::max(time, issued(program_.cluster.host.collective_us)));
    finish(index, free_at(Lane::compute) = time);
  }

  const Program& program_;
  std::vector<SegmentCost> costs_;
  std::vector<Nanoseconds> ready_;  ///< By value.
  std::array<Nanoseconds, kLanes> free_at_{};
  Nanoseconds host_ = 0;
  std::vector<Timeline::Span> spans_;
};

/// The sum of `time` from `first` to `last`, where all between those two are alike.
template <class Time>
Nanoseconds sum_over(int first, int last, Time&& time) {
  const Nanoseconds ends = checked_add(time(first), last > first ? time(last) : 0);
  return last - first > 1 ? checked_add(ends, checked_mul(time(first + 1), last - first - 1)) : ends;
}

/// The first forward pass, each pair, and the last backward pass.
Nanoseconds paired_time(const Program& program) {
  const int last = program.graph().microbatches - 1, middle = backward_begin(program);
  const Simulation ends(program, {{0, middle, false}, {middle, count(program.commands), true}}, {false, true},
                        {true, false});
  return checked_add(
      ends.end(), sum_over(1, last, [&](int ahead) {
        return Simulation(program, program.pairing, {ahead == 1, false}, {false, ahead == last}).end();
      }));
}

}  // namespace

Lane lane_of(AxisSet axes, const Mesh& mesh, const Cluster& cluster) {
  int span = 1;  // Of the consecutive ranks that hold a group.
  for (int axis = mesh.axis_count() - 1; axis >= 0; --axis) {
    if (has_axis(axes, axis)) span = mesh.stride(axis) * mesh.size(axis);
  }
  const int domain = cluster.levels.front().gpus;
  return domain == 0 || mesh.gpu_count() <= domain || domain % span == 0 ? Lane::node : Lane::network;
}

Timeline simulate(const Program& program) {
  constexpr Round kOnly{true, true}, kFirst{true, false}, kMiddle{false, false}, kLast{false, true};
  const int last = program.graph().microbatches - 1;
  const bool holds = program.holds_weights && last > 0;
  Simulation shown = program.pairing.empty() ? Simulation(program, kOnly)
                                             : Simulation(program, program.pairing, kOnly, kOnly);
  Timeline timeline{shown.take_spans(), 0, shown.end()};
  if (const std::optional<Stages>& stages = program.step->stages) {
    const auto costs = [&](Round round) { return Simulation(program, round).costs(); };
    timeline.tasks = holds ? replay(stages->timetable, costs(kMiddle), costs(kLast), costs(kFirst))
                           : replay(stages->timetable, costs(kMiddle), shown.costs());
    timeline.step_time = timeline.tasks.step_time;
  } else if (last > 0) {
    if (!program.pairing.empty()) {
      timeline.step_time = paired_time(program);
    } else if (holds) {
      timeline.step_time = sum_over(0, last, [&](int own) {
        return Simulation(program, {own == 0, own == last}).end();
      });
    } else {
      timeline.step_time = checked_add(shown.end(), checked_mul(Simulation(program, kMiddle).end(), last));
    }
    timeline.earlier_microbatch = (timeline.step_time - shown.end()) / last;
  }
  timeline.step_time += program.clipping;
  return timeline;
}

}  // namespace dtplan
