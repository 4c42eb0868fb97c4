#include "runtime/gpu/ranks.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "planner/base/text.h"
#include "planner/plan/segments.h"
#include "planner/step/passes/structure.h"
#include "runtime/comm/nodes.h"
#include "runtime/gpu/device/transports.h"
#include "runtime/gpu/record/gpu_backend.h"
#include "runtime/gpu/replay/replayer.h"

namespace dtplan::runtime::gpu {
namespace {

std::string describe(const Program& program, const CallSite& site) {
  if (site.command == CallSite::kSetUp) return "seeding the inputs";
  std::string command = describe_command(program, site.command);
  if (site.collective < 0) return command;
  const Move& move = program.commands[site.command].collectives.at(site.collective).move;
  return fmt::format("the {} of {}", to_string(move, program.mesh), command);
}

/// By the axes that they run along, and then the pairs that a pipeline sends between, which puts them in one
/// order on all ranks.
std::vector<Group> groups_of(const Program& program, int rank) {
  std::set<AxisSet> used;
  for (const Program::Command& command : program.commands) {
    for (const Program::Collective& collective : command.collectives) used.insert(collective.move.axes);
  }
  std::vector<Group> groups;
  for (const AxisSet axes : used) groups.push_back(program.mesh.group(rank, axes));
  std::set<Group> pairs;
  for (const Program::Command& command : program.commands) {
    if (!command.send) continue;
    const int from = program.mesh.counterpart(rank, program.pipeline_rank_of(command.segment));
    const int to = program.mesh.counterpart(rank, program.pipeline_rank_of(command.send->to));
    if (from != to && (rank == from || rank == to)) pairs.insert({std::min(from, to), std::max(from, to)});
  }
  groups.insert(groups.end(), pairs.begin(), pairs.end());
  return groups;
}

int64_t largest_input(const CommandBuffer& recording) {
  int64_t largest = 0;
  for (const Call& call : recording.calls) {
    if (const auto* bucket = std::get_if<CollectiveBatch>(&call.work)) {
      for (const Collective& collective : *bucket) largest = std::max(largest, collective.input_bytes());
    }
    if (const auto* rows = std::get_if<RowExchange>(&call.work))
      largest = std::max(largest, rows->in_rows() * rows->row_bytes);
  }
  return largest;
}

std::vector<TimedSpan> from_all(const RankContext& context, const std::vector<TimedSpan>& mine) {
  const std::string bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(TimedSpan));
  std::vector<TimedSpan> all;
  for (const std::string& part :
       context.ranks.all_gather(context.ranks.everyone(), bytes, "gathering the times")) {
    for (size_t offset = 0; offset < part.size(); offset += sizeof(TimedSpan))
      std::memcpy(&all.emplace_back(), part.data() + offset, sizeof(TimedSpan));
  }
  return all;
}

/// The step is timed bare, since events between its ops slow it, and then again with them.
GpuMeasurement measure(const RankContext& context, int rank, const CommandBuffer& recording,
                       Replayer& replayer, Transport& transport, int steps) {
  const auto most = [&](int64_t mine) {
    return std::ranges::max(context.from_all(mine, "gathering the times"));
  };
  GpuMeasurement measured;
  measured.device = context.device.name();
  measured.ranks = context.ranks.size();
  measured.gpus = context.gpus;
  measured.timed_steps = steps;
  measured.tensor_bytes = most(replayer.arena_size().tensors);
  measured.live_bytes = most(replayer.arena_size().live);
  measured.arena_bytes = most(replayer.arena_size().bytes);
  for (const Call& call : recording.calls) {
    const int runs = call.site.command == CallSite::kSetUp     ? 0
                     : call.site.is_once || call.site.is_first ? 1
                                                               : recording.microbatches;
    measured.launches += runs;
    if (std::holds_alternative<HostCall>(call.work)) measured.host_steps += runs;
  }
  measured.launches = most(measured.launches);
  measured.host_steps = most(measured.host_steps);
  if (steps == 0) return measured;
  // Gathering a step's time starts the next on all ranks together.
  std::vector<Nanoseconds> times;
  for (int step = 0; step <= steps; ++step)
    times.push_back(most(replayer.replay(transport, Replayer::Pass::plain)));
  times.erase(times.begin());
  measured.step_time = median_of(times);
  std::vector<std::vector<Replayer::Span>> passes;
  for (int step = 0; step < steps; ++step) {
    context.barrier("timing");
    replayer.replay(transport, Replayer::Pass::profiled);
    passes.push_back(replayer.spans());
  }
  for (size_t index = 0; index < passes[0].size(); ++index) {
    times.clear();
    for (const std::vector<Replayer::Span>& pass : passes) times.push_back(pass[index].duration);
    const auto& [site, start, duration] = passes.back()[index];
    measured.spans.push_back({rank, site.command, site.collective, site.bytes, site.stream == Stream::network,
                              median_of(times), start, duration});
  }
  measured.spans = from_all(context, measured.spans);
  return measured;
}

/// The plan's overheads that are allocated after the arena, in bytes. The CUDA context exists by then, and
/// fragmentation is counted inside the arena.
int64_t still_to_come(const Summary& summary, bool opens_nccl) {
  return summary.overhead(Overhead::workspaces) + (opens_nccl ? summary.overhead(Overhead::nccl) : 0);
}

Watch watch_for(const RankContext& context, const Program& program, int rank) {
  return {rank, context.timeout, context.has_failed,
          [&](const CallSite& site) { return describe(program, site); }};
}

std::vector<Array> seeded_shards(const Program& program, int rank, GpuBackend& backend, uint64_t seed) {
  const std::vector<bool> needed = needed_tensors(program.graph());
  const std::vector<Seeding> seedings = input_seedings(program);
  std::vector<Array> shards(seedings.size());
  for (int input = 0; input < count(shards); ++input) {
    if (const TensorId tensor = program.graph().inputs[input].tensor;
        needed[tensor] && holds(program, rank, tensor))
      shards[input] = backend.seeded(input, seedings[input], seed);
  }
  return shards;
}

}  // namespace

