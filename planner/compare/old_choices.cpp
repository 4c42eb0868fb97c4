#include "planner/compare/old_choices.h"

#include <algorithm>

#include "planner/compare/carrier.h"
#include "planner/compare/graph_match.h"

namespace dtplan {
namespace {

class ChoiceFinder {
 public:
  ChoiceFinder(const Formulation& formulation, const PlannedProgram& old)
      : formulation_(formulation),
        space_(formulation.space()),
        graph_(space_.graph()),
        old_(old.plan),
        match_(match_graphs(old.plan.graph(), graph_)),
        carrier_(old.plan, graph_, space_.mesh()),
        program_(old.program),
        op_steps_(old_.graph().nodes.size(), kNone),
        output_steps_(old_.graph().outputs.size(), kNone),
        sources_(program_.values.size(), kNone) {
    for (int index = 0; index < count(old_.instructions); ++index) {
      const Program::Command& command = program_.commands[index];
      if (const auto* output = command.as<Instruction::Output>()) output_steps_[output->index] = index;
      if (const auto* op = command.as<Instruction::Op>()) op_steps_[op->node] = index;
      if (command.computes()) continue;
      for (const int value : command.writes) sources_[value] = std::ranges::max(command.reads);
    }
  }

  Shortlists run() {
    Shortlists lists(formulation_.nodes().size());
    const std::vector<int> shared = shared_values();
    for (int node = 0; node < count(lists); ++node) {
      const Formulation::ChoiceNode& own = formulation_.nodes()[node];
      if (own.op != kNone) lists[node] = for_op(own.op);
      if (own.held != kNone) lists[node] = for_holder(own.held, shared[node]);
    }
    for (int input = 0; input < count(graph_.inputs); ++input) {
      const int partner = match_.inputs.to_old[input];
      const Formulation::Port& port = formulation_.input_port(input);
      if (partner == kNone) continue;
      lists[port.node] = agreeing({{old_.graph().inputs[partner].tensor, &old_.inputs[partner],
                                    graph_.inputs[input].tensor, &formulation_.states(port)}});
    }
    for (int output = 0; output < count(graph_.outputs); ++output) {
      const int partner = match_.outputs.to_old[output];
      const Formulation::Port& port = formulation_.output_port(output);
      if (partner == kNone || graph_.outputs[output].placed_like() != kNone) continue;
      lists[port.node] = agreeing({{old_.graph().outputs[partner].tensor, &old_.outputs[partner],
                                    graph_.outputs[output].tensor, &formulation_.states(port)}});
    }
    return lists;
  }

 private:
  /// A tensor that a node places, and where the old plan had its partner.
  struct Wish {
    TensorId old_tensor;
    const Placement* placement;
    TensorId tensor;
    const std::vector<int>* places;  ///< By the node's state: an index into the tensor's routes.
  };

  std::vector<int> agreeing(const std::vector<Wish>& wishes) const {
    std::vector<int> alike = solver::indices(wishes.empty() ? 0 : wishes[0].places->size());
    for (const Wish& wish : wishes) {
      const RouteTable& routes = space_.routes(wish.tensor);
      std::erase_if(alike, [&](int state) {
        return !carrier_.resembles(*wish.placement, routes.placement((*wish.places)[state]));
      });
    }
    std::vector<int> same = alike;
    for (const Wish& wish : wishes) {
      // With other sizes, a split that was of a whole dim by luck may now have to be of a part.
      const bool is_resized =
          old_.graph().tensors[wish.old_tensor].type.shape != graph_.tensors[wish.tensor].type.shape;
      if (is_resized || old_.mesh != space_.mesh()) return alike;
      const int place = space_.routes(wish.tensor).find(*wish.placement);
      std::erase_if(same, [&](int state) { return (*wish.places)[state] != place; });
    }
    return same.empty() ? alike : same;
  }

