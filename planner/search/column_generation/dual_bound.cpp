#include "planner/search/column_generation/dual_bound.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>
#include <utility>

#include "planner/base/parallel.h"

namespace dtplan::column_generation {
namespace {

void add_scaled(std::vector<double>& target, const std::vector<double>& source, double scale) {
  for (size_t index = 0; index < target.size(); ++index) target[index] += scale * source[index];
}

}  // namespace

DualBound::DualBound(const Formulation& formulation, const solver::Multipliers& multipliers, int margin)
    : relaxed_(formulation, multipliers), folded_(relaxed_, margin), typical_cost_(relaxed_.typical_cost()) {
  for (const FoldedGraph::Node& node : folded_.nodes) regrets_.push_back(relaxed_.costs(node.example));
  for (const FoldedGraph::Port& port : folded_.ports) messages_.emplace_back(regrets_[port.node].size());
  received_ = previous_ = messages_;
}

void DualBound::start_from(const DualBound& other) {
  // Each port takes the message of its commonest forerunner.
  std::vector<int> copies(messages_.size());
  for (size_t link = 0; link < folded_.edge_of.size(); ++link) {
    const FoldedGraph::Edge& before = other.folded_.edges[other.folded_.edge_of[link]];
    for (int side = 0; side < 2; ++side) {
      const int port = folded_.edges[folded_.edge_of[link]].ports[side];
      if (before.copies <= copies[port]) continue;
      copies[port] = before.copies;
      messages_[port] = other.messages_[before.ports[side]];
    }
  }
}

int64_t DualBound::work() const {
  int64_t total = 0;
  for (const FoldedGraph::Edge& edge : folded_.edges) total += 2 * relaxed_.work(edge.kind);
  return total;
}

bool DualBound::receives(const FoldedGraph::Port& port, bool is_forward) const {
  const int other = folded_.node_at(port.edge, 1 - port.side);
  return (other == port.node ? port.side == 1 : other < port.node) == is_forward;
}

/// By depth, so that neighbouring tasks seldom wait for each other.
std::vector<DualBound::Task> DualBound::tasks_of_pass(bool is_forward) const {
  const int nodes = count(folded_.nodes);
  std::vector<int> depths(nodes);
  std::vector<Task> tasks;
  for (int turn = 0; turn < nodes; ++turn) {
    const int node = is_forward ? turn : nodes - 1 - turn;
    const size_t first = tasks.size();
    for (const int index : folded_.nodes[node].ports) {
      const FoldedGraph::Port& port = folded_.ports[index];
      if (!is_mutual(port) || !receives(port, is_forward)) continue;
      const int other = folded_.node_at(port.edge, 1 - port.side);
      tasks.push_back({node, index, other == node ? kNone : other});
      if (other != node) depths[node] = std::max(depths[node], depths[other] + 1);
    }
    if (tasks.size() == first) tasks.push_back({node, kNone, kNone});
  }
  std::ranges::stable_sort(tasks, {},
                           [&](const Task& task) { return task.after == kNone ? -1 : depths[task.after]; });
  return tasks;
}

void DualBound::update(int port) {
  const FoldedGraph::Port& own = folded_.ports[port];
  const FoldedGraph::Edge& edge = folded_.edges[own.edge];
  relaxed_.send(edge.kind, own.side, messages_[edge.ports[1 - own.side]], messages_[port]);
  received_[port] = messages_[port];
}

void DualBound::add_up(int node, std::vector<double>& totals) const {
  totals = relaxed_.costs(folded_.nodes[node].example);
  for (const int port : folded_.nodes[node].ports)
    add_scaled(totals, messages_[port], folded_.ports[port].repeats);
}

/// Shares the node's belief, capped at `max_passed_`, among the edges that come later in the pass.
void DualBound::visit(int node, bool is_forward) {
  std::vector<double>& regrets = regrets_[node];
  add_up(node, regrets);
  const double least = std::ranges::min(regrets);
  for (double& regret : regrets) regret -= least;
  std::vector<double> passed = regrets;
  for (double& regret : passed) regret = std::min(regret, max_passed_);
  // A small tensor is cheap to move, so its edge can pass little on.
  const auto weight = [&](const FoldedGraph::Port& port) {
    return std::sqrt(std::sqrt(1 + relaxed_.bytes(folded_.edges[port.edge].kind)));
  };
  std::array<double, 2> totals{};  // Received, and sent.
  for (const int index : folded_.nodes[node].ports) {
    const FoldedGraph::Port& port = folded_.ports[index];
    if (is_mutual(port)) totals[receives(port, is_forward) ? 0 : 1] += port.repeats * weight(port);
  }
  for (const int index : folded_.nodes[node].ports) {
    const FoldedGraph::Port& port = folded_.ports[index];
    if (is_mutual(port) && !receives(port, is_forward))
      add_scaled(messages_[index], passed, -weight(port) / std::ranges::max(totals));
  }
}

/// Every task sees what it would see on one thread, so the result does not depend on their number.
bool DualBound::pass(bool is_forward, const solver::Effort& effort) {
  const std::vector<Task> tasks = tasks_of_pass(is_forward);
  std::vector<std::atomic<int>> tasks_left(folded_.nodes.size());
  std::vector<std::atomic<bool>> is_done(folded_.nodes.size());
  for (const Task& task : tasks) ++tasks_left[task.node];
  std::atomic<bool> is_cut_short = false;
  parallel_for(count(tasks), effort.threads, [&](int index) {
    const Task& task = tasks[index];
    while (task.after != kNone && !is_done[task.after] && !is_cut_short) std::this_thread::yield();
    if (effort.is_out_of_time()) is_cut_short = true;
    if (is_cut_short) return;
    try {
      if (task.port != kNone) update(task.port);
      if (--tasks_left[task.node] > 0) return;
      visit(task.node, is_forward);
      is_done[task.node] = true;
    } catch (...) {
      is_cut_short = true;  // Or the other threads would wait for ever.
      throw;
    }
  });
  return !is_cut_short;
}

std::vector<double> DualBound::fresh_message(int edge, int side) const {
  const FoldedGraph::Edge& own = folded_.edges[edge];
  std::vector<double> message(messages_[own.ports[side]].size());
  relaxed_.send(own.kind, side, messages_[own.ports[1 - side]], message);
  return message;
}

/// Updates the ports whose edge does not set its other end, and so takes no part in the passes.
void DualBound::update_followers(int threads) {
  std::vector<FoldedGraph::Port> followers;
  std::ranges::copy_if(folded_.ports, std::back_inserter(followers),
                       [&](const FoldedGraph::Port& port) { return !is_mutual(port); });
  std::vector<std::vector<double>> fresh(followers.size());
  parallel_for(count(followers), threads, [&](int index) {
    fresh[index] = fresh_message(followers[index].edge, followers[index].side);
  });
  for (size_t index = 0; index < followers.size(); ++index) {
    const int port = folded_.edges[followers[index].edge].ports[followers[index].side];
    messages_[port] = received_[port] = fresh[index];
  }
}

/// The dual bound: sum over nodes of min (costs + messages), plus sum over links of min (cost - both
/// messages).
double DualBound::evaluate(int threads) const {
  std::vector<double> of_edges(folded_.edges.size());
  parallel_for(count(of_edges), threads, [&](int edge) {
    // A link's least is 0 if one of its messages was computed from the other as that is now.
    const auto is_current = [&](int side) {
      if (!folded_.sets(edge, side)) return false;
      if (folded_.sets(edge, 1 - side)) return folded_.node_at(edge, 0) != folded_.node_at(edge, 1);
      return is_mutual(folded_.ports[folded_.edges[edge].ports[1 - side]]);
    };
    if (is_current(0) || is_current(1)) return;
    std::vector<double> left = fresh_message(edge, 1);
    add_scaled(left, messages_[folded_.edges[edge].ports[1]], -1);
    of_edges[edge] = folded_.edges[edge].copies * std::ranges::min(left);
  });
  double bound = std::accumulate(of_edges.begin(), of_edges.end(), 0.0);
  std::vector<double> totals;
  for (int node = 0; node < count(folded_.nodes); ++node) {
    add_up(node, totals);
    bound += folded_.nodes[node].copies * std::ranges::min(totals);
  }
  return bound;
}

/// Nesterov's momentum, which starts again whenever the bound falls.
void DualBound::extrapolate() {
  // Nearer to 1, the messages overshoot and the bound falls.
  constexpr double kMaxMomentum = 0.9;
  const double momentum = std::clamp((rises_ - 1.0) / (rises_ + 3.0), 0.0, kMaxMomentum);
  for (size_t port = 0; port < messages_.size(); ++port) {
    for (size_t state = 0; state < messages_[port].size(); ++state) {
      double& value = messages_[port][state];
      value += momentum * (value - std::exchange(previous_[port][state], double{value}));
    }
  }
  ++sweeps_;
}

std::optional<double> DualBound::sweep(const solver::Effort& effort) {
  // Hopeless states keep most of their regret. Passed on, it would only swell the messages, which the first
  // and last layers then cannot make up for. The cap falls as the work left gets finer.
  constexpr double kFirstCap = 30;
  constexpr double kLastCap = 0.3;
  constexpr double kDecay = 0.7;
  max_passed_ = typical_cost_ * std::max(kLastCap, kFirstCap * std::pow(kDecay, sweeps_));
  extrapolate();
  if (!pass(true, effort) || !pass(false, effort)) return std::nullopt;
  update_followers(effort.threads);
  const double bound = evaluate(effort.threads);
  rises_ = bound < std::exchange(latest_, bound) ? 1 : rises_ + 1;
  return bound;
}

}  // namespace dtplan::column_generation
