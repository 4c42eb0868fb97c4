#include "runtime/gpu/ranks.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "planner/base/text.h"
#include "planner/step/passes/dead_code.h"
#include "runtime/comm/nodes.h"
#include "runtime/gpu/device/loopback.h"
#include "runtime/gpu/record/gpu_backend.h"
#include "runtime/gpu/replay/replayer.h"

namespace dtplan::runtime::gpu {
namespace {

std::string describe(const Plan& plan, const Program& program, const Origin& origin) {
  if (origin.command == Origin::kSetUp) return "seeding the inputs";
  std::string step = describe_instruction(plan, origin.command);
  if (origin.collective < 0) return step;
  const Move& move = program.commands[origin.command].collectives.at(origin.collective).move;
  return fmt::format("the {} of {}", to_string(move, plan.mesh), step);
}

/// By the axes that they run along, which puts them in one order on all ranks.
std::vector<Group> groups_of(const Plan& plan, const Program& program, int rank) {
  std::set<AxisSet> used;
  for (const Program::Command& command : program.commands) {
    for (const Program::Collective& collective : command.collectives) used.insert(collective.move.axes);
  }
  std::vector<Group> groups;
  for (const AxisSet axes : used) groups.push_back(plan.mesh.group(rank, axes));
  return groups;
}

int64_t largest_input(const Tape& tape) {
  int64_t largest = 0;
  for (const Call& call : tape.calls) {
    if (const auto* bucket = std::get_if<Bucket>(&call.work)) {
      for (const Collective& collective : *bucket) largest = std::max(largest, collective.input_bytes());
    }
    if (const auto* rows = std::get_if<RowExchange>(&call.work))
      largest = std::max(largest, rows->in_rows() * rows->row_bytes);
  }
  return largest;
}

std::vector<TimedSpan> from_all(const Seat& seat, const std::vector<TimedSpan>& mine) {
  const std::string bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(TimedSpan));
  std::vector<TimedSpan> all;
  for (const std::string& part : seat.ranks.all_gather(seat.ranks.everyone(), bytes, "gathering the times")) {
    for (size_t offset = 0; offset < part.size(); offset += sizeof(TimedSpan))
      std::memcpy(&all.emplace_back(), part.data() + offset, sizeof(TimedSpan));
  }
  return all;
}

/// The step is timed bare, since events between its ops slow it, and then again with them.
GpuMeasurement measure(const Seat& seat, int rank, const Tape& tape, Player& player, Transport& transport,
                       int steps) {
  const auto most = [&](int64_t mine) {
    return std::ranges::max(seat.from_all(mine, "gathering the times"));
  };
  GpuMeasurement measured;
  measured.device = seat.device.name();
  measured.ranks = seat.ranks.size();
  measured.gpus = seat.gpus;
  measured.timed_steps = steps;
  measured.tensor_bytes = most(player.arena_size().tensors);
  measured.live_bytes = most(player.arena_size().live);
  measured.arena_bytes = most(player.arena_size().bytes);
  for (const Call& call : tape.calls) {
    const int runs = call.origin.command == Origin::kSetUp ? 0 : call.origin.is_once ? 1 : tape.microbatches;
    measured.launches += runs;
    if (std::holds_alternative<HostStep>(call.work)) measured.host_steps += runs;
  }
  measured.launches = most(measured.launches);
  measured.host_steps = most(measured.host_steps);
  if (steps == 0) return measured;
  // Gathering a step's time starts the next on all ranks together.
  std::vector<Nanoseconds> times;
  for (int step = 0; step <= steps; ++step)
    times.push_back(most(player.play(transport, Player::Pass::plain)));
  times.erase(times.begin());
  measured.step_time = median_of(times);
  std::vector<std::vector<Player::Span>> passes;
  for (int step = 0; step < steps; ++step) {
    seat.barrier("timing");
    player.play(transport, Player::Pass::profiled);
    passes.push_back(player.spans());
  }
  for (size_t index = 0; index < passes[0].size(); ++index) {
    times.clear();
    for (const std::vector<Player::Span>& pass : passes) times.push_back(pass[index].duration);
    const auto& [origin, start, duration] = passes.back()[index];
    measured.spans.push_back({rank, origin.command, origin.collective, origin.bytes,
                              origin.stream == Stream::network, median_of(times), start, duration});
  }
  measured.spans = from_all(seat, measured.spans);
  return measured;
}

/// The plan's overheads that are allocated after the arena. The context is there by then, and what the arena
/// wastes is inside it.
int64_t still_to_come(const Summary& summary, bool opens_nccl) {
  return summary.overhead(Overhead::workspaces) + (opens_nccl ? summary.overhead(Overhead::nccl) : 0);
}

Watch watch_for(const Seat& seat, const Plan& plan, const Program& program, int rank) {
  return {rank, seat.timeout, seat.has_failed,
          [&](const Origin& origin) { return describe(plan, program, origin); }};
}

std::vector<Array> seeded_shards(const Plan& plan, GpuBackend& backend, uint64_t seed) {
  const std::vector<bool> needed = needed_tensors(plan.graph());
  const std::vector<Seeding> seedings = input_seedings(plan);
  std::vector<Array> shards(seedings.size());
  for (int input = 0; input < count(shards); ++input) {
    if (needed[plan.graph().inputs[input].tensor])
      shards[input] = backend.seeded(input, seedings[input], seed);
  }
  return shards;
}

}  // namespace

