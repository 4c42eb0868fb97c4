#include "planner/compare/plan_diff.h"

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

#include "planner/base/text.h"
#include "planner/compare/graph_match.h"
#include "planner/compare/plan_words.h"

namespace dtplan {
namespace {

/// One thing that a plan decides, in words that compare across graphs and meshes, with its cost in a step.
struct PlanItem {
  Change::Subject subject;
  std::string what{}, name{}, module{}, placements{};
  TensorId tensor = kNone;
  Nanoseconds time = 0;
  int64_t comm_bytes = 0;
  int64_t memory_bytes = 0;
};

/// All but `moves` are parallel to the graph's lists. A view has no placements here: its readers decide them.
struct PlanItems {
  explicit PlanItems(const PlannedProgram& planned);

  std::vector<PlanItem> inputs, nodes, outputs, moves;
};

using Subject = Change::Subject;

/// By tensor: an input's path, or else the name.
std::vector<const std::string*> labels_of(const Graph& graph) {
  std::vector<const std::string*> labels;
  for (const Tensor& tensor : graph.tensors) labels.push_back(&tensor.name);
  for (const GraphInput& input : graph.inputs) labels[input.tensor] = &graph.label(input);
  return labels;
}

PlanItems::PlanItems(const PlannedProgram& planned) {
  const Plan& plan = planned.plan;
  const Graph& graph = plan.graph();
  const std::vector<const std::string*> labels = labels_of(graph);
  const auto item = [&](Subject subject, std::string what, TensorId tensor, std::string placements) {
    const int producer = graph.tensors[tensor].producer;
    return PlanItem{subject,
                    std::move(what),
                    *labels[tensor],
                    producer == kNone ? "" : graph.nodes[producer].module,
                    std::move(placements),
                    tensor};
  };
  const auto bytes = [&](TensorId tensor, const Placement& placement) {
    return local_bytes(graph.tensors[tensor].type, placement, plan.mesh);
  };

  for (int index = 0; index < count(graph.inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    inputs.push_back(item(Subject::input, input.kind == InputKind::parameter ? "parameter" : "input",
                          input.tensor, placement_words(plan, input.tensor, plan.inputs[index])));
    inputs.back().memory_bytes = bytes(input.tensor, plan.inputs[index]);
  }
  for (const Node& node : graph.nodes) {
    nodes.push_back(node.outputs.empty() ? PlanItem{Subject::op, node.operation->name}
                                         : item(Subject::op, node.operation->name, node.outputs[0], ""));
  }
  for (int index = 0; index < count(graph.outputs); ++index) {
    const GraphOutput& output = graph.outputs[index];
    // A gradient follows its parameter, whose line says it all.
    const bool is_own = output.placed_like() == kNone;
    outputs.push_back(item(Subject::output, "output", output.tensor,
                           is_own ? placement_words(plan, output.tensor, plan.outputs[index]) : ""));
    outputs.back().name = output.name;
  }

  for (size_t index = 0; index < plan.instructions.size(); ++index) {
    const Instruction& instruction = plan.instructions[index];
    PlanItem* priced = nullptr;
    if (const auto* op = instruction.as<Instruction::Op>(); op != nullptr && !op->is_view) {
      const Node& node = graph.nodes[op->node];
      priced = &nodes[op->node];
      priced->placements = strategy_words(plan, node, op->strategy);
      for (const Program::Collective& inner : planned.program.commands[index].collectives)
        priced->placements += " with " + to_string(inner.move, plan.mesh);
      for (int result = 0; result < count(node.outputs); ++result)
        priced->memory_bytes += bytes(node.outputs[result], op->strategy.outputs[result]);
    } else if (const auto* step = instruction.as<Instruction::Redistribution>()) {
      if (!step->move.is_collective() && instruction.time == 0) continue;
      priced = &moves.emplace_back(item(
          Subject::move,
          fmt::format("{} over {}", step->move.is_collective() ? to_string(step->move.kind) : "local move",
                      join(plan.mesh.names(step->move.axes), ",")),
          step->tensor,
          placement_words(plan, step->tensor, step->from) + " -> " +
              placement_words(plan, step->tensor, step->to)));
      priced->memory_bytes = bytes(step->tensor, step->to);
    } else {
      continue;
    }
    const int runs = planned.program.commands[index].runs(graph);
    priced->time = checked_add(priced->time, checked_mul(instruction.time, runs));
    priced->comm_bytes = checked_add(priced->comm_bytes, checked_mul(instruction.comm_bytes, runs));
  }
}

using Kind = Change::Kind;

PlanDiff::GraphEdits edits_between(const Model& before, const Model& after, const GraphMatch& match) {
  PlanDiff::GraphEdits edits{!match.is_same, static_cast<int>(std::ranges::count(match.nodes.to_old, kNone)),
                             static_cast<int>(std::ranges::count(match.nodes.to_new, kNone))};
  const auto pin = [](const auto& pins, int key) {
    return pins.contains(key) ? pins.at(key) : PlacementText();
  };
  for (TensorId tensor = 0; tensor < count(before.graph.tensors); ++tensor) {
    const TensorId partner = match.tensors.to_new[tensor];
    if (partner == kNone) continue;
    edits.retyped_tensors += before.graph.tensors[tensor].type != after.graph.tensors[partner].type ? 1 : 0;
    edits.changed_pins += pin(before.tensor_pins, tensor) != pin(after.tensor_pins, partner) ? 1 : 0;
  }
  for (int output = 0; output < count(before.graph.outputs); ++output) {
    const int partner = match.outputs.to_new[output];
    if (partner != kNone && pin(before.output_pins, output) != pin(after.output_pins, partner))
      ++edits.changed_pins;
  }
  return edits;
}

PlanDiff::Side side_of(const Plan& plan) {
  return {plan.summary,      plan.summary,  plan.mesh,     plan.cluster,
          plan.memory_limit, plan.strategy, plan.recipe(), plan.fits_gpu};
}

bool is_stale(const PlanDiff::Side& side) {
  Summary recorded = side.summary;
  recorded.lower_bound = side.priced_now.lower_bound;
  recorded.step_floor = side.priced_now.step_floor;
  return recorded != side.priced_now;
}

/// The tensor with a partner that `tensor` comes from by way of views and of ops that only one graph has.
TensorId anchor_of(TensorId tensor, const Graph& graph, const std::vector<int>& partners) {
  for (int producer = graph.tensors[tensor].producer; producer != kNone;
       producer = graph.tensors[tensor].producer) {
    const Node& node = graph.nodes[producer];
    if (node.inputs.empty() || (partners[tensor] != kNone && !node.body().is_view())) break;
    tensor = node.inputs[0];
  }
  return tensor;
}

class ChangeFinder {
 public:
  ChangeFinder(const PlannedProgram& before, const PlannedProgram& after, const GraphMatch& match)
      : olds_(before),
        news_(after),
        old_graph_(before.plan.graph()),
        graph_(after.plan.graph()),
        match_(match) {}

  std::vector<Change> run() {
    for (int node = 0; node < count(graph_.nodes); ++node) {
      if (match_.nodes.to_old[node] != kNone) note_edits(match_.nodes.to_old[node], node);
    }
    compare(olds_.inputs, news_.inputs, match_.inputs);
    compare(olds_.nodes, news_.nodes, match_.nodes);
    compare(olds_.moves, news_.moves, pair_moves());
    compare(olds_.outputs, news_.outputs, match_.outputs);
    return std::move(changes_);
  }

 private:
  void note(int old_node, int node, const std::string& before, const std::string& after) {
    const auto append = [](std::string& text, const std::string& more) {
      if (!more.empty()) text += (text.empty() ? "" : "; ") + more;
    };
    append(olds_.nodes[old_node].placements, before);
    append(news_.nodes[node].placements, after);
  }

  /// Adds to an op's words whatever an edit changed in it, but for what follows from other edits.
  void note_edits(int old_node, int node) {
    const Node& was = old_graph_.nodes[old_node];
    const Node& is = graph_.nodes[node];
    if (was.operation->is_fallback() != is.operation->is_fallback())
      note(old_node, node, was.operation->is_fallback() ? "fallback" : "",
           is.operation->is_fallback() ? "fallback" : "");
    for (size_t slot = 0; slot < std::min(was.inputs.size(), is.inputs.size()); ++slot) {
      if (!is.body().reads[slot]) continue;
      const TensorId partner = match_.tensors.to_new[was.inputs[slot]];
      if (partner != kNone && match_.tensors.to_old[is.inputs[slot]] != kNone && partner != is.inputs[slot]) {
        note(old_node, node, "reads " + graph_.tensors[partner].name,
             "reads " + graph_.tensors[is.inputs[slot]].name);
      }
    }
    for (const Argument& argument : is.operation->arguments) {
      const auto old_one = std::ranges::find(was.operation->arguments, argument.name, &Argument::name);
      // Lists hold sizes, which change in every view when an input's do.
      if (old_one == was.operation->arguments.end() || argument.value.as<Attribute::List>() != nullptr)
        continue;
      if (to_string(old_one->value) != to_string(argument.value)) {
        note(old_node, node, argument.name + "=" + to_string(old_one->value),
             argument.name + "=" + to_string(argument.value));
      }
    }
  }

  /// Like moves of partners pair first. Then so do those that only shifted past a view or an edit.
  Pairing pair_moves() const {
    Pairing pairing(olds_.moves.size(), news_.moves.size());
    for (const bool is_strict : {true, false}) {
      std::map<std::pair<TensorId, std::string>, std::deque<int>> waiting;
      const auto words = [&](const PlanItem& move) {
        return is_strict ? move.what + move.placements : move.what;
      };
      for (int index = 0; index < count(olds_.moves); ++index) {
        const PlanItem& move = olds_.moves[index];
        const TensorId partner =
            match_.tensors
                .to_new[is_strict ? move.tensor : anchor_of(move.tensor, old_graph_, match_.tensors.to_new)];
        if (pairing.to_new[index] == kNone && partner != kNone)
          waiting[{partner, words(move)}].push_back(index);
      }
      for (int index = 0; index < count(news_.moves); ++index) {
        const PlanItem& move = news_.moves[index];
        if (pairing.to_old[index] != kNone) continue;
        std::deque<int>& like = waiting[{
            is_strict ? move.tensor : anchor_of(move.tensor, graph_, match_.tensors.to_old), words(move)}];
        if (like.empty()) continue;
        pairing.pair(like.front(), index);
        like.pop_front();
      }
    }
    return pairing;
  }

  static bool is_fallback(const PlanItem* item, const Graph& graph) {
    return item != nullptr && item->subject == Change::Subject::op && item->memory_bytes > 0 &&
           graph.nodes[graph.tensors[item->tensor].producer].operation->is_fallback();
  }

  void add(const PlanItem* before, const PlanItem* after) {
    const PlanItem& named = after != nullptr ? *after : *before;
    const PlanItem nothing{named.subject};
    const PlanItem& was = before != nullptr ? *before : nothing;
    const PlanItem& is = after != nullptr ? *after : nothing;
    Change change{Kind::changed,
                  named.subject,
                  named.what,
                  named.name,
                  named.module,
                  was.placements,
                  is.placements,
                  checked_add(is.time, -was.time),
                  checked_add(is.comm_bytes, -was.comm_bytes),
                  is.memory_bytes - was.memory_bytes,
                  is_fallback(after, graph_) && !is_fallback(before, old_graph_)};
    if (before == nullptr || after == nullptr) {
      change.kind = before == nullptr ? Kind::added : Kind::removed;
    } else if (named.subject == Change::Subject::input &&
               old_graph_.tensors[was.tensor].type != graph_.tensors[is.tensor].type) {
      change.before += "; " + to_string(old_graph_.tensors[was.tensor].type);
      change.after += "; " + to_string(graph_.tensors[is.tensor].type);
    } else if (change.before == change.after) {
      if (change.time == 0 && change.comm_bytes == 0 && change.memory_bytes == 0) return;
      change.kind = Kind::repriced;
    }
    changes_.push_back(std::move(change));
  }

  void compare(const std::vector<PlanItem>& olds, const std::vector<PlanItem>& news, const Pairing& pairing) {
    for (size_t index = 0; index < olds.size(); ++index) {
      if (pairing.to_new[index] == kNone) add(&olds[index], nullptr);
    }
    for (size_t index = 0; index < news.size(); ++index)
      add(pairing.to_old[index] == kNone ? nullptr : &olds[pairing.to_old[index]], &news[index]);
  }

  PlanItems olds_, news_;
  const Graph& old_graph_;
  const Graph& graph_;
  const GraphMatch& match_;
  std::vector<Change> changes_;
};

}  // namespace

int64_t Change::amount(Metric metric) const {
  return metric == Metric::time ? time : metric == Metric::comm_bytes ? comm_bytes : memory_bytes;
}

void PlanDiff::rank_by(Metric metric) {
  ranked_by = metric;
  std::ranges::stable_sort(changes, [this](const Change& a, const Change& b) { return is_larger(a, b); });
}

bool PlanDiff::is_larger(const Change& a, const Change& b) const {
  const auto size = [this](const Change& change) {
    return std::array{std::abs(change.amount(ranked_by)), std::abs(change.time), std::abs(change.comm_bytes),
                      std::abs(change.memory_bytes)};
  };
  return size(a) > size(b);
}

PlanDiff diff_totals(const Plan& before, const Plan& after) {
  const Model& old_model = before.source_model();
  return {side_of(before), side_of(after),
          edits_between(old_model, after.source_model(), match_graphs(old_model, after.source_model()))};
}

PlanDiff diff_plans(const PlannedProgram& before, const PlannedProgram& after) {
  PlanDiff diff = diff_totals(before.plan, after.plan);
  diff.before.priced_now = before.program.summary;
  diff.after.priced_now = after.program.summary;
  diff.changes = ChangeFinder(before, after, match_graphs(before.plan.model(), after.plan.model())).run();
  diff.rank_by(Metric::time);
  // Two plans that are both older than this build may still share a cost model.
  const bool has_same_question = !diff.graph.any && diff.before.cluster == diff.after.cluster &&
                                 diff.before.mesh == diff.after.mesh &&
                                 diff.before.recipe == diff.after.recipe;
  const auto is_op_repriced = [](const Change& change) {
    return change.kind == Kind::repriced && change.subject == Change::Subject::op;
  };
  diff.cost_model_moved =
      is_stale(diff.before) != is_stale(diff.after) ||
      (is_stale(diff.before) && has_same_question && std::ranges::any_of(diff.changes, is_op_repriced));
  return diff;
}

}  // namespace dtplan
