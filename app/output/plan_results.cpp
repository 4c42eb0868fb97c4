#include "app/output/plan_results.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>

#include "app/output/text_table.h"
#include "planner/base/text.h"
#include "planner/compare/plan_words.h"
#include "planner/explain/layer_names.h"
#include "planner/explain/stage_summary.h"
#include "planner/io/text/escapes.h"
#include "planner/plan/throughput.h"
#include "planner/plan/timeline.h"
#include "planner/problem/search_space.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {
namespace {

std::string memory_parts(const Summary& summary) {
  std::vector<std::string> parts;
  for (size_t kind = 0; kind < summary.memory.size(); ++kind) {
    std::string name(kMemoryKindNames[kind]);
    std::ranges::replace(name, '_', ' ');
    if (summary.memory[kind] > 0) parts.push_back(name + " " + format_bytes(summary.memory[kind]));
  }
  return join(parts, ", ");
}

std::string overhead_parts(const Summary& summary, std::initializer_list<Overhead> kinds) {
  constexpr std::array<const char*, kOverheadNames.size()> kWords = {
      "AdamW's state", "workspaces", "allocator waste", "NCCL", "CUDA context"};
  std::vector<std::string> parts;
  for (const Overhead kind : kinds) {
    if (summary.overhead(kind) > 0)
      parts.push_back(
          fmt::format("{} {}", kWords[static_cast<size_t>(kind)], format_bytes(summary.overhead(kind))));
  }
  return join(parts, ", ");
}

std::string limit_words(const Plan& plan) {
  if (plan.fits_gpu) return "of live tensors on a rank";
  if (!plan.memory_limit) return "a rank, with no limit";
  const int64_t state = plan.summary.overhead(Overhead::optimizer_state);
  return fmt::format("a rank, of {}{}", format_bytes(*plan.memory_limit),
                     state > 0 ? " less AdamW's " + format_bytes(state) : "");
}

/// The estimated figures that the step's time rests on.
std::vector<std::string> estimates_in(const Program& program) {
  const Cluster& cluster = program.cluster;
  std::set<std::string> used = {"memory_gb_per_s"};
  bool stays = false, leaves = program.mesh.has_pipeline() && program.mesh.gpu_count() > cluster.host.gpus;
  for (const Program::Command& command : program.commands) {
    for (const Program::Collective& collective : command.collectives) {
      leaves = leaves || lane_of(collective.move.axes, program.mesh, cluster) == Lane::network;
      stays = true;
    }
    if (!command.computes()) continue;
    const Body& body = program.graph().nodes[command.as<Instruction::Op>()->node].body();
    if (!body.contains<prim::Contract>()) continue;
    if (body.is_attention)
      used.insert(running_gpu(cluster).attention_share == cluster.gpu.attention_share ? "attention_share"
                                                                                      : "flash2_share");
    const int width =
        body.fp8 != Fp8::none ? 1 : size_of(body.equations[std::max(0, body.first_read_slot())].type.dtype);
    used.insert(width == 1                    ? "float8_tflops"
                : width == 2                  ? "half_tflops"
                : width == 8                  ? "float64_tflops"
                : cluster.framework.uses_tf32 ? "tf32_tflops"
                                              : "float32_tflops");
  }
  std::vector<std::string> names;
  for (const std::string& name : cluster.gpu.estimated) {
    if (used.contains(name)) names.push_back(name);
  }
  for (const NetworkLevel& level : cluster.levels) {
    if (level.is_estimated && (&level == cluster.levels.data() ? stays : leaves)) names.push_back(level.name);
  }
  return names;
}

std::string headline_table(const Plan& plan, const Program& program) {
  const Summary& summary = plan.summary;
  const double gap = summary.objective == 0
                         ? 0
                         : 100 * static_cast<double>(summary.objective - summary.lower_bound) /
                               static_cast<double>(summary.objective);
  const std::string rivals = fmt::format(
      "no {}{}plan{}", named_expert_axis(*plan.step, plan.mesh) == kNone ? "" : "expert-parallel ",
      plan.strategy == "auto" ? "" : plan.strategy + " ",
      plan.is_narrowed ? " with data-parallel outer axes" : "");
  const Throughput rates = throughput(plan);
  Rows rows = {
      {"step time", format_time(summary.step_time),
       fmt::format("compute {} + exposed communication {} (of {}){}", format_time(summary.compute),
                   format_time(summary.exposed_comm()), format_time(summary.comm),
                   plan.mesh.has_pipeline() ? " + waiting " + format_time(summary.mean_bubble) : "")},
      {"throughput", fmt::format("{:.{}f}", rates.per_second_per_gpu, rates.per_second_per_gpu < 100 ? 2 : 0),
       fmt::format("{} a second a GPU; MFU {:.1f}%", rates.counts_tokens ? "tokens" : "samples",
                   100 * rates.mfu)},
      {"peak memory", format_bytes(summary.peak_memory_bytes), limit_words(plan)},
      {"", "", memory_parts(summary)},
      {"device memory", format_bytes(summary.device_memory_bytes()),
       fmt::format("{} the GPU's {}: that peak, and",
                   summary.device_memory_bytes() > plan.cluster.gpu.memory_bytes ? "MORE THAN" : "of",
                   format_bytes(plan.cluster.gpu.memory_bytes))},
      {"", "",
       overhead_parts(summary, {Overhead::optimizer_state, Overhead::allocator_waste, Overhead::workspaces})},
      {"", "", overhead_parts(summary, {Overhead::nccl, Overhead::cuda_context})}};
  if (plan.mesh.has_pipeline()) {
    rows.insert(rows.begin() + 1, {"bubble", format_time(summary.bubble),
                                   "the least busy ranks' wait for other stages; the times above are means"});
  }
  if (summary.step_floor > 0) {
    rows.insert(
        rows.begin() + 1,
        {"floor", format_time(summary.step_floor),
         fmt::format("no plan on this mesh is faster, whatever its recipe; this takes {:.2f} times that",
                     static_cast<double>(summary.step_time) / static_cast<double>(summary.step_floor))});
  }
  if (!plan.recipe().is_plain()) rows.push_back({"recipe", "", describe(plan.recipe())});
  if (const auto rings = std::ranges::count_if(plan.instructions, &Instruction::ring); rings > 0)
    rows.push_back(
        {"rings", std::to_string(rings), "collectives run in pieces, under their own matmuls or attention"});
  if (plan.holds_weights) rows.push_back({"held weights", "", "the first micro-batch gathers them for all"});
  if (plan.pairs_microbatches)
    rows.push_back({"pairs", "", "experts' rows travel under the compute of another micro-batch"});
  if (const Framework& framework = plan.cluster.framework; framework != Framework{}) {
    std::vector<std::string> hidden;
    for (size_t kind = 0; kind < kOverlapNames.size(); ++kind) {
      if (framework.overlaps[kind]) hidden.emplace_back(kOverlapNames[kind]);
    }
    rows.push_back(
        {"priced for", "",
         io::printable(fmt::format("{}, with {} attention; overlap: {}", framework.name,
                                   kAttentionLibraryNames[static_cast<size_t>(framework.attention)],
                                   hidden.empty() ? "none" : join(hidden, ", ")))});
  }
  if (const std::vector<std::string> names = estimates_in(program); !names.empty())
    rows.push_back({"estimates", "",
                    io::printable(join(names, ", ")) +
                        ": these figures of the cluster were not measured; see 'dtplan calibrate'"});
  if (plan.is_cut_short)
    rows.push_back({"cut short", "", "the search ended early; a whole one may find a better plan"});
  if (plan.strategy != "random" && plan.strategy != "eager" && !plan.mesh.has_pipeline() &&
      (summary.lower_bound > 0 || !plan.is_cut_short)) {
    rows.push_back({"gap to bound", fmt::format("{:.2f}%", gap),
                    fmt::format("of the solver's objective, {}; {} of this recipe has less than {}",
                                format_time(summary.objective), rivals, format_time(summary.lower_bound))});
  }
  if (summary.fallback_ops > 0)
    rows.push_back({"fallback ops", std::to_string(summary.fallback_ops), "replicated for want of a rule"});
  for (const auto& [name, size] : plan.model().assumed_dims) {
    rows.push_back({"size " + name, std::to_string(size),
                    fmt::format("the export's example; set it with --dim {}=SIZE", name)});
  }
  return format_table("<><", rows);
}

std::string collective_table(const Program& program) {
  struct Total {
    Move move;
    int64_t calls = 0;
    double bytes = 0;
    Nanoseconds time = 0;
  };
  std::vector<Total> totals;
  for (const Program::Command& command : program.commands) {
    std::vector<Program::Collective> moves = command.collectives;
    if (command.send && command.send->time > 0)
      moves.push_back({{}, command.send->time, command.send->total_bytes});
    for (const Program::Collective& collective : moves) {
      const auto found = std::ranges::find(totals, collective.move, &Total::move);
      Total& total = found != totals.end() ? *found : totals.emplace_back(Total{collective.move});
      const int runs = command.runs(program.graph());
      total.calls += runs;
      total.bytes += runs * collective.total_bytes;
      total.time += runs * collective.time;
    }
  }
  if (totals.empty()) return "no collectives\n";
  std::ranges::stable_sort(totals, std::greater(), &Total::time);
  constexpr int kMaxRows = 10;
  Rows rows = {{"collective", "axes", "calls", "bytes a rank", "time"}};
  for (const Total& total : std::span(totals).first(std::min(kMaxRows, count(totals)))) {
    rows.push_back({total.move.axes == 0 ? "send" : std::string(to_string(total.move.kind)),
                    total.move.axes == 0 ? program.mesh.pipeline_axis().name
                                         : join(program.mesh.names(total.move.axes), ","),
                    std::to_string(ceil_div(total.calls, program.mesh.pipeline_size())),
                    format_bytes(std::llround(total.bytes / program.mesh.gpu_count())),
                    format_time(total.time / program.mesh.pipeline_size())});
  }
  const int hidden = count(totals) - kMaxRows;
  return format_table("<<>>>", rows) + (hidden > 0 ? fmt::format("and {} cheaper kinds\n", hidden) : "");
}

/// The same weight of every layer.
struct WeightGroup {
  std::string name, first_name;
  TensorType type;
  int64_t members = 0;
  std::map<std::string, int> stored, used;
};

std::vector<WeightGroup> weight_groups(const Plan& plan, const Program& program, bool parameters_only) {
  const Graph& graph = program.graph();
  std::vector<const Placement*> first_use(graph.tensors.size());
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const auto* op = program.commands[index].as<Instruction::Op>();
    if (op == nullptr || graph.nodes[op->node].phase == Phase::update) continue;
    for (const int read : program.commands[index].reads) {
      if (read != kNone && first_use[program.values[read].tensor] == nullptr)
        first_use[program.values[read].tensor] = &program.values[read].placement;
    }
  }
  std::vector<WeightGroup> groups;
  for (int index = 0; index < count(graph.inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    if (first_use[input.tensor] == nullptr || (parameters_only && input.kind != InputKind::parameter))
      continue;
    const std::string name = fold_layers(graph.label(input));
    const TensorType& type = graph.tensors[input.tensor].type;
    const auto found = std::ranges::find_if(
        groups, [&](const WeightGroup& group) { return group.name == name && group.type == type; });
    WeightGroup& group = found != groups.end()
                             ? *found
                             : groups.emplace_back(WeightGroup{name, graph.label(input), type, 0, {}, {}});
    ++group.members;
    ++group.stored[join(program.input_text(index), ",")];
    ++group.used[placement_words(plan, input.tensor, *first_use[input.tensor])];
  }
  return groups;
}

/// "S(0),R" if all the layers agree, else "S(0),R x20 | R,R x12".
std::string tally_text(const std::map<std::string, int>& tally) {
  if (tally.size() == 1) return tally.begin()->first;
  std::vector<std::pair<std::string, int>> ranked(tally.begin(), tally.end());
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<std::string, int>::second);
  return fmt::format("{} x{} | {} x{}{}", ranked[0].first, ranked[0].second, ranked[1].first,
                     ranked[1].second, ranked.size() > 2 ? " | ..." : "");
}

