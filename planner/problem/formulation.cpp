#include "planner/problem/formulation.h"

#include <numeric>

#include "planner/base/parallel.h"
#include "planner/plan/xla_limits.h"
#include "planner/step/passes/fp8.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// JAX takes and gives no uneven shards.
bool crosses_boundary(const Placement& placement, const SearchSpace& space) {
  return !space.costs().framework().is_annotated || has_even_shards(placement, space.mesh());
}

template <class Keeps>
std::vector<int> states_where(const RouteTable& routes, Keeps&& keeps) {
  std::vector<int> states;
  for (int state = 0; state < routes.size(); ++state) {
    if (keeps(routes.placement(state))) states.push_back(state);
  }
  return states;
}

/// Where the uses fall into an early and a late group, as in a forward and a backward pass; 0 if they don't.
size_t first_late_use(std::span<const OpOrder::Use> uses) {
  // In jobs. Across a shorter gap, a second holder adds a node and frees memory for almost no time.
  constexpr int kMinGap = 8;
  for (size_t use = 1; use < uses.size(); ++use) {
    const int gap = uses[use].job - uses[use - 1].job;
    if (gap >= kMinGap && 2 * gap > uses.back().job - uses.front().job) return use;
  }
  return 0;
}

}  // namespace

Formulation::Formulation(SearchSpace& space, bool is_explicit, int threads)
    : space_(space),
      is_explicit_(is_explicit),
      access_of_tensor_(space.graph().tensors.size(), kNone),
      input_ports_(space.graph().inputs.size()),
      input_holders_(input_ports_.size()),
      output_ports_(space.graph().outputs.size()),
      job_nodes_(space.op_order().jobs().size(), kNone) {
  const Graph& graph = space.graph();
  const std::vector<OpOrder::Job>& jobs = space.op_order().jobs();
  std::vector<std::vector<TensorId>> gradients(graph.inputs.size());
  for (const GraphOutput& output : graph.outputs) {
    if (output.placed_like() != kNone) gradients[output.placed_like()].push_back(output.tensor);
  }
  for (int input = 0; input < count(graph.inputs); ++input) add_input_node(input, gradients[input]);
  for (int job = 0; job < count(jobs); ++job) add_job_node(job);
  for (int input = 0; input < count(graph.inputs); ++input) connect_input(input);
  for (int job = 0; job < count(jobs); ++job) {
    if (jobs[job].node == kNone) continue;
    const Node& node = graph.nodes[jobs[job].node];
    for (int result = 0; result < count(node.outputs); ++result) {
      connect_result(node.outputs[result], job, operand_port(job, count(node.inputs) + result));
    }
  }
  std::ranges::stable_sort(transfers_, {}, &Transfer::job);
  if (space.costs().framework().keeps_fp8_inputs && space.step().recipe.fp8 != Fp8::none) {
    const std::vector<bool> is_halved = saved_for_fp8(graph);
    for (Holding& holding : holdings_) holding.copies = is_halved[holding.tensor] ? 0.5 : 1;
  }
  if (space.step().stages) scale_to_fullest_rank();
  accesses_.resize(accessed_.size());
  parallel_for(count(accessed_), threads,
               [&](int id) { accesses_[id] = std::make_unique<Access>(space, accessed_[id]); });
}

std::span<const Formulation::Transfer> Formulation::transfers(int job) const {
  return {std::ranges::lower_bound(transfers_, job, {}, &Transfer::job),
          std::ranges::upper_bound(transfers_, job, {}, &Transfer::job)};
}

int Formulation::runs(int op) const {
  return op == kNone || space_.graph().nodes[op].phase == Phase::update ? 1 : space_.graph().microbatches;
}

void Formulation::reserve(const OutsideState& state) {
  const Graph& graph = space_.graph();
  for (const int input : trained_inputs(graph)) {
    const TensorId tensor = graph.inputs[input].tensor;
    // Only a pin can shard a parameter along an axis that its strategy keeps for the state.
    const auto pin = space_.pins().tensors.find(tensor);
    const Placement placement =
        pin != space_.pins().tensors.end() ? pin->second : Placement(space_.mesh().axis_count());
    holdings_.push_back({input_ports_[input], tensor, 0, time_steps(),
                         lasting_share_ * state_per_parameter(state, graph.tensors[tensor].type.dtype,
                                                              placement, space_.mesh())});
  }
}

