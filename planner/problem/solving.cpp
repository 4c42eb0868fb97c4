#include "planner/problem/solving.h"

#include <algorithm>

namespace dtplan {

solver::Solution solve_within(const Formulation& formulation, const Shortlists& shortlists,
                              const solver::SolveOptions& options) {
  solver::Solution solution = solver::solve(formulation.problem(shortlists, options.effort.threads), options);
  renumber(shortlists, solution.choice);
  return solution;
}

void renumber(const Shortlists& shortlists, solver::Choice& choice) {
  for (int node = 0; node < count(choice) && !shortlists.empty(); ++node) {
    if (!shortlists[node].empty()) choice[node] = shortlists[node][choice[node]];
  }
}

Appraisal appraise(const Formulation& formulation, const solver::Choice& choice, int threads) {
  const solver::Problem problem = formulation.problem(only(choice), threads);
  const solver::Choice firsts(choice.size());
  const std::vector<double> profile = problem.profile(firsts);
  const auto peak = std::ranges::max_element(profile);
  return {problem.cost(firsts), *peak, static_cast<int>(peak - profile.begin())};
}

Shortlists only(const solver::Choice& choice) {
  Shortlists shortlists;
  for (const int state : choice) shortlists.push_back({state});
  return shortlists;
}

bool is_better(const solver::Solution& a, const solver::Solution& b) {
  if (a.fits != b.fits) return a.fits;
  return a.fits ? a.cost < b.cost : a.peak < b.peak;
}

namespace {

class InstructionWriter {
 public:
  InstructionWriter(const Formulation& formulation, const solver::Choice& choice,
                    std::vector<Instruction>& out)
      : formulation_(formulation),
        space_(formulation.space()),
        choice_(choice),
        out_(out),
        made_(space_.graph().tensors.size()) {}

  void write_job(int job) {
    for (const Formulation::Transfer& transfer : formulation_.transfers(job)) write_transfer(transfer);
    const auto [node, output] = space_.op_order().jobs()[job];
    if (node == kNone) {
      out_.push_back({Instruction::Output{output}});
    } else {
      out_.push_back({Instruction::Op{node, space_.strategy(node, choice_[formulation_.op_node(job)])}});
    }
  }

 private:
  /// The instruction that made the buffer behind a tensor in a placement; 0 for a root as it was produced.
  size_t& buffer(TensorId tensor, const Placement& placement, size_t otherwise) {
    auto& made = made_[tensor];
    const auto found = std::ranges::find(made, placement, &std::pair<Placement, size_t>::first);
    return (found != made.end() ? *found : made.emplace_back(placement, otherwise)).second;
  }

  void write_route(TensorId tensor, const std::vector<int>& stops) {
    const RouteTable& routes = space_.routes(tensor);
    for (size_t next = 1; next < stops.size(); ++next) {
      const Placement& before = routes.placement(stops[next - 1]);
      const Placement& after = routes.placement(stops[next]);
      out_.push_back({Instruction::Redistribution{tensor, before, after, find_move(before, after).value()}});
      buffer(tensor, after, 0) = out_.size();
    }
  }

  void write_transfer(const Formulation::Transfer& transfer) {
    const TensorId root = space_.op_order().root(transfer.tensor);
    const Access::Routes routes = formulation_.access(transfer).routes(
        formulation_.state(transfer.source, choice_), formulation_.state(transfer.target, choice_));
    write_route(root, routes.of_root);

    const Placement* placement = &space_.routes(root).placement(routes.of_root.back());
    const size_t storage = buffer(root, *placement, 0);
    for (const OpOrder::ViewStep& view : space_.op_order().views(transfer.tensor)) {
      const Strategy& strategy =
          space_.catalog().of(view.node).through_view(*placement, space_.mesh()).value();
      const std::vector<TensorId>& results = space_.graph().nodes[view.node].outputs;
      placement = &strategy.outputs[view.result];
      // A view is written again only if it would look at another buffer than last time.
      if (buffer(results[view.result], *placement, storage + 1) == storage) continue;
      out_.push_back({Instruction::Op{view.node, strategy, true}});
      for (size_t result = 0; result < results.size(); ++result)
        buffer(results[result], strategy.outputs[result], 0) = storage;
    }
    write_route(transfer.tensor, routes.of_view);
  }

  const Formulation& formulation_;
  SearchSpace& space_;
  const solver::Choice& choice_;
  std::vector<Instruction>& out_;
  std::vector<std::vector<std::pair<Placement, size_t>>> made_;
};

}  // namespace

Plan read_back(const Formulation& formulation, const solver::Choice& choice, const ShardedStep& setting) {
  const SearchSpace& space = formulation.space();
  const Graph& graph = space.graph();
  Plan plan{setting};
  for (int input = 0; input < count(graph.inputs); ++input) {
    plan.inputs.push_back(space.routes(graph.inputs[input].tensor)
                              .placement(formulation.state(formulation.input_port(input), choice)));
  }
  for (int output = 0; output < count(graph.outputs); ++output) {
    plan.outputs.push_back(space.routes(graph.outputs[output].tensor)
                               .placement(formulation.state(formulation.output_port(output), choice)));
  }
  InstructionWriter writer(formulation, choice, plan.instructions);
  for (int job = 0; job < count(space.op_order().jobs()); ++job) writer.write_job(job);
  return plan;
}

}  // namespace dtplan