/// How many leading characters, in whole dotted parts, all the names share.
size_t shared_prefix(const std::vector<WeightGroup>& groups) {
  std::string_view prefix = groups[0].name;
  for (const WeightGroup& group : groups)
    prefix = prefix.substr(0, std::ranges::mismatch(prefix, group.name).in1 - prefix.begin());
  return groups.size() < 2 ? 0 : prefix.substr(0, prefix.find('*')).rfind('.') + 1;
}

std::string weight_table(const Plan& plan, const Program& program) {
  const bool has_parameters =
      std::ranges::count(program.graph().inputs, InputKind::parameter, &GraphInput::kind) > 0;
  std::vector<WeightGroup> groups = weight_groups(plan, program, has_parameters);
  if (groups.empty()) return "";
  constexpr int kMaxRows = 18;
  const int hidden = count(groups) - kMaxRows;
  if (hidden > 0) {
    std::ranges::stable_sort(groups, std::greater(), [](const WeightGroup& group) {
      return static_cast<double>(group.type.bytes()) * static_cast<double>(group.members);
    });
    groups.resize(kMaxRows);
  }
  const size_t prefix = shared_prefix(groups);
  Rows rows = {{has_parameters ? "weight" : "input", "count", "shape", "stored as", "used as"}};
  for (const WeightGroup& group : groups) {
    rows.push_back({(group.members == 1 ? group.first_name : group.name).substr(prefix),
                    std::to_string(group.members), to_string(group.type.shape), tally_text(group.stored),
                    tally_text(group.used)});
  }
  return "\n" + format_table("<><<<", rows) +
         (hidden > 0 ? fmt::format("and {} smaller ones; the plan file lists them all\n", hidden) : "");
}

}  // namespace