void Formulation::scale_to_fullest_rank() {
  const Graph& graph = space_.graph();
  const Stages& stages = *space_.step().stages;
  const std::vector<OpOrder::Job>& jobs = space_.op_order().jobs();
  const auto is_late = [&](const OpOrder::Job& job) {
    return job.node != kNone && pass_of(stages.segment_of_node[job.node]) != Pass::forward;
  };
  const auto turn = static_cast<int>(std::ranges::find_if(jobs, is_late) - jobs.begin());
  const auto lasts = [&](int end) { return end == time_steps(); };
  const auto is_saved = [&](int begin, int end) { return begin <= turn && turn < end && !lasts(end); };
  // Whole tensors' bytes, which is as if all were sharded alike.
  std::vector<double> lasting(stages.timetable.ranks), saved(lasting);
  double all_lasting = 1, all_saved = 1;
  for (const Holding& holding : holdings_) {
    const TensorType& type = graph.tensors[holding.tensor].type;
    const double bytes = static_cast<double>(type.bytes()) * type.ragged.density();
    const int stage = stages.stage_of_tensor[holding.tensor];
    if (lasts(holding.end)) {
      lasting[stages.timetable.rank_of[stage]] += bytes;
      all_lasting += bytes;
    } else if (is_saved(holding.begin, holding.end)) {
      saved[stages.timetable.rank_of[stage]] += bytes * stages.timetable.in_flight[stage];
      all_saved += bytes;
    }
  }
  lasting_share_ = std::ranges::max(lasting) / all_lasting;
  const double saved_share = std::ranges::max(saved) / all_saved;
  const auto share = [&](int begin, int end) {
    return lasts(end) ? lasting_share_ : is_saved(begin, end) ? saved_share : 1;
  };
  for (Holding& holding : holdings_) holding.copies *= share(holding.begin, holding.end);
  for (Transfer& transfer : transfers_) transfer.copies = share(transfer.job + 1, transfer.copy_end);
}

bool Formulation::outlives_microbatch(TensorId root) const {
  const Graph& graph = space_.graph();
  const int producer = graph.tensors[root].producer;
  return graph.microbatches > 1 && producer != kNone && graph.nodes[producer].operation->accumulates;
}

double Formulation::op_cost(int op, int strategy) const {
  const StrategySet& strategies = space_.strategies(op);
  return static_cast<double>(strategies.times[strategy]) * runs(op) +
         (is_explicit_ && strategies.communicates[strategy] ? 2 * kUnaskedCollective : 0);
}

int Formulation::kind_id(int subject, int list) {
  return memoized(kind_ids_, {subject, list}, [&] { return count(kind_ids_); });
}

Formulation::Port Formulation::port(int node, const std::vector<int>& states) {
  return {node, memoized(list_ids_, states, [&] { return solver::push_indexed(lists_, states); })};
}

Formulation::Port Formulation::new_port(TensorId tensor, const std::vector<int>& states, int job) {
  const Port added = port(count(nodes_), states);
  nodes_.push_back({count(states), kind_id(space_.routes_id(tensor), added.list), job});
  return added;
}

Formulation::Port Formulation::operand_port(int job, int operand) {
  const int op = space_.op_order().jobs()[job].node;
  return {job_nodes_[job], memoized(known_lists_, {space_.strategies_id(op), operand}, [&] {
            return port(kNone, space_.strategies(op).placements[operand]).list;
          })};
}

Formulation::Port Formulation::new_holder(TensorId root, int job) {
  const int states = space_.routes(root).size();
  const int list =
      memoized(known_lists_, {kNone, states}, [&] { return port(kNone, solver::indices(states)).list; });
  nodes_.push_back({states, kind_id(space_.routes_id(root), list), job, kNone, root});
  return {count(nodes_) - 1, list};
}

