#include "planner/solver/branch_and_bound/block_moves.h"

#include <utility>

#include "planner/solver/core/lanes.h"
#include "planner/solver/core/min_plus.h"

namespace dtplan::solver {
namespace {

using Port = MessagePassing::Port;

/// A node, and its parent's port towards it.
struct Candidate {
  int node, parent;
  const Port* from_parent;
};

/// Grows trees that do not touch, parents first.
std::vector<Candidate> random_forest(const MessagePassing& graph, int nodes, Random& random) {
  std::vector<Candidate> forest;
  std::vector<Candidate> frontier;
  std::vector<int> touched(nodes);  // By how many of the forest's nodes; a member counts as many.
  const int first = random.below(nodes);
  for (int offset = 0; offset < nodes; ++offset) {
    const int root = (first + offset) % nodes;
    if (touched[root] == 0) frontier.push_back({root, -1, nullptr});
    while (!frontier.empty()) {
      std::swap(frontier[random.below(count(frontier))], frontier.back());
      const Candidate branch = frontier.back();
      frontier.pop_back();
      if (touched[branch.node] > 1) continue;
      touched[branch.node] = 2;
      forest.push_back(branch);
      for (const Port& port : graph.ports(branch.node)) {
        if (++touched[port.other] == 1) frontier.push_back({port.other, branch.node, &port});
      }
    }
  }
  return forest;
}

}  // namespace

void improve_forest(const PairwiseModel& model, const MessagePassing& graph, Random& random, Choice& choice) {
  if (choice.empty()) return;
  const std::vector<Candidate> forest = random_forest(graph, count(choice), random);
  std::vector<int> start(choice.size(), -1);
  int cells = 0;
  int widest = 0;
  for (const Candidate& branch : forest) {
    const int stride = model.nodes[branch.node].costs->stride();
    start[branch.node] = std::exchange(cells, cells + stride);
    widest = std::max(widest, stride);
  }
  Cells scores(cells);
  Cells message(widest);
  for (auto branch = forest.rbegin(); branch != forest.rend(); ++branch) {
    const PairwiseModel::Node& own = model.nodes[branch->node];
    double* score = &scores[start[branch->node]];
    lanes::add_scaled<2>(score, own.costs->row(0), own.weight, own.costs->stride());
    for (const Port& port : graph.ports(branch->node)) {
      if (start[port.other] < 0)
        lanes::add_scaled<2>(score, port.from_other->row(choice[port.other]), port.weight,
                             own.costs->stride());
    }
    if (branch->parent < 0) continue;
    const Port& port = *branch->from_parent;
    for (int state = 0; state < own.states(); ++state) score[state] /= port.weight;
    min_plus(score, *port.from_other, message.data());
    lanes::add_scaled<2>(&scores[start[branch->parent]], message.data(), port.weight,
                         port.from_other->stride());
  }
  for (const Candidate& branch : forest) {
    double* score = &scores[start[branch.node]];
    const int states = model.nodes[branch.node].states();
    for (int state = 0; branch.parent >= 0 && state < states; ++state)
      score[state] += (*branch.from_parent->from_other)(state, choice[branch.parent]);
    const int best = argmin(score, states);
    if (score[best] < score[choice[branch.node]]) choice[branch.node] = best;
  }
}

void fuse(const PairwiseModel& model, const MessagePassing& graph, const Choice& donor, Choice& choice) {
  std::vector<bool> is_seen(choice.size());
  std::vector<int> part;
  for (int first = 0; first < count(choice); ++first) {
    if (is_seen[first] || donor[first] == choice[first]) continue;
    is_seen[first] = true;
    part.assign(1, first);
    double change = 0;
    for (size_t next = 0; next < part.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
      const int node = part[next];
      const PairwiseModel::Node& own = model.nodes[node];
      change += own.weight * ((*own.costs)(0, donor[node]) - (*own.costs)(0, choice[node]));
      for (const Port& port : graph.ports(node)) {
        const bool is_inside = donor[port.other] != choice[port.other];
        if (is_inside && !is_seen[port.other]) part.push_back(port.other);
        if (is_inside) is_seen[port.other] = true;
        if (is_inside && port.other < node) continue;
        const Table& table = *port.from_other;
        change +=
            port.weight * (table(donor[port.other], donor[node]) - table(choice[port.other], choice[node]));
      }
    }
    if (change >= 0) continue;
    for (const int node : part) choice[node] = donor[node];
  }
}

}  // namespace dtplan::solver
