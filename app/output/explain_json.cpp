
#include "app/output/diff_results.h"
#include "app/output/explain_results.h"
#include "planner/explain/rank_grid.h"
#include "planner/explain/stage_summary.h"
#include "planner/io/plans/plan_json.h"

namespace dtplan::app {
namespace {

template <class Items, class Convert>
io::Json list_of(const Items& items, Convert&& convert) {
  io::Json list = io::Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

io::Json move_json(const PlanIndex& index, int command) {
  const Plan& plan = index.plan();
  const auto& [tensor, from, to, move] = *index.program().commands[command].as<Instruction::Redistribution>();
  const Program::Command& own = index.program().commands[command];
  return {{"move", to_string(move.kind)},
          {"axes", plan.mesh.names(move.axes)},
          {"tensor", index.label(tensor)},
          {"from", plan.text(tensor, from)},
          {"to", plan.text(tensor, to)},
          {"time_us", to_microseconds(own.time())},
          {"exposed_us", to_microseconds(index.exposed(command) / own.runs(index.graph()))},
          {"comm_bytes", own.comm_bytes(plan.mesh)}};
}

io::Json runner_up_json(const PlanIndex& index, TensorId subject, const RunnerUp& other) {
  const int producer = index.graph().tensors[subject].producer;
  io::Json inputs = io::Json::array();
  io::Json outputs = io::Json::array();
  if (producer == kNone) {
    outputs.push_back(index.plan().text(subject, other.strategy.outputs[0]));
  } else {
    const Node& node = index.graph().nodes[producer];
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      if (node.body().reads[slot])
        inputs.push_back(index.plan().text(node.inputs[slot], other.strategy.inputs[slot]));
    }
    for (int result = 0; result < count(node.outputs); ++result)
      outputs.push_back(index.plan().text(node.outputs[result], other.strategy.outputs[result]));
  }
  return {{"inputs", inputs},
          {"outputs", outputs},
          {"objective_us", to_microseconds(index.plan().summary.objective + other.extra_time)},
          {"extra_us", to_microseconds(other.extra_time)},
          {"extra_peak_bytes", other.extra_peak_bytes},
          {"fits", other.fits},
          {"leaves_strategy", other.leaves_strategy},
          {"others_changed", other.others_changed}};
}

io::Json grid_json(const PlanIndex& index, const Explanation& explanation) {
  constexpr int kMaxLines = 8;
  const RankGrid grid = rank_grid(index.graph().tensors[explanation.subject()].type.shape,
                                  explanation.placement(), index.plan().mesh, kMaxLines);
  const auto line = [](const RankGrid::Line& own) {
    return io::Json{{"rank", own.rank}, {"label", own.label}, {"follows_gap", own.follows_gap}};
  };
  return {{"rows", list_of(grid.rows, line)},
          {"columns", list_of(grid.columns, line)},
          {"slices", grid.slices},
          {"cells", grid.cells}};
}

io::Json layout_json(const std::vector<LayoutPhrase>& layout) {
  return list_of(layout, [](const LayoutPhrase& phrase) {
    return io::Json{{"text", phrase.text},
                    {"role", phrase.role ? io::Json(to_string(*phrase.role)) : io::Json()}};
  });
}

}  // namespace

io::Json overview_json(const PlanIndex& index, const Overview& overview) {
  const auto collective = [&](const CollectiveTotal& total) {
    return io::Json{{"collective", to_string(total.move.kind)},
                    {"axes", index.plan().mesh.names(total.move.axes)},
                    {"of", total.of},
                    {"example", index.label(total.example)},
                    {"calls", total.calls},
                    {"comm_bytes", total.bytes},
                    {"time_us", to_microseconds(total.time)},
                    {"exposed_us", to_microseconds(total.exposed)}};
  };
  const auto holder = [&](const MemoryHolder& own) {
    return io::Json{{"kind", kMemoryKindNames[static_cast<size_t>(own.kind)]},
                    {"of", own.of},
                    {"example", index.label(own.example)},
                    {"tensors", own.tensors},
                    {"bytes", own.bytes}};
  };
  const auto stage = [](const StageSummary& own) {
    return io::Json{{"rank", own.rank},
                    {"weights", own.modules},
                    {"weight_bytes", own.weight_bytes},
                    {"recompute", to_string(own.recompute)},
                    {"forward_us", to_microseconds(own.forward)},
                    {"backward_us", to_microseconds(own.backward)},
                    {"in_flight", own.in_flight},
                    {"peak_memory_bytes", own.peak_bytes},
                    {"waiting_us", to_microseconds(own.waiting)}};
  };
  return {
      {"layout", layout_json(overview.layout)},
      {"stages", list_of(summarise_stages(index.program()), stage)},
      {"summary", io::to_json(index.plan().summary)},
      {"collectives", list_of(overview.collectives, collective)},
      {"peak_at", overview.peak_tensor == kNone ? io::Json() : io::Json(index.label(overview.peak_tensor))},
      {"memory_at_peak", list_of(overview.at_peak, holder)}};
}

io::Json explanation_json(const PlanIndex& index, const Explanation& explanation) {
  constexpr std::array<std::string_view, 4> kKinds = {"input", "op", "view", "unused"};
  const Plan& plan = index.plan();
  const TensorId subject = explanation.subject();
  const auto label = [&](TensorId tensor) { return index.label(tensor); };
  io::Json json = {{"name", label(subject)},
                   {"kind", kKinds[static_cast<size_t>(explanation.kind)]},
                   {"what", subject_title(index, subject)},
                   {"module", index.module(subject)},
                   {"alike", list_of(explanation.alike, label)}};
  if (explanation.kind == Explanation::Kind::unused) return json;
  if (const int command = index.command_of(subject); command != kNone) {
    const Program::Command& own = index.program().commands[command];
    json["phase"] = phase_name(index.phase(index.graph().tensors[subject].producer));
    json["compute_us"] = to_microseconds(own.compute);
    json["collectives_inside"] = list_of(own.collectives, [&](const Program::Collective& inside) {
      return io::Json{{"move", to_string(inside.move.kind)},
                      {"axes", plan.mesh.names(inside.move.axes)},
                      {"time_us", to_microseconds(inside.time)}};
    });
  }
  if (explanation.kind == Explanation::Kind::view) json["view_of"] = label(index.root(subject));
  json["placement"] = plan.text(subject, explanation.placement());
  json["roles"] = list_of(explanation.roles, [](AxisRole role) { return to_string(role); });
  json["operands"] = list_of(explanation.operands, [&](const Explanation::Operand& operand) {
    const TensorType& type = index.graph().tensors[operand.tensor].type;
    return io::Json{{"argument", operand.name},
                    {"tensor", label(operand.tensor)},
                    {"is_result", operand.is_result},
                    {"shape", type.shape},
                    {"dtype", to_string(type.dtype)},
                    {"placement", plan.text(operand.tensor, operand.placement)},
                    {"local_shape", local_shape(type.shape, operand.placement, plan.mesh)}};
  });
  const auto move = [&](int command) { return move_json(index, command); };
  json["moves_before"] = list_of(explanation.moves_before, move);
  json["moves_after"] = list_of(explanation.moves_after, move);
  json["readers"] =
      list_of(explanation.readers, [&](int command) { return label(index.tensor_of(command)); });
  if (const std::optional<RunnersUp>& found = explanation.runners_up) {
    json["alternatives"] = found->alternatives;
    json["runners_up_basis"] = runners_up_basis(*found);
    json["runners_up"] =
        list_of(found->best, [&](const RunnerUp& other) { return runner_up_json(index, subject, other); });
  }
  json["legal"] = explanation.legality.legal;
  json["illegal"] = list_of(explanation.legality.illegal, [](const Legality::Ban& ban) {
    return io::Json{{"what", ban.what}, {"why", ban.why}};
  });
  json["grid"] = grid_json(index, explanation);
  return json;
}

std::string explain_json(const AxisRoles& roles, const std::vector<Explanation>* explanations,
                         const PlanDiff* what_if) {
  io::Json json = overview_json(roles.index(), overview_of(roles));
  if (explanations != nullptr)
    json["subjects"] =
        list_of(*explanations, [&](const auto& one) { return explanation_json(roles.index(), one); });
  if (what_if != nullptr) json["what_if"] = io::parse_json(diff_json(*what_if));
  return io::compact(json) + "\n";
}

}  // namespace dtplan::app