RankResult record(CommandBuffer& recording, Device& device, const Program& program, int rank,
                  const std::vector<Array>* inputs, uint64_t seed, const Observer& observer) {
  GpuBackend backend(program, rank, recording, device);
  backend.leaves_outputs_on_device = inputs == nullptr;
  recording.microbatches =
      program.step->stages || !program.pairing.empty() ? 1 : program.graph().microbatches;
  RankResult result = execute(program, rank, backend,
                              inputs != nullptr ? cpu::scatter_inputs(program, *inputs, rank)
                                                : seeded_shards(program, rank, backend, seed),
                              seed, observer);
  recording.update_in_place();
  return result;
}

GpuRun run_on_gpus(Driver& driver, const Program& program, const std::vector<Array>* inputs,
                   const RunOptions& options, const Observer& observer) {
  GpuRun run;
  run.results.ranks.resize(program.mesh.gpu_count());
  on_every_rank(driver, program.mesh.gpu_count(), options.pool, [&](const RankContext& context) {
    const int rank = context.ranks.rank();
    if (const std::string complaint = split_node_complaint(program, context.nodes); !complaint.empty())
      throw InputError("{}", complaint);
    const std::vector<Group> groups = groups_of(program, rank);
    const TransportKind kind = context.choose(options.transport);
    CommandBuffer recording;
    recording.uses_network_stream = kind == TransportKind::nccl && context.overlaps_communicators;
    run.results.ranks[rank] =
        record(recording, context.device, program, rank, inputs, options.seed, observer);
    Replayer replayer(recording, context.device, watch_for(context, program, rank),
                      still_to_come(program.summary, kind == TransportKind::nccl));
    replayer.rehearse();
    const Link link = context.connect(kind, groups, largest_input(recording));
    context.barrier("start-up");
    const Nanoseconds first_step = replayer.replay(*link, Replayer::Pass::checked);
    replayer.collect();
    for (const CommandBuffer::Routed& routed : recording.routed)
      run.results.ranks[rank].bytes_received[routed.site.command] += routed.bytes_received;
    GpuMeasurement measured = measure(context, rank, recording, replayer, *link, options.timed_steps);
    context.barrier("the end of the run");  // Freeing memory can wait for a whole GPU.
    if (rank > 0 && options.pool.world == nullptr) return;
    run.results.wall_time = first_step;
    run.measurement = std::move(measured);
    run.measurement.nodes = context.node_count();
    run.measurement.planned_nodes = planned_nodes(program);
    run.measurement.transport = groups.empty() ? "none" : to_string(kind);
  });
  return run;
}

GpuMeasurement replay_rank(Driver& driver, const Program& program, int rank, const RunOptions& options) {
  GpuMeasurement measured;
  on_every_rank(driver, 1, options.pool, [&](const RankContext& context) {
    CommandBuffer recording;
    recording.uses_network_stream = true;
    record(recording, context.device, program, rank, nullptr, options.seed);
    Replayer replayer(recording, context.device, watch_for(context, program, rank),
                      still_to_come(program.summary, false));
    LoopbackTransport alone(context.device);
    measured = measure(context, rank, recording, replayer, alone, options.timed_steps);
  });
  measured.transport = "none";
  measured.replayed_rank = rank;
  return measured;
}

}  // namespace dtplan::runtime::gpu