std::string stage_table(const Program& program, int rows_at_each_end) {
  const std::vector<StageSummary> stages = summarise_stages(program);
  Rows rows = {{"stage", "rank", "forward", "backward", "in flight", "recompute", "rank's peak", "weights"}};
  for (int index = 0; index < count(stages); ++index) {
    const StageSummary& stage = stages[index];
    if (std::min(index, count(stages) - 1 - index) < rows_at_each_end) {
      rows.push_back({std::to_string(index), std::to_string(stage.rank), format_time(stage.forward),
                      format_time(stage.backward), std::to_string(stage.in_flight),
                      to_string(stage.recompute), format_bytes(stage.peak_bytes), stage.modules});
    } else if (index == rows_at_each_end) {
      rows.push_back({"...", "", "", "", "", "", "", ""});
    }
  }
  return format_table(">>>>><><", rows);
}

std::string summary_text(const Plan& plan, const Program& program) {
  constexpr int kStagesAtEachEnd = 4;
  const std::string stages = plan.mesh.has_pipeline() ? stage_table(program, kStagesAtEachEnd) + "\n" : "";
  const std::string title =
      fmt::format("{} ops on {} ({} x {}), strategy {}", plan.source_model().graph.nodes.size(),
                  to_string(plan.mesh), plan.mesh.gpu_count(), plan.cluster.gpu.name, plan.strategy);
  return io::printable(title) + "\n\n" + headline_table(plan, program) + "\n" + stages +
         collective_table(program) + weight_table(plan, program);
}