  std::vector<int> for_op(int op) {
    const int partner = match_.nodes.to_old[op];
    if (partner == kNone || op_steps_[partner] == kNone) return {};
    const Node& was = old_.graph().nodes[partner];
    const Node& is = graph_.nodes[op];
    if (was.inputs.size() != is.inputs.size() || was.outputs.size() != is.outputs.size()) return {};
    const Strategy& strategy = old_.instructions[op_steps_[partner]].as<Instruction::Op>()->strategy;
    const std::array<uint64_t, 4> key = {static_cast<uint64_t>(space_.strategies_id(op)),
                                         std::bit_cast<uintptr_t>(was.operation.get()),
                                         Hash{}(strategy.inputs), Hash{}(strategy.outputs)};
    return memoized(known_, key, [&] {
      const std::vector<std::vector<int>>& places = space_.strategies(op).placements;
      std::vector<Wish> wishes;
      for (size_t slot = 0; slot < is.inputs.size(); ++slot) {
        if (!places[slot].empty())
          wishes.push_back({was.inputs[slot], &strategy.inputs[slot], is.inputs[slot], &places[slot]});
      }
      for (size_t result = 0; result < is.outputs.size(); ++result) {
        wishes.push_back({was.outputs[result], &strategy.outputs[result], is.outputs[result],
                          &places[is.inputs.size() + result]});
      }
      return agreeing(wishes);
    });
  }

  /// The latest of the old values that both come from by moves and views. kNone counts for nothing.
  int common_source(int a, int b) const {
    if (a == kNone || b == kNone) return std::max(a, b);
    while (a != b && sources_[std::max(a, b)] != kNone) {
      int& later = a > b ? a : b;
      later = sources_[later];
    }
    return std::min(a, b);
  }

  /// The old value that the partner of the transfer's reader read, or kNone.
  int value_read(const Formulation::Transfer& transfer) const {
    const auto [op, output] = space_.op_order().jobs()[transfer.job];
    const int partner = op == kNone ? match_.outputs.to_old[output] : match_.nodes.to_old[op];
    const int step = partner == kNone ? kNone : (op == kNone ? output_steps_ : op_steps_)[partner];
    if (step == kNone) return kNone;
    const std::vector<int>& reads = program_.commands[step].reads;
    if (op == kNone) return reads[0];
    int value = kNone;
    for (size_t slot = 0; slot < std::min(reads.size(), graph_.nodes[op].inputs.size()); ++slot) {
      if (graph_.nodes[op].inputs[slot] == transfer.tensor) value = common_source(value, reads[slot]);
    }
    return value;
  }

  /// By holder: the old value that served all of its readers. That tells a weight which was gathered once
  /// from one which was gathered for each.
  std::vector<int> shared_values() const {
    std::vector<int> shared(formulation_.nodes().size(), kNone);
    const std::vector<Formulation::Transfer>& transfers = formulation_.transfers();
    for (auto transfer = transfers.rbegin(); transfer != transfers.rend(); ++transfer) {
      const int target = transfer->target.node;
      const int value = formulation_.nodes()[target].held != kNone ? shared[target] : value_read(*transfer);
      shared[transfer->source.node] = common_source(shared[transfer->source.node], value);
    }
    return shared;
  }

  std::vector<int> for_holder(TensorId root, int value) const {
    const TensorId partner = match_.tensors.to_old[root];
    while (value != kNone && program_.values[value].tensor != partner) value = sources_[value];
    if (value == kNone) return {};
    const std::vector<int> all = solver::indices(space_.routes(root).size());
    return agreeing({{partner, &program_.values[value].placement, root, &all}});
  }

  const Formulation& formulation_;
  const SearchSpace& space_;
  const Graph& graph_;
  const Plan& old_;
  GraphMatch match_;
  Carrier carrier_;
  const Program& program_;
  std::vector<int> op_steps_, output_steps_;  ///< The old plan's instruction for each.
  std::vector<int> sources_;                  ///< By old value: the one that it was moved or viewed from.
  HashMap<std::array<uint64_t, 4>, std::vector<int>> known_;
};

}  // namespace

Shortlists old_choices(const Formulation& formulation, const PlannedProgram& old) {
  return ChoiceFinder(formulation, old).run();
}

}  // namespace dtplan
