#include <algorithm>

#include "app/output/explain_results.h"
#include "app/output/plan_results.h"
#include "app/output/text_table.h"
#include "planner/base/text.h"
#include "planner/compare/plan_words.h"
#include "planner/explain/rank_grid.h"

namespace dtplan::app {
namespace {

constexpr int kMaxRows = 8;

std::string section(const std::string& heading, const std::string& lines) {
  std::string text = "\n" + io::printable(heading) + "\n";
  for (size_t start = 0, end = 0; start < lines.size(); start = end) {
    end = lines.find('\n', start) + 1;
    text += "  " + lines.substr(start, end - start);
  }
  return text;
}

/// `rows` begins with its heading.
std::string short_table(std::string_view alignment, Rows rows, std::string_view others) {
  const int hidden = count(rows) - 1 - kMaxRows;
  if (hidden > 0) rows.resize(kMaxRows + 1);
  return format_table(alignment, rows) + (hidden > 0 ? fmt::format("and {} {}\n", hidden, others) : "");
}

std::string spaced(std::string_view name) {
  std::string text(name);
  std::ranges::replace(text, '_', ' ');
  return text;
}

std::string collectives_text(const PlanIndex& index, const Overview& overview) {
  if (overview.collectives.empty()) return "\nno collectives\n";
  Rows rows = {{"time", "exposed", "calls", "bytes a rank", "collective", "axes", "of", "such as"}};
  for (const CollectiveTotal& total : overview.collectives) {
    const std::string& example = index.graph().tensors[total.example].name;
    const bool is_named = index.input_of(total.example) != kNone || total.of == example;
    rows.push_back({format_time(total.time), format_time(total.exposed), std::to_string(total.calls),
                    format_bytes(total.bytes), std::string(to_string(total.move.kind)),
                    join(index.plan().mesh.names(total.move.axes), ","), total.of, is_named ? "" : example});
  }
  return section("costliest collectives", short_table(">>>><<<<", rows, "cheaper kinds"));
}

std::string peak_text(const PlanIndex& index, const Overview& overview) {
  if (overview.peak_tensor == kNone) return "";
  const Summary& summary = index.plan().summary;
  std::vector<std::string> kinds;
  for (size_t kind = 0; kind < summary.memory.size(); ++kind) {
    if (summary.memory[kind] > 0)
      kinds.push_back(spaced(kMemoryKindNames[kind]) + " " + format_bytes(summary.memory[kind]));
  }
  Rows rows = {{"bytes", "tensors", "kind", "of"}};
  for (const MemoryHolder& holder : overview.at_peak) {
    rows.push_back({format_bytes(holder.bytes), std::to_string(holder.tensors),
                    spaced(kMemoryKindNames[static_cast<size_t>(holder.kind)]), holder.of});
  }
  return section(fmt::format("memory at the peak, which comes at '{}'", index.label(overview.peak_tensor)),
                 join(kinds, " + ") + "\n" + short_table(">><<", rows, "smaller kinds"));
}

std::string heading_text(const PlanIndex& index, const Explanation& explanation) {
  const TensorId tensor = explanation.subject();
  std::string text = fmt::format("{}: {}", index.label(tensor), subject_title(index, tensor));
  if (const int node = index.graph().tensors[tensor].producer; node != kNone) {
    if (!index.module(tensor).empty()) text += " in " + index.module(tensor);
    if (index.phase(node) != Phase::forward) text += fmt::format(" ({})", phase_name(index.phase(node)));
  }
  text = io::printable(text) + "\n";
  if (const int others = count(explanation.alike) - 1; others > 0) {
    text += fmt::format("{} more like it {} planned the same way, up to '{}'\n", others,
                        others == 1 ? "is" : "are", io::printable(index.label(explanation.alike.back())));
  }
  return text;
}

std::string roles_text(const Mesh& mesh, const std::vector<AxisRole>& roles) {
  std::vector<std::string> parts;
  parts.reserve(roles.size());
  for (int axis = 0; axis < count(roles); ++axis)
    parts.push_back(fmt::format("{}: {}", mesh.axes()[axis].name, to_string(roles[axis])));
  return join(parts, ", ");
}

std::string choice_text(const PlanIndex& index, const Explanation& explanation) {
  const Plan& plan = index.plan();
  Rows rows = {{"", "tensor", "type", "placement", "on rank 0"}};
  for (const auto& [name, tensor, placement, is_result] : explanation.operands) {
    const Tensor& own = index.graph().tensors[tensor];
    rows.push_back({name, own.name, to_string(own.type), placement_words(plan, tensor, placement),
                    to_string(local_shape(own.type.shape, placement, plan.mesh))});
  }
  std::string heading = "choice (" + roles_text(plan.mesh, explanation.roles) + ")";
  if (explanation.kind == Explanation::Kind::op) {
    const Program::Command& command = index.program().commands[index.command_of(explanation.subject())];
    heading += ": compute " + format_time(command.compute);
    for (const Program::Collective& inside : command.collectives)
      heading += fmt::format(" + {} {}", to_string(inside.move, plan.mesh), format_time(inside.time));
  }
  return section(heading, format_table("<<<<<", rows));
}

std::string moves_text(const PlanIndex& index, const Explanation& explanation) {
  const Plan& plan = index.plan();
  Rows rows = {{"", "move", "axes", "tensor", "from", "to", "time", "exposed"}};
  for (const std::vector<int>* commands : {&explanation.moves_before, &explanation.moves_after}) {
    for (const int command : *commands) {
      const auto& [tensor, from, to, move] =
          *index.program().commands[command].as<Instruction::Redistribution>();
      const Program::Command& own = index.program().commands[command];
      rows.push_back({commands == &explanation.moves_before ? "before" : "after",
                      std::string(to_string(move.kind)), join(plan.mesh.names(move.axes), ","),
                      index.graph().tensors[tensor].name, placement_words(plan, tensor, from),
                      placement_words(plan, tensor, to), format_time(own.time()),
                      format_time(index.exposed(command) / own.runs(index.graph()))});
    }
  }
  return rows.size() == 1 ? "" : section("moves", short_table("<<<<<<>>", rows, "more"));
}

std::string readers_text(const PlanIndex& index, const Explanation& explanation) {
  Rows rows = {{"op", "operator", "module", "as"}};
  for (const int command : explanation.readers) {
    const Node& node = *index.computing_node(command);
    const auto reads_it = [&](int value) {
      return value != kNone && index.root(index.program().values[value].tensor) == explanation.subject();
    };
    const auto& [tensor, placement] =
        index.program().values[*std::ranges::find_if(index.program().commands[command].reads, reads_it)];
    const std::string view =
        tensor == explanation.subject() ? "" : fmt::format(" of its view '{}'", index.label(tensor));
    rows.push_back({index.label(node.outputs[0]), short_op_name(node.operation->name),
                    index.module(node.outputs[0]), placement_words(index.plan(), tensor, placement) + view});
  }
  return rows.size() == 1 ? "" : section("read by", short_table("<<<<", rows, "more"));
}

std::string signed_text(int64_t amount, std::string (*format)(int64_t)) {
  return amount == 0 ? "same" : (amount < 0 ? "-" : "+") + format(std::abs(amount));
}

std::string strategy_text(const PlanIndex& index, TensorId subject, const Strategy& strategy) {
  const int producer = index.graph().tensors[subject].producer;
  if (producer == kNone) return placement_words(index.plan(), subject, strategy.outputs[0]);
  return strategy_words(index.plan(), index.graph().nodes[producer], strategy);
}

std::string runners_up_text(const PlanIndex& index, const Explanation& explanation) {
  if (explanation.kind == Explanation::Kind::view) {
    return fmt::format("\nA view has no choice of its own: it shows '{}' as its readers need it.\n",
                       io::printable(index.label(index.root(explanation.subject()))));
  }
  if (!explanation.runners_up)
    return "\nno runners-up: the plan is not one that this dtplan's search offers\n";
  const RunnersUp& found = *explanation.runners_up;
  if (found.best.empty()) return "\nno runners-up: there is no other choice\n";
  Rows rows = {{"cost", "objective", "peak memory", "others that change", "placement", ""}};
  for (const RunnerUp& other : found.best) {
    const std::string remark = !other.fits             ? "over the memory limit"
                               : other.leaves_strategy ? "not " + index.plan().strategy
                                                       : "";
    rows.push_back({signed_text(other.extra_time, format_time),
                    format_time(index.plan().summary.objective + other.extra_time),
                    signed_text(other.extra_peak_bytes, format_bytes), std::to_string(other.others_changed),
                    strategy_text(index, explanation.subject(), other.strategy), remark});
  }
  return section(fmt::format("runners-up, of {}: {}", found.alternatives, runners_up_basis(found)),
                 format_table(">>>><<", rows));
}

std::string legality_text(const Legality& legality) {
  std::string legal;
  for (const std::string& line : legality.legal) legal += line + "\n";
  std::string illegal;
  for (const auto& [what, why] : legality.illegal)
    illegal += fmt::format("{}: {}\n", io::printable(what), io::printable(why));
  return (legal.empty() ? "" : section("legal along each axis", legal)) +
         (illegal.empty() ? "" : section("illegal", illegal));
}

std::string grid_text(const PlanIndex& index, const Explanation& explanation) {
  constexpr int kMaxLines = 4;
  const RankGrid grid = rank_grid(index.graph().tensors[explanation.subject()].type.shape,
                                  explanation.placement(), index.plan().mesh, kMaxLines);
  Rows rows = {{""}};
  for (const RankGrid::Line& column : grid.columns)
    rows[0].push_back((column.follows_gap ? "... " : "") + column.label);
  for (size_t row = 0; row < grid.rows.size(); ++row) {
    if (grid.rows[row].follows_gap) rows.push_back({"..."});
    std::vector<std::string>& cells = rows.emplace_back(1, grid.rows[row].label);
    for (size_t column = 0; column < grid.columns.size(); ++column) {
      cells.push_back(fmt::format("{}: {}", grid.rows[row].rank + grid.columns[column].rank,
                                  grid.slices[grid.cells[row][column]]));
    }
  }
  return section("rank: its slice", format_table(std::string(rows[0].size(), '<'), rows));
}

}  // namespace

std::string layout_text(std::string_view heading, const std::vector<LayoutPhrase>& layout) {
  constexpr size_t kWidth = 106;
  std::vector<std::string> lines;
  for (const LayoutPhrase& phrase : layout) {
    if (!lines.empty()) lines.back() += ";";
    if (lines.empty() || lines.back().size() + phrase.text.size() > kWidth) lines.emplace_back();
    lines.back() += (lines.back().empty() ? "" : " ") + io::printable(phrase.text);
  }
  return section(std::string(heading), join(lines, "\n") + "\n");
}

std::string overview_text(const PlanIndex& index, const Overview& overview) {
  const Plan& plan = index.plan();
  const std::string title =
      fmt::format("{} ({} x {}), strategy {}: step {}, peak {} a rank{}", to_string(plan.mesh),
                  plan.mesh.gpu_count(), plan.cluster.gpu.name, plan.strategy,
                  format_time(plan.summary.step_time), format_bytes(plan.summary.peak_memory_bytes),
                  plan.memory_limit ? " of " + format_bytes(*plan.memory_limit) : "");
  return io::printable(title) + "\n" + layout_text("layout", overview.layout) +
         (plan.mesh.has_pipeline() ? section("stages", stage_table(index.program(), INT32_MAX)) : "") +
         collectives_text(index, overview) + peak_text(index, overview);
}

std::string explanation_text(const PlanIndex& index, const Explanation& explanation) {
  const std::string heading = heading_text(index, explanation);
  if (explanation.kind == Explanation::Kind::unused)
    return heading + "No output needs it, so it is never made.\n";
  return heading + choice_text(index, explanation) + moves_text(index, explanation) +
         readers_text(index, explanation) + runners_up_text(index, explanation) +
         legality_text(explanation.legality) + grid_text(index, explanation);
}

std::string subjects_text(const PlanIndex& index, const std::vector<Explanation>& explanations) {
  Rows rows = {{"tensor", "count", "what", "placement", "roles", "compute", "communication"}};
  for (const Explanation& one : explanations) {
    const SubjectTime time = time_of(index, one.subject());
    rows.push_back(
        {index.label(one.subject()), std::to_string(one.alike.size()), subject_title(index, one.subject()),
         one.kind == Explanation::Kind::unused
             ? "unused"
             : placement_words(index.plan(), one.subject(), one.placement()),
         roles_text(index.plan().mesh, one.roles), format_time(time.compute), format_time(time.comm)});
  }
  return format_table("<><<<>>", rows);
}

std::string runners_up_basis(const RunnersUp& runners_up) {
  if (runners_up.is_whole_plan) return "the whole plan's objective, with everything else planned again";
  return fmt::format("the whole plan's objective, with the {} nearest ops and inputs planned again",
                     runners_up.replanned);
}

std::string subject_title(const PlanIndex& index, TensorId tensor) {
  constexpr std::array<std::string_view, 6> kKinds = {"input",    "parameter",       "buffer",
                                                      "constant", "optimizer state", "micro-batch index"};
  const Graph& graph = index.graph();
  const int input = index.input_of(tensor);
  return input == kNone ? graph.nodes[graph.tensors[tensor].producer].operation->name
                        : std::string(kKinds[static_cast<size_t>(graph.inputs[input].kind)]);
}

}  // namespace dtplan::app