void Formulation::add_input_node(int input, const std::vector<TensorId>& gradients) {
  const GraphInput& given = space_.graph().inputs[input];
  const RouteTable& routes = space_.routes(given.tensor);
  const Uses uses = space_.op_order().uses(given.tensor);
  const int job = uses.empty() ? 0 : uses.front().job;
  if (const auto pin = space_.pins().tensors.find(given.tensor); pin != space_.pins().tensors.end()) {
    input_ports_[input] = new_port(given.tensor, {routes.find(pin->second)}, job);
    return;
  }
  std::vector<int> key = {space_.routes_id(given.tensor), static_cast<int>(given.kind)};
  for (const TensorId gradient : gradients) key.push_back(space_.routes_id(gradient));
  const auto suits = [&](const Placement& placement) {
    return may_arrive_in(placement, given.kind, space_.graph().tensors[given.tensor].type.shape,
                         space_.mesh()) &&
           crosses_boundary(placement, space_) && std::ranges::all_of(gradients, [&](TensorId gradient) {
             return space_.routes(gradient).find(placement) >= 0;
           });
  };
  input_ports_[input] = new_port(
      given.tensor, memoized(arrival_states_, key, [&] { return states_where(routes, suits); }), job);
}

void Formulation::add_output_node(int output, int job) {
  const Graph& graph = space_.graph();
  const TensorId tensor = graph.outputs[output].tensor;
  const int like = graph.outputs[output].placed_like();
  const RouteTable& routes = space_.routes(tensor);
  if (const auto pin = space_.pins().outputs.find(output); pin != space_.pins().outputs.end()) {
    output_ports_[output] = new_port(tensor, {routes.find(pin->second)}, job);
  } else if (like != kNone) {
    // The parameter's own node chooses for its gradient too.
    const RouteTable& parameter = space_.routes(graph.inputs[like].tensor);
    std::vector<int> same = states(input_ports_[like]);
    for (int& state : same) state = routes.find(parameter.placement(state));
    output_ports_[output] = port(input_ports_[like].node, same);
  } else {
    const Shape& shape = graph.tensors[tensor].type.shape;
    const auto suits = [&](const Placement& placement) {
      return is_explicit_ ||
             (may_end_in(placement, shape, space_.mesh()) && crosses_boundary(placement, space_));
    };
    output_ports_[output] = new_port(tensor, states_where(routes, suits), job);
  }
}

void Formulation::add_job_node(int job) {
  const auto [node, output] = space_.op_order().jobs()[job];
  if (node == kNone) {
    add_output_node(output, job);
    const GraphOutput& given = space_.graph().outputs[output];
    if (!replaces_input(space_.graph(), given) && !outlives_microbatch(given.tensor))
      add_holding(output_ports_[output], given.tensor, job + 1, time_steps());
    return;
  }
  job_nodes_[job] = count(nodes_);
  // Nodes of a kind share their costs, and one op may run both in each micro-batch and once, as a send does.
  const int kind =
      kind_id(space_.strategies_id(node), runs(node) == space_.graph().microbatches ? kNone : kNone - 1);
  nodes_.push_back({space_.strategies(node).size(), kind, job, node});
}

void Formulation::connect_input(int input) {
  const TensorId root = space_.graph().inputs[input].tensor;
  Uses uses = space_.op_order().uses(root);
  // An input that nothing reads takes no memory: an export lists a tied weight once for each of its names.
  if (uses.empty()) return;
  add_holding(input_ports_[input], root, 0, time_steps());
  // The optimizer reads an input as it is stored.
  const auto is_update = [&](const OpOrder::Use& use) {
    const int node = space_.op_order().jobs()[use.job].node;
    return node != kNone && space_.graph().nodes[node].phase == Phase::update;
  };
  const size_t in_passes = std::ranges::find_if(uses, is_update) - uses.begin();
  serve(input_ports_[input], uses.subspan(in_passes));
  uses = uses.first(in_passes);
  if (uses.size() <= 1) {
    serve(input_ports_[input], uses);
    return;
  }
  const Port holder = input_holders_[input] = add_side_holder(input_ports_[input], root, uses);
  // A weight that is gathered anew for the backward pass serves all of that pass's ops.
  const size_t late = space_.roles()[root] == TensorRole::parameter ? first_late_use(uses) : 0;
  if (late == 0) {
    serve(holder, uses);
  } else {
    serve_together(holder, root, uses.first(late));
    serve_together(holder, root, uses.subspan(late));
  }
}