RankResult record(Tape& tape, Device& device, const Plan& plan, const Program& program, int rank,
                  const std::vector<Array>* inputs, uint64_t seed, const Observer& observer) {
  GpuBackend backend(plan, program, rank, tape, device);
  backend.leaves_outputs_on_device = inputs == nullptr;
  tape.microbatches = plan.graph().microbatches;
  RankResult result =
      execute(plan, program, rank, backend,
              inputs != nullptr ? cpu::deal_inputs(plan, *inputs, rank) : seeded_shards(plan, backend, seed),
              seed, observer);
  tape.update_in_place();
  return result;
}

GpuRun run_on_gpus(Driver& driver, const Plan& plan, const Program& program, const std::vector<Array>* inputs,
                   const RunOptions& options, const Observer& observer) {
  GpuRun run;
  run.results.ranks.resize(plan.mesh.rank_count());
  on_every_rank(driver, plan.mesh.rank_count(), options.crew, [&](const Seat& seat) {
    const int rank = seat.ranks.rank();
    if (const std::string complaint = split_node_complaint(plan, seat.nodes); !complaint.empty())
      throw InputError("{}", complaint);
    const std::vector<Group> groups = groups_of(plan, program, rank);
    const TransportKind kind = seat.choose(options.transport);
    Tape tape;
    tape.uses_network_stream = kind == TransportKind::nccl && seat.overlaps_communicators;
    run.results.ranks[rank] = record(tape, seat.device, plan, program, rank, inputs, options.seed, observer);
    Player player(tape, seat.device, watch_for(seat, plan, program, rank),
                  still_to_come(program.summary, kind == TransportKind::nccl));
    player.rehearse();
    const Link link = seat.connect(kind, groups, largest_input(tape));
    seat.barrier("start-up");
    const Nanoseconds first_step = player.play(*link, Player::Pass::checked);
    player.collect();
    for (const Tape::Routed& routed : tape.routed)
      run.results.ranks[rank].bytes_received[routed.origin.command] += routed.bytes_received;
    GpuMeasurement measured = measure(seat, rank, tape, player, *link, options.timed_steps);
    seat.barrier("the end of the run");  // Freeing memory can wait for a whole GPU.
    if (rank > 0 && options.crew.world == nullptr) return;
    run.results.wall_time = first_step;
    run.measurement = std::move(measured);
    run.measurement.nodes = seat.node_count();
    run.measurement.planned_nodes = planned_nodes(plan);
    run.measurement.transport = groups.empty() ? "none" : to_string(kind);
  });
  return run;
}

GpuMeasurement replay_rank(Driver& driver, const Plan& plan, const Program& program, int rank,
                           const RunOptions& options) {
  GpuMeasurement measured;
  on_every_rank(driver, 1, options.crew, [&](const Seat& seat) {
    Tape tape;
    tape.uses_network_stream = true;
    record(tape, seat.device, plan, program, rank, nullptr, options.seed);
    Player player(tape, seat.device, watch_for(seat, plan, program, rank),
                  still_to_come(program.summary, false));
    StandIn alone(seat.device);
    measured = measure(seat, rank, tape, player, alone, options.timed_steps);
  });
  measured.transport = "none";
  measured.replayed_rank = rank;
  return measured;
}

}  // namespace dtplan::runtime::gpu