std::string trace_text(const Program& program) {
  const auto shown = [&](const std::vector<int>& values) {
    std::vector<std::string> parts;
    for (const int value : values) {
      if (value == kNone) continue;
      const auto& [id, placement] = program.values[value];
      const Tensor& tensor = program.graph().tensors[id];
      parts.push_back(fmt::format("{} {} {}", tensor.name, to_string(program.text(id, placement)),
                                  to_string(local_shape(tensor.type.shape, placement, program.mesh))));
    }
    return join(parts, ", ");
  };
  std::string text;
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const Program::Command& command = program.commands[index];
    std::string line = "output " + shown(command.reads);
    if (const auto* step = program.commands[index].as<Instruction::Redistribution>()) {
      line = fmt::format("    {}: {} -> {}", to_string(step->move, program.mesh), shown(command.reads),
                         shown(command.writes));
    } else if (const auto* op = program.commands[index].as<Instruction::Op>()) {
      line = fmt::format("{}({}) -> {}", program.graph().nodes[op->node].operation->name,
                         shown(command.reads), shown(command.writes));
      for (const Program::Collective& inside : command.collectives)
        line += ", with " + to_string(inside.move, program.mesh);
    }
    if (command.ring) line += command.ring_place == 0 ? ", beginning a ring" : ", in that ring";
    if (command.is_first) line += ", in the first micro-batch";
    text += io::printable(line) + (command.time() > 0 ? "  " + format_time(command.time()) : "") + "\n";
  }
  return text;
}

}  // namespace dtplan::app
