#include "app/output/gpu_results.h"

#include <algorithm>
#include <map>

#include "app/output/text_table.h"
#include "planner/base/text.h"
#include "planner/plan/timeline.h"

namespace dtplan::app {
namespace {

constexpr std::string_view kTimelineStart = "{\"traceEvents\": [\n";

/// One run of a command's compute, or of one of its collectives with any that join its bucket.
struct Part {
  int command, collective;
  std::string name;
  Nanoseconds predicted, measured;
  int64_t bytes = 0;
  double bus_bytes = 0;
  int64_t runs = 1;  ///< In a step.
};

std::string name_of(const Program& program, int command, int collective) {
  if (collective >= 0) return to_string(program.commands[command].collectives[collective].move, program.mesh);
  const auto* op = program.commands[command].as<Instruction::Op>();
  return op != nullptr ? program.graph().nodes[op->node].operation->name : "local move";
}

/// An op takes as long as on its slowest rank. A collective's time includes the wait for the last rank to
/// arrive, so it is that of the rank which took least.
std::vector<Part> parts_of(const Program& program, const GpuMeasurement& measured) {
  std::map<std::pair<int, int>, std::map<int, Nanoseconds>> by_rank;
  std::map<std::pair<int, int>, int64_t> bytes;
  for (int command = 0; command < count(program.commands); ++command) {
    if (program.commands[command].compute > 0) by_rank[{command, -1}];
  }
  for (const TimedSpan& span : measured.spans) {
    if (measured.replayed_rank && span.collective >= 0) continue;
    std::pair key(span.command, span.collective);
    while (span.collective >= 0 && program.commands[key.first].joins_bucket) --key.first;
    by_rank[key][span.rank] += span.median;
    bytes[key] = std::max(bytes[key], span.bytes);
  }
  std::vector<Part> parts;
  for (const auto& [key, times] : by_rank) {
    const auto [command, collective] = key;
    Part part{command,
              collective,
              name_of(program, command, collective),
              program.commands[command].compute,
              collective < 0 ? 0 : INT64_MAX,
              bytes[key]};
    for (const auto& [rank, time] : times)
      part.measured = collective < 0 ? std::max(part.measured, time) : std::min(part.measured, time);
    if (collective >= 0) {
      const Program::Collective& priced = program.commands[command].collectives[collective];
      part.predicted = priced.time;
      for (int next = command + 1; next < count(program.commands) && program.commands[next].joins_bucket;
           ++next)
        part.predicted += program.commands[next].time();
      part.bus_bytes = static_cast<double>(part.bytes) *
                       bus_factor(priced.move.kind, program.mesh.group_size(priced.move.axes));
    }
    part.runs = program.commands[command].runs(program.graph());
    parts.push_back(std::move(part));
  }
  return parts;
}

Nanoseconds measured_total(const std::vector<Part>& parts, bool of_collectives) {
  Nanoseconds total = 0;
  for (const Part& part : parts)
    total += (part.collective >= 0) == of_collectives ? part.measured * part.runs : 0;
  return total;
}

/// Bytes a nanosecond are GB a second.
double bus_bandwidth(const Part& part) {
  return part.bus_bytes / static_cast<double>(std::max<Nanoseconds>(1, part.measured));
}

std::string ratio(int64_t measured, int64_t predicted) {
  return predicted == 0
             ? ""
             : fmt::format("{:.2f}", static_cast<double>(measured) / static_cast<double>(predicted));
}

std::string table_by_name(const std::vector<Part>& parts, bool of_collectives) {
  constexpr size_t kMaxRows = 15;
  std::map<std::string, Part> by_name;
  for (const Part& part : parts) {
    if ((part.collective >= 0) != of_collectives) continue;
    Part& sum = by_name.try_emplace(part.name, Part{0, 0, part.name, 0, 0, 0, 0, 0}).first->second;
    sum.predicted += part.predicted * part.runs;
    sum.measured += part.measured * part.runs;
    sum.bytes += part.bytes * part.runs;
    sum.bus_bytes += part.bus_bytes * static_cast<double>(part.runs);
    sum.runs += part.runs;
  }
  if (by_name.empty()) return "";
  std::vector<Part> sums;
  for (const auto& entry : by_name) sums.push_back(entry.second);
  std::ranges::stable_sort(sums, std::greater(), &Part::measured);
  Rows rows = {{of_collectives ? "collective" : "operator", "calls", "predicted", "measured", "ratio"}};
  if (of_collectives) rows[0].insert(rows[0].end(), {"bytes", "bus GB/s"});
  for (const Part& sum : sums) {
    if (rows.size() > kMaxRows) break;
    rows.push_back({sum.name, std::to_string(sum.runs), format_time(sum.predicted), format_time(sum.measured),
                    ratio(sum.measured, sum.predicted)});
    if (of_collectives)
      rows.back().insert(rows.back().end(),
                         {format_bytes(sum.bytes), fmt::format("{:.1f}", bus_bandwidth(sum))});
  }
  return "\n" + format_table("<>>>>>>", rows) +
         (sums.size() > kMaxRows ? fmt::format("and {} more; --json has every call\n", sums.size() - kMaxRows)
                                 : "");
}

io::Json trace_event(const std::string& name, const std::string& step, int process, Lane lane,
                     Nanoseconds start, Nanoseconds duration) {
  return {{"name", name},
          {"ph", "X"},
          {"pid", process},
          {"tid", static_cast<int>(lane) + 1},
          {"ts", to_microseconds(start)},
          {"dur", to_microseconds(duration)},
          {"args", {{"step", step}}}};
}

}  // namespace

double bus_factor(MoveKind kind, int ranks) {
  if (kind == MoveKind::broadcast || kind == MoveKind::permute) return 1;
  return (kind == MoveKind::all_reduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

std::string gpu_times_text(const Program& program, const GpuMeasurement& measured) {
  const std::vector<Part> parts = parts_of(program, measured);
  const Summary& summary = program.summary;
  Rows rows = {{"", "predicted", "measured", "ratio"}};
  const auto add_time = [&](const char* what, Nanoseconds predicted, Nanoseconds time) {
    if (measured.timed_steps > 0)
      rows.push_back({what, format_time(predicted), format_time(time), ratio(time, predicted)});
  };
  if (!measured.replayed_rank) add_time("step", summary.step_time, measured.step_time);
  add_time("compute", summary.compute, measured_total(parts, false));
  if (!measured.replayed_rank) add_time("collectives", summary.comm, measured_total(parts, true));
  const auto add_memory = [&](const char* what, const std::string& predicted, int64_t bytes) {
    rows.push_back({what, predicted, format_bytes(bytes), ratio(bytes, summary.peak_memory_bytes)});
  };
  add_memory("peak memory", format_bytes(summary.peak_memory_bytes), measured.tensor_bytes);
  add_memory("  with scratch", "", measured.live_bytes);
  add_memory("  as allocated", "", measured.arena_bytes);
  std::string text = format_table("<>>>", rows) + "\n";
  text += io::printable(fmt::format("Predicted for {} x {}. A step is {} launches a rank",
                                    program.mesh.gpu_count(), program.cluster.gpu.name, measured.launches));
  text += measured.timed_steps > 0
              ? fmt::format("; times are medians of {} steps, after a warm-up.\n", measured.timed_steps)
              : ".\n";
  if (measured.shares_gpus()) {
    text += fmt::format("{} ranks share {} GPU{}, so these times are not a cluster's.\n", measured.ranks,
                        measured.gpus, measured.gpus == 1 ? "" : "s");
  }
  if (measured.nodes != measured.planned_nodes) {
    text += fmt::format("The plan is for {} nodes and ran on {}, so these times are not its cluster's.\n",
                        measured.planned_nodes, measured.nodes);
  }
  if (const int microbatches = program.graph().microbatches; microbatches > 1 && measured.timed_steps > 0)
    text += fmt::format("Ops and collectives were timed in the last of {} micro-batches.\n", microbatches);
  if (program.recipe().expert_imbalance)
    text +=
        "Ragged tensors are stored and multiplied padded here, so the experts take more time and memory than "
        "planned.\n";
  if (measured.host_steps > 0)
    text += fmt::format("{} steps have no GPU kernel, and ran on the host.\n", measured.host_steps);
  return measured.timed_steps == 0 ? text : text + table_by_name(parts, false) + table_by_name(parts, true);
}

io::Json gpu_times_json(const Program& program, const GpuMeasurement& measured) {
  io::Json json = {{"device", measured.device},
                   {"gpus", measured.gpus},
                   {"ranks", measured.ranks},
                   {"nodes", measured.nodes},
                   {"planned_nodes", measured.planned_nodes},
                   {"shared", measured.shares_gpus()},
                   {"transport", measured.transport},
                   {"peak_memory_bytes", measured.tensor_bytes},
                   {"peak_with_scratch_bytes", measured.live_bytes},
                   {"arena_bytes", measured.arena_bytes},
                   {"launches", measured.launches},
                   {"host_steps", measured.host_steps},
                   {"timed_steps", measured.timed_steps}};
  if (measured.replayed_rank) json["replayed_rank"] = *measured.replayed_rank;
  if (measured.timed_steps == 0) return json;
  const std::vector<Part> parts = parts_of(program, measured);
  json["compute_us"] = to_microseconds(measured_total(parts, false));
  if (!measured.replayed_rank) {
    json["step_time_us"] = to_microseconds(measured.step_time);
    json["comm_us"] = to_microseconds(measured_total(parts, true));
  }
  io::Json ops = io::Json::array();
  io::Json collectives = io::Json::array();
  for (const Part& part : parts) {
    io::Json row = {{"step", part.command},
                    {"name", part.name},
                    {"runs", part.runs},
                    {"predicted_us", to_microseconds(part.predicted)},
                    {"measured_us", to_microseconds(part.measured)}};
    if (part.collective >= 0) row.update({{"bytes", part.bytes}, {"bus_gb_per_s", bus_bandwidth(part)}});
    (part.collective >= 0 ? collectives : ops).push_back(std::move(row));
  }
  json["ops"] = std::move(ops);
  json["collectives"] = std::move(collectives);
  return json;
}

std::string timeline_text(const Program& program, const GpuMeasurement& measured) {
  std::vector<std::string> events;
  const auto name_process = [&](int process, const std::string& name) {
    events.push_back(
        io::compact({{"name", "process_name"}, {"ph", "M"}, {"pid", process}, {"args", {{"name", name}}}}));
    for (const auto& [thread, stream] : {std::pair(1, "compute"), {2, "communication"}, {3, "network"}})
      events.push_back(io::compact({{"name", "thread_name"},
                                    {"ph", "M"},
                                    {"pid", process},
                                    {"tid", thread},
                                    {"args", {{"name", stream}}}}));
  };
  const auto add = [&](int process, int command, int collective, Lane lane, Nanoseconds start,
                       Nanoseconds duration) {
    const bool is_loopback = process > 0 && collective >= 0 && measured.replayed_rank;
    events.push_back(io::compact(
        trace_event((is_loopback ? "copies in place of " : "") + name_of(program, command, collective),
                    describe_command(program, command), process, lane, start, duration)));
  };
  name_process(0, "predicted");
  std::vector<int> sent(program.commands.size());
  for (const auto& [command, start, end, lane] : simulate(program).spans)
    add(0, command, lane == Lane::compute ? -1 : sent[command]++, lane, start, end - start);
  int named = -1;
  for (const TimedSpan& span : measured.spans) {
    if (std::exchange(named, span.rank) != span.rank)
      name_process(span.rank + 1, fmt::format("rank {}", span.rank));
    const Lane lane = span.collective < 0 ? Lane::compute : span.is_on_network ? Lane::network : Lane::node;
    add(span.rank + 1, span.command, span.collective, lane, span.start, span.duration);
  }
  return std::string(kTimelineStart) + join(events, ",\n") + "\n]}\n";
}

}  // namespace dtplan::app
