#include <fmt/format.h>

#include <cmath>
#include <map>
#include <span>

#include "planner/io/problems/problem_export.h"
#include "planner/solver/branch_and_bound/normal_form.h"

namespace dtplan::io {
namespace {

using solver::Problem;
using solver::Term;

/// Every node stays, so that variables are named by the problem's own numbers.
Problem normalized(const Problem& problem, double limit) {
  solver::Substitution same(problem.node_count());
  const std::vector<std::vector<int>> states = problem.all_states();
  for (int node = 0; node < problem.node_count(); ++node)
    same.set(node, same.add_node(count(states[node])), states[node]);
  return solver::substitute(problem, same, limit);
}

/// Each cell of an edge is a variable, tied to its nodes by row and column sums, which is the tight
/// formulation. The memory in use at a time step is that of the time step before plus the changes, so a usage
/// is in two rows only.
class MpsWriter {
 public:
  MpsWriter(const Problem& problem, double limit)
      : problem_(normalized(problem, limit)),
        limit_(limit),
        edges_of_(problem.node_count()),
        usages_of_(problem.node_count()) {
    for (const Term& term : std::span(problem_.costs).subspan(problem_.node_count()))
      edge(term).table = term.table;
    for (const solver::Usage& usage : problem_.usages)
      (usage.bytes.is_unary() ? usages_of_[usage.bytes.column_node] : edge(usage.bytes).usages)
          .push_back(&usage);
    // Solvers' tolerances suit numbers near 1, and a power of two loses nothing.
    if (std::isfinite(limit)) byte_scale_ = std::ldexp(1.0, -std::max(0, std::ilogb(limit + 1) - 16));
  }

  std::string text() {
    out_ = "NAME dtplan FREE\nROWS\n N cost\n";
    write_rows();
    out_ += "COLUMNS\n m 'MARKER' 'INTORG'\n";
    for (int node = 0; node < problem_.node_count(); ++node) write_node(node);
    out_ += " m 'MARKER' 'INTEND'\n";
    for (int index = 0; index < count(edges_); ++index) write_edge(index);
    for (int time_step = 0; time_step < time_steps(); ++time_step) {
      line(" live{0} t{0} -1", time_step);
      if (time_step + 1 < time_steps()) line(" live{} t{} 1", time_step, time_step + 1);
    }
    line(" one cost {}\nRHS", problem_.constant);
    for (int node = 0; node < problem_.node_count(); ++node) line(" rhs n{} 1", node);
    out_ += "BOUNDS\n FX b one 1\n";
    for (int node = 0; node < problem_.node_count(); ++node) {
      for (int state = 0; state < problem_.state_counts[node]; ++state) line(" UP b x{}_{} 1", node, state);
    }
    for (int time_step = 0; time_step < time_steps(); ++time_step)
      line(" UP b live{} {}", time_step, (std::floor(limit_) - problem_.reserved[time_step]) * byte_scale_);
    return std::move(out_ += "ENDATA\n");
  }

 private:
  using Usages = std::vector<const solver::Usage*>;
  struct Edge {
    int u, v, table = -1;
    Usages usages{};
  };

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(out_), format, std::forward<Args>(args)...);
    out_ += '\n';
  }
  int time_steps() const { return std::isfinite(limit_) ? problem_.time_steps : 0; }

  Edge& edge(const Term& term) {
    return edges_[memoized(edge_ids_, {term.row_node, term.column_node}, [&] {
      for (const int node : {term.row_node, term.column_node}) edges_of_[node].push_back(count(edges_));
      edges_.push_back({term.row_node, term.column_node});
      return count(edges_) - 1;
    })];
  }

  void write_rows() {
    for (int node = 0; node < problem_.node_count(); ++node) line(" E n{}", node);
    for (int index = 0; index < count(edges_); ++index) {
      for (int i = 0; i < problem_.state_counts[edges_[index].u]; ++i) line(" E u{}_{}", index, i);
      for (int j = 0; j < problem_.state_counts[edges_[index].v]; ++j) line(" E v{}_{}", index, j);
    }
    for (int time_step = 0; time_step < time_steps(); ++time_step) line(" E t{}", time_step);
  }

  void write_usages(const std::string& column, const Usages& usages, int i, int j) {
    std::map<int, double> changes;
    for (const solver::Usage* usage : usages) {
      const double bytes = problem_.tables[usage->bytes.table](i, j);
      changes[usage->begin] += bytes;
      changes[usage->end] -= bytes;
    }
    for (const auto& [time_step, bytes] : changes) {
      if (bytes != 0 && time_step < time_steps()) line(" {} t{} {}", column, time_step, bytes * byte_scale_);
    }
  }

  void write_node(int node) {
    for (int state = 0; state < problem_.state_counts[node]; ++state) {
      const std::string column = fmt::format("x{}_{}", node, state);
      line(" {} cost {} n{} 1", column, problem_.tables[problem_.costs[node].table](0, state), node);
      for (const int index : edges_of_[node])
        line(" {} {}{}_{} -1", column, edges_[index].u == node ? 'u' : 'v', index, state);
      write_usages(column, usages_of_[node], 0, state);
    }
  }

  void write_edge(int index) {
    const Edge& edge = edges_[index];
    for (int i = 0; i < problem_.state_counts[edge.u]; ++i) {
      for (int j = 0; j < problem_.state_counts[edge.v]; ++j) {
        const std::string column = fmt::format("y{}_{}_{}", index, i, j);
        line(" {0} u{1}_{2} 1 v{1}_{3} 1", column, index, i, j);
        if (edge.table >= 0 && problem_.tables[edge.table](i, j) != 0)
          line(" {} cost {}", column, problem_.tables[edge.table](i, j));
        write_usages(column, edge.usages, i, j);
      }
    }
  }

  Problem problem_;
  double limit_;
  double byte_scale_ = 1;
  std::vector<Edge> edges_;
  std::map<std::pair<int, int>, int> edge_ids_;
  std::vector<std::vector<int>> edges_of_;
  std::vector<Usages> usages_of_;
  std::string out_;
};

}  // namespace

std::string mps_text(const Problem& problem, double limit) { return MpsWriter(problem, limit).text(); }

}  // namespace dtplan::io