void Formulation::serve_together(Port source, TensorId root, Uses uses) {
  serve(uses.size() > 1 ? add_side_holder(source, root, uses) : source, uses);
}

void Formulation::connect_result(TensorId root, int job, Port origin) {
  Uses uses = space_.op_order().uses(root);
  Port owner = origin;
  int owned_since = job;
  // A sum over micro-batches is there before the last of them starts, and stays when it has been moved.
  const bool is_sum = outlives_microbatch(root);
  if (is_sum) add_holding(origin, root, 0, time_steps());
  // Moves the tensor into `next`'s placement for the first of the remaining uses, and frees the old buffer.
  const auto hand_over = [&](Port next) {
    add_transfer(owner, next, root, uses.front().job);
    if (!is_sum || owner.node != origin.node) add_holding(owner, root, owned_since, uses.front().job + 1);
    owner = next;
    owned_since = uses.front().job + 1;
  };
  const auto pin = space_.pins().tensors.find(root);
  if (pin != space_.pins().tensors.end() && !uses.empty()) {
    hand_over(new_port(root, {space_.routes(root).find(pin->second)}, uses.front().job));
  } else if (uses.size() > 1) {
    hand_over(new_holder(root, uses.front().job));
  }
  // Early and late readers each get a holder, so that a tensor can be gathered for both yet kept small
  // between.
  if (const size_t late = first_late_use(uses); late > 0) {
    serve_together(owner, root, uses.first(late));
    uses = uses.subspan(late);
    if (uses.size() > 1) hand_over(new_holder(root, uses.front().job));
  }
  serve(owner, uses);
  if (is_sum && !uses.empty() && uses.back().slot == kNone) transfers_.back().copy_end = time_steps();
  if (!is_sum || owner.node != origin.node)
    add_holding(owner, root, owned_since, (uses.empty() ? job : uses.back().job) + 1);
}

Formulation::Port Formulation::add_side_holder(Port source, TensorId root, Uses uses) {
  const Port holder = new_holder(root, uses.front().job);
  add_transfer(source, holder, root, uses.front().job);
  transfers_.back().copy_end = uses.back().job + 1;
  return holder;
}

void Formulation::serve(Port holder, Uses uses) {
  for (const OpOrder::Use& use : uses) {
    const Port target = use.slot == kNone ? output_ports_[space_.op_order().jobs()[use.job].output]
                                          : operand_port(use.job, use.slot);
    add_transfer(holder, target, use.tensor, use.job);
  }
}

void Formulation::add_transfer(Port source, Port target, TensorId tensor, int job) {
  const int reader = nodes_[target.node].op;
  const bool must_be_local =
      is_explicit_ && (reader == kNone || !space_.graph().nodes[reader].is(OpKind::redistribute));
  transfers_.push_back({source, target, tensor, access_id(tensor), job, must_be_local, 0,
                        runs(space_.op_order().jobs()[job].node), space_.step().is_background[tensor]});
}

void Formulation::add_holding(Port port, TensorId tensor, int begin, int end) {
  if (begin < end) holdings_.push_back({port, tensor, begin, end});
}

int Formulation::access_id(TensorId tensor) {
  if (access_of_tensor_[tensor] != kNone) return access_of_tensor_[tensor];
  std::vector<int> key = {space_.routes_id(space_.op_order().root(tensor)), space_.routes_id(tensor)};
  for (const OpOrder::ViewStep& view : space_.op_order().views(tensor)) {
    key.insert(key.end(), {space_.catalog().operation_id(view.node), view.result});
  }
  return access_of_tensor_[tensor] =
             memoized(access_ids_, key, [&] { return solver::push_indexed(accessed_, tensor); });
}

}  // namespace dtplan
