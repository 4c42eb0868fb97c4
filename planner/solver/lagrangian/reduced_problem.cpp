#include "planner/solver/lagrangian/reduced_problem.h"

namespace dtplan::solver {

/// The graph while nodes are taken out of it. It only builds expressions; no table is computed here.
class ReducedProblem::Eliminator {
 public:
  struct Edge {
    int u, v, table;  ///< u < v, and u's states are the rows.
    bool alive = true;
  };

  Eliminator(const Problem& problem, TableAlgebra& algebra)
      : states_(problem.state_counts), algebra_(algebra), incident_(states_.size()), degree_(states_.size()) {
    for (const int states : states_) unary.push_back(algebra.zeros(1, states));
    edge_ids_.reserve(2 * problem.costs.size());
  }

  void add(const Term& term, double weight) {
    int& column_unary = unary[term.column_node];
    if (term.is_unary() || term.row_node == term.column_node) {
      column_unary =
          algebra_.sum(column_unary, term.is_unary() ? term.table : algebra_.diagonal(term.table), weight);
      return;
    }
    const auto [u, v] = std::minmax(term.row_node, term.column_node);
    const auto [found, is_new] = edge_ids_.try_emplace((static_cast<uint64_t>(u) << 32) | v, count(edges));
    if (is_new) {
      edges.push_back({u, v, algebra_.zeros(states_[u], states_[v])});
      for (const int end : {u, v}) {
        incident_[end].push_back(found->second);
        ++degree_[end];
      }
    }
    int& table = edges[found->second].table;
    table = algebra_.sum(table, u == term.row_node ? term.table : algebra_.transposed(term.table), weight);
  }

  /// Sweeps in node order, so that each copy of a block is taken apart in the same way.
  std::vector<Eliminated> run() {
    std::vector<Eliminated> eliminated;
    std::vector<int> candidates = indices(states_.size());
    is_gone.assign(states_.size(), false);
    while (!candidates.empty()) {
      std::vector<int> touched;
      for (const int node : candidates) {
        if (is_gone[node] || (degree_[node] > 2 && states_[node] > 1)) continue;
        eliminated.push_back(eliminate(node));
        for (const Link& link : eliminated.back().links) touched.push_back(link.neighbour);
      }
      std::ranges::sort(touched);
      candidates.assign(touched.begin(), std::unique(touched.begin(), touched.end()));
    }
    return eliminated;
  }

  std::vector<int> unary;
  std::vector<Edge> edges;
  std::vector<bool> is_gone;
  std::vector<int> constants;  ///< Rows whose least values add to the cost.

 private:
  Eliminated eliminate(int node) {
    Eliminated record{node, unary[node], {}};
    is_gone[node] = true;
    for (const int index : incident_[node]) {
      Edge& edge = edges[index];
      if (!edge.alive) continue;
      edge.alive = false;
      record.links.push_back(edge.u == node ? Link{edge.v, edge.table}
                                            : Link{edge.u, algebra_.transposed(edge.table)});
      --degree_[record.links.back().neighbour];
    }
    std::vector<Link>& links = record.links;
    if (links.empty() || states_[node] == 1) {
      constants.push_back(record.unary);
      for (const Link& link : links) add({Term::kUnary, link.neighbour, link.table}, 1);
    } else if (links.size() == 1) {
      add({Term::kUnary, links[0].neighbour, algebra_.folded(record.unary, links[0].table)}, 1);
    } else {
      std::ranges::sort(links, {}, &Link::neighbour);
      add({links[0].neighbour, links[1].neighbour,
           algebra_.bridged(record.unary, links[0].table, links[1].table)},
          1);
    }
    return record;
  }

  const std::vector<int>& states_;
  TableAlgebra& algebra_;
  std::vector<std::vector<int>> incident_;
  std::vector<int> degree_;
  HashMap<uint64_t, int> edge_ids_;
};

ReducedProblem::ReducedProblem(const Problem& problem, const std::vector<double>& usage_multipliers,
                               int threads)
    : node_count_(problem.node_count()), algebra_(problem.tables) {
  Eliminator graph(problem, algebra_);
  for (const Term& term : problem.costs) graph.add(term, 1);
  for (size_t index = 0; index < problem.usages.size(); ++index) {
    if (usage_multipliers[index] != 0) graph.add(problem.usages[index].bytes, usage_multipliers[index]);
  }
  eliminated_ = graph.run();
  std::erase_if(graph.edges, [](const Eliminator::Edge& edge) { return !edge.alive; });
  std::vector<int> reversed;
  for (const Eliminator::Edge& edge : graph.edges) reversed.push_back(algebra_.transposed(edge.table));
  algebra_.evaluate(threads);

  std::vector<int> core_index(node_count_);
  for (int node = 0; node < node_count_; ++node) {
    if (graph.is_gone[node]) continue;
    core_index[node] = count(core_nodes_);
    core_nodes_.push_back(node);
    core_.nodes.push_back({&algebra_[graph.unary[node]], graph.unary[node]});
  }
  for (size_t index = 0; index < graph.edges.size(); ++index) {
    const Eliminator::Edge& edge = graph.edges[index];
    core_.edges.push_back({core_index[edge.u], core_index[edge.v], &algebra_[edge.table],
                           &algebra_[reversed[index]], edge.table});
  }
  core_.constant = problem.constant;
  for (const int id : graph.constants) {
    const Table& row = algebra_[id];
    core_.constant += row(0, argmin(row.row(0), row.columns()));
  }
}

Choice ReducedProblem::project(const Choice& choice) const {
  Choice core_choice;
  for (const int node : core_nodes_) core_choice.push_back(choice[node]);
  return core_choice;
}

Choice ReducedProblem::expand(const Choice& core_choice) const {
  Choice choice(node_count_);
  for (size_t index = 0; index < core_nodes_.size(); ++index) choice[core_nodes_[index]] = core_choice[index];
  std::vector<double> scores;
  for (auto record = eliminated_.rbegin(); record != eliminated_.rend(); ++record) {
    const Table& unary = algebra_[record->unary];
    scores.assign(unary.row(0), unary.row(0) + unary.columns());
    for (const Link& link : record->links) {
      const Table& table = algebra_[link.table];
      for (int state = 0; state < count(scores); ++state)
        scores[state] += table(state, choice[link.neighbour]);
    }
    choice[record->node] = argmin(scores.data(), count(scores));
  }
  return choice;
}

}  // namespace dtplan::solver
