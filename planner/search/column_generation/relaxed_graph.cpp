#include "planner/search/column_generation/relaxed_graph.h"

#include <algorithm>
#include <limits>

namespace dtplan::column_generation {
namespace {

double multiplier_during(const solver::Multipliers& multipliers, int begin, int end) {
  double total = 0;
  for (size_t index = 0; index < multipliers.time_steps.size(); ++index) {
    if (begin <= multipliers.time_steps[index] && multipliers.time_steps[index] < end)
      total += multipliers.per_byte[index];
  }
  return total;
}

}  // namespace

RelaxedGraph::RelaxedGraph(const Formulation& formulation, const solver::Multipliers& multipliers)
    : formulation_(formulation) {
  relax_nodes(multipliers);
  relax_links(multipliers);
}

void RelaxedGraph::relax_nodes(const solver::Multipliers& multipliers) {
  const SearchSpace& space = formulation_.space();
  const std::vector<Formulation::ChoiceNode>& nodes = formulation_.nodes();
  HashMap<int, int> plain_ids;
  for (const Formulation::ChoiceNode& node : nodes) {
    cost_ids_.push_back(memoized(plain_ids, node.kind, [&] {
      std::vector<double>& costs = costs_.emplace_back(node.states);
      for (int state = 0; state < node.states && node.op != kNone; ++state)
        costs[state] = formulation_.op_cost(node.op, state);
      return count(costs_) - 1;
    }));
  }
  HashMap<std::array<double, 5>, int> sum_ids;
  for (const Formulation::Holding& holding : formulation_.holdings()) {
    const double multiplier = multiplier_during(multipliers, holding.begin, holding.end);
    if (multiplier == 0) continue;
    int& id = cost_ids_[holding.port.node];
    const std::array key = {static_cast<double>(id), static_cast<double>(space.routes_id(holding.tensor)),
                            static_cast<double>(holding.port.list), multiplier, holding.copies};
    id = memoized(sum_ids, key, [&] {
      std::vector<double> costs = costs_[id];
      for (int state = 0; state < count(costs); ++state)
        costs[state] += multiplier * holding.bytes(space, formulation_.states(holding.port)[state]);
      return solver::push_indexed(costs_, std::move(costs));
    });
  }
}

void RelaxedGraph::relax_links(const solver::Multipliers& multipliers) {
  HashMap<std::array<double, 7>, int> ids;
  for (const Formulation::Transfer& transfer : formulation_.transfers()) {
    // An input that is handed back as its own gradient. Leaving a cost out keeps the bound true.
    if (transfer.source.node == transfer.target.node) continue;
    const double weight = formulation_.weight(transfer);
    const MoveGraph::Tolls tolls{multiplier_during(multipliers, transfer.job, transfer.job + 1) / weight,
                                 transfer.must_be_local ? Formulation::kUnaskedCollective / weight : 0};
    const double copy_multiplier =
        transfer.copies * multiplier_during(multipliers, transfer.job + 1, transfer.copy_end) / weight;
    const std::array key = {static_cast<double>(transfer.access),
                            static_cast<double>(transfer.source.list),
                            static_cast<double>(transfer.target.list),
                            tolls.per_byte,
                            tolls.per_collective,
                            copy_multiplier,
                            weight};
    const int kind = memoized(ids, key, [&] {
      const Access& access = formulation_.access(transfer);
      const std::vector<int>& wanted = formulation_.states(transfer.target);
      const bool is_direct =
          std::ranges::all_of(wanted, [&](int state) { return access.direct(state) >= 0; });
      return solver::push_indexed(kinds_, {&access,
                                           {&formulation_.states(transfer.source), &wanted},
                                           weight,
                                           tolls,
                                           copy_multiplier,
                                           is_direct});
    });
    links_.push_back({{transfer.source.node, transfer.target.node}, kind});
  }
}

double RelaxedGraph::typical_cost() const {
  if (std::ranges::any_of(kinds_, [](const Kind& kind) { return kind.tolls.per_collective > 0; }))
    return Formulation::kUnaskedCollective;
  std::vector<double> least;
  for (const std::vector<double>& costs : costs_) least.push_back(std::ranges::min(costs));
  double total = 1;
  double squares = 0;
  for (const int id : cost_ids_) {
    total += least[id];
    squares += least[id] * least[id];
  }
  constexpr double kLightNodes = 8;  // Where all ops are tiny, a move costs as much as several.
  return std::max(squares / total, kLightNodes * total / node_count());
}

int64_t RelaxedGraph::position(int node) const {
  const Formulation::ChoiceNode& own = formulation_.nodes()[node];
  const bool is_input = node < count(formulation_.space().graph().inputs);
  return 3 * int64_t{own.job} + (is_input ? 0 : 1) + (is_input || own.held != kNone ? 0 : 1);
}

double RelaxedGraph::bytes(int kind) const {
  return static_cast<double>(kinds_[kind].access->view().bytes(0));
}

int64_t RelaxedGraph::work(int kind) const {
  const Access& access = *kinds_[kind].access;
  return access.root().arc_count() + (kinds_[kind].is_direct ? 0 : access.view().arc_count());
}

void RelaxedGraph::send(int kind, int side, std::span<const double> offers, std::span<double> least) const {
  const Kind& link = kinds_[kind];
  const bool is_forward = side == 1;
  thread_local std::vector<double> values;
  thread_local std::vector<double> unmoved;
  values.assign((is_forward ? link.access->root() : link.access->view()).size(),
                std::numeric_limits<double>::infinity());
  const std::vector<int>& theirs = *link.states[1 - side];
  for (size_t state = 0; state < theirs.size(); ++state)
    values[theirs[state]] = std::min(values[theirs[state]], -offers[state] / link.weight);

  const auto charge_copies = [&] {
    for (int state = 0; state < count(values); ++state)
      values[state] += link.copy_multiplier * static_cast<double>(link.access->view().bytes(state));
  };
  const bool copies = link.copy_multiplier > 0;
  if (copies) unmoved = values;
  if (copies && !is_forward) charge_copies();
  link.access->spread(values, is_forward ? MoveGraph::Direction::forward : MoveGraph::Direction::backward,
                      link.tolls, link.is_direct);
  if (copies && is_forward) charge_copies();
  const std::vector<int>& mine = *link.states[side];
  for (size_t state = 0; state < mine.size(); ++state)
    least[state] =
        link.weight * (copies ? std::min(values[mine[state]], unmoved[mine[state]]) : values[mine[state]]);
}

}  // namespace dtplan::column_generation
