#include "planner/plan/formulation.h"

#include <numeric>

#include "planner/plan/explicit_moves.h"

namespace dtplan {
namespace {

using solver::Table;
using solver::Term;

template <class Keeps>
std::vector<int> states_where(const RouteTable& routes, Keeps&& keeps) {
  std::vector<int> states;
  for (int state = 0; state < routes.size(); ++state) {
    if (keeps(routes.placement(state))) states.push_back(state);
  }
  return states;
}

/// Where the uses fall into an early and a late group, as in a forward and a backward pass; 0 if they don't.
size_t first_late_use(std::span<const Schedule::Use> uses) {
  constexpr int kLeastGap = 8;
  for (size_t use = 1; use < uses.size(); ++use) {
    const int gap = uses[use].stage - uses[use - 1].stage;
    if (gap >= kLeastGap && 2 * gap > uses.back().stage - uses.front().stage) return use;
  }
  return 0;
}

}  // namespace

Formulation::Formulation(SearchSpace& space, bool is_explicit)
    : space_(space),
      is_explicit_(is_explicit),
      access_of_tensor_(space.graph().tensors.size(), kNone),
      input_ports_(space.graph().inputs.size()),
      input_holders_(input_ports_.size()),
      output_ports_(space.graph().outputs.size()),
      stage_nodes_(space.schedule().stages().size(), kNone),
      transfers_(stage_nodes_.size()) {
  const Graph& graph = space.graph();
  const std::vector<Schedule::Stage>& stages = space.schedule().stages();
  problem_.moments = count(stages) + 1;  // The last is after the step, with every output handed over.
  for (int input = 0; input < count(graph.inputs); ++input) add_input_node(input);
  for (int stage = 0; stage < count(stages); ++stage) add_stage_node(stage);
  for (int input = 0; input < count(graph.inputs); ++input) connect_input(input);
  for (int stage = 0; stage < count(stages); ++stage) {
    if (stages[stage].node == kNone) continue;
    const Node& node = graph.nodes[stages[stage].node];
    for (int result = 0; result < count(node.outputs); ++result) {
      connect_result(node.outputs[result], stage, operand_port(stage, count(node.inputs) + result));
    }
  }
}

Formulation::Port Formulation::port(int node, const std::vector<int>& states) {
  return {node, memoized(list_ids_, states, [&] {
            lists_.push_back(states);
            return count(lists_) - 1;
          })};
}

Formulation::Port Formulation::new_port(const std::vector<int>& states) {
  return port(problem_.add_node(count(states)), states);
}

Formulation::Port Formulation::operand_port(int stage, int operand) {
  return port(stage_nodes_[stage],
              space_.strategies(space_.schedule().stages()[stage].node).placements[operand]);
}

Formulation::Port Formulation::new_holder(TensorId root) {
  std::vector<int> states(space_.routes(root).size());
  std::iota(states.begin(), states.end(), 0);
  return new_port(states);
}

void Formulation::add_input_node(int input) {
  const Graph& graph = space_.graph();
  const TensorId tensor = graph.inputs[input].tensor;
  const RouteTable& routes = space_.routes(tensor);
  if (const auto pin = space_.pins().tensors.find(tensor); pin != space_.pins().tensors.end()) {
    input_ports_[input] = new_port({routes.find(pin->second)});
    return;
  }
  std::vector<const RouteTable*> gradients;
  for (const GraphOutput& output : graph.outputs) {
    if (output.placed_like() == input) gradients.push_back(&space_.routes(output.tensor));
  }
  input_ports_[input] = new_port(states_where(routes, [&](const Placement& placement) {
    return may_arrive_in(placement, graph.inputs[input].kind, graph.tensors[tensor].type.shape,
                         space_.mesh()) &&
           std::ranges::all_of(gradients,
                               [&](const RouteTable* gradient) { return gradient->find(placement) >= 0; });
  }));
}

void Formulation::add_output_node(int output) {
  const Graph& graph = space_.graph();
  const TensorId tensor = graph.outputs[output].tensor;
  const int like = graph.outputs[output].placed_like();
  const RouteTable& routes = space_.routes(tensor);
  if (const auto pin = space_.pins().outputs.find(output); pin != space_.pins().outputs.end()) {
    output_ports_[output] = new_port({routes.find(pin->second)});
  } else if (like != kNone) {
    // The parameter's own node chooses for its gradient too.
    const RouteTable& parameter = space_.routes(graph.inputs[like].tensor);
    std::vector<int> same = states(input_ports_[like]);
    for (int& state : same) state = routes.find(parameter.placement(state));
    output_ports_[output] = port(input_ports_[like].node, same);
  } else {
    const Shape& shape = graph.tensors[tensor].type.shape;
    output_ports_[output] = new_port(states_where(routes, [&](const Placement& placement) {
      return is_explicit_ || may_end_in(placement, shape, space_.mesh());
    }));
  }
}

void Formulation::add_stage_node(int stage) {
  const auto [node, output] = space_.schedule().stages()[stage];
  if (node == kNone) {
    add_output_node(output);
    add_own_usage(output_ports_[output], space_.graph().outputs[output].tensor, stage + 1, problem_.moments);
    return;
  }
  const StrategySet& strategies = space_.strategies(node);
  stage_nodes_[stage] = problem_.add_node(strategies.size());
  const int table =
      memoized(table_ids_, {static_cast<int>(Measure::time), space_.strategies_id(node), kNone, kNone}, [&] {
        return problem_.add_table(Table::filled(1, strategies.size(), [&](int, int index) {
          return static_cast<double>(strategies.times[index]) +
                 (is_explicit_ && strategies.communicates[index] ? 2 * kUnaskedCollective : 0);
        }));
      });
  problem_.costs.push_back({Term::kUnary, stage_nodes_[stage], table});
}

void Formulation::connect_input(int input) {
  const TensorId root = space_.graph().inputs[input].tensor;
  const Uses uses = space_.schedule().uses(root);
  // An input that nothing reads takes no memory: an export lists a tied weight once for each of its names.
  if (uses.empty()) return;
  add_own_usage(input_ports_[input], root, 0, problem_.moments);
  if (uses.size() > 1) input_holders_[input] = add_side_holder(input_ports_[input], root, uses);
  serve(uses.size() > 1 ? input_holders_[input] : input_ports_[input], uses);
}

void Formulation::connect_result(TensorId root, int stage, Port origin) {
  Uses uses = space_.schedule().uses(root);
  Port owner = origin;
  int owned_since = stage;
  // Moves the tensor into `next`'s placement for the first of the remaining uses, and frees the old buffer.
  const auto hand_over = [&](Port next) {
    add_transfer(owner, next, root, uses.front().stage);
    add_own_usage(owner, root, owned_since, uses.front().stage + 1);
    owner = next;
    owned_since = uses.front().stage + 1;
  };
  const auto pin = space_.pins().tensors.find(root);
  if (pin != space_.pins().tensors.end() && !uses.empty()) {
    hand_over(new_port({space_.routes(root).find(pin->second)}));
  } else if (uses.size() > 1) {
    hand_over(new_holder(root));
  }
  // Early and late readers each get a holder, so that a tensor can be gathered for both yet kept small
  // between.
  if (const size_t late = first_late_use(uses); late > 0) {
    const Uses early = uses.first(late);
    serve(late > 1 ? add_side_holder(owner, root, early) : owner, early);
    uses = uses.subspan(late);
    if (uses.size() > 1) hand_over(new_holder(root));
  }
  serve(owner, uses);
  add_own_usage(owner, root, owned_since, (uses.empty() ? stage : uses.back().stage) + 1);
}

Formulation::Port Formulation::add_side_holder(Port source, TensorId root, Uses uses) {
  const Port holder = new_holder(root);
  add_transfer(source, holder, root, uses.front().stage);
  add_usage(pair_term(Measure::copy_bytes, source, holder, root), uses.front().stage + 1,
            uses.back().stage + 1);
  return holder;
}

void Formulation::serve(Port holder, Uses uses) {
  for (const Schedule::Use& use : uses) {
    const Port target = use.slot == kNone ? output_ports_[space_.schedule().stages()[use.stage].output]
                                          : operand_port(use.stage, use.slot);
    add_transfer(holder, target, use.tensor, use.stage);
  }
}

void Formulation::add_transfer(Port source, Port target, TensorId tensor, int stage) {
  problem_.costs.push_back(pair_term(Measure::time, source, target, tensor));
  const int reader = space_.schedule().stages()[stage].node;
  if (is_explicit_ &&
      !(target.node == stage_nodes_[stage] && is_redistribute(space_.graph().nodes[reader]))) {
    problem_.costs.push_back(pair_term(Measure::penalty, source, target, tensor));
  }
  add_usage(pair_term(Measure::bytes_made, source, target, tensor), stage, stage + 1);
  transfers_[stage].push_back({source, target, tensor, &accesses_[access_id(tensor)]});
}

void Formulation::add_own_usage(Port port, TensorId tensor, int begin, int end) {
  const int table = memoized(
      table_ids_, {static_cast<int>(Measure::own_bytes), space_.routes_id(tensor), port.list, kNone}, [&] {
        const std::vector<int>& list = states(port);
        return problem_.add_table(Table::filled(
            1, count(list), [&](int, int index) { return space_.routes(tensor).bytes(list[index]); }));
      });
  add_usage({Term::kUnary, port.node, table}, begin, end);
}

void Formulation::add_usage(const Term& bytes, int begin, int end) {
  if (begin < end) problem_.usages.push_back({bytes, begin, end});
}

int Formulation::access_id(TensorId tensor) {
  if (access_of_tensor_[tensor] != kNone) return access_of_tensor_[tensor];
  std::vector<int> key = {space_.routes_id(space_.schedule().root(tensor)), space_.routes_id(tensor)};
  for (const Schedule::ViewStep& view : space_.schedule().views(tensor)) {
    key.insert(key.end(), {space_.catalog().operation_id(view.node), view.result});
  }
  return access_of_tensor_[tensor] = memoized(access_ids_, key, [&] {
           accesses_.emplace_back(space_, tensor);
           return count(accesses_) - 1;
         });
}

Term Formulation::pair_term(Measure measure, Port source, Port target, TensorId tensor) {
  const int id = access_id(tensor);
  const int table = memoized(table_ids_, {static_cast<int>(measure), id, source.list, target.list}, [&] {
    const Access& access = accesses_[id];
    const std::vector<int>& from = states(source);
    const std::vector<int>& to = states(target);
    return problem_.add_table(Table::filled(count(from), count(to), [&](int i, int j) {
      if (measure == Measure::time) return access.time(from[i], to[j]);
      if (measure == Measure::penalty) return access.communicates(from[i], to[j]) ? kUnaskedCollective : 0;
      if (measure == Measure::bytes_made) return access.bytes_made(from[i], to[j]);
      return from[i] == to[j] ? 0 : static_cast<double>(space_.routes(tensor).bytes(to[j]));
    }));
  });
  return {source.node, target.node, table};
}

}  // namespace dtplan
