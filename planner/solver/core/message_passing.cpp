#include "planner/solver/core/message_passing.h"

#include "planner/solver/core/lanes.h"

namespace dtplan::solver {

MessagePassing::MessagePassing(const PairwiseModel& model)
    : model_(model), nodes_(model.nodes.size() + 1), ports_(2 * model.edges.size()), message_start_{0} {
  std::vector<int> earlier(model.nodes.size());
  std::vector<int> later(model.nodes.size());
  for (const PairwiseModel::Edge& edge : model.edges) {
    ++later[std::min(edge.u, edge.v)];
    ++earlier[std::max(edge.u, edge.v)];
  }
  for (size_t node = 0; node < model.nodes.size(); ++node) {
    nodes_[node].later = nodes_[node].earlier + earlier[node];
    nodes_[node + 1].earlier = nodes_[node].later + later[node];
    nodes_[node + 1].belief = nodes_[node].belief + model.nodes[node].costs->stride();
    earlier[node] = nodes_[node].earlier;
    later[node] = nodes_[node].later;
  }
  for (const PairwiseModel::Edge& edge : model.edges) {
    const int to_u = message_start_.back();
    const int to_v = to_u + edge.from_v->stride();
    if (to_v > INT32_MAX / 2) throw std::bad_alloc();
    message_start_.push_back(to_v + edge.from_u->stride());
    ports_[(edge.u < edge.v ? later : earlier)[edge.u]++] = {edge.from_v, to_u, to_v, edge.v, edge.weight};
    ports_[(edge.u < edge.v ? earlier : later)[edge.v]++] = {edge.from_u, to_v, to_u, edge.u, edge.weight};
    sweep_work_ +=
        40 +
        (edge.from_u->rows() * edge.from_u->stride() + edge.from_v->rows() * edge.from_v->stride()) / 8.0;
  }
  const auto weight = [](std::span<const Port> ports) {
    double total = 0;
    for (const Port& port : ports) total += port.weight;
    return total;
  };
  for (size_t node = 0; node < model.nodes.size(); ++node) {
    Node& own = nodes_[node];
    own.share = 1 / std::max({weight(between(own.earlier, own.later)),
                              weight(between(own.later, nodes_[node + 1].earlier)), 1e-9});
    sweep_work_ += 30;
  }
  messages_.resize(message_start_.back());
  previous_.resize(message_start_.back());
  beliefs_.resize(nodes_.back().belief);
}

struct MessagePassing::Sweeper {
  /// Collects from the nodes already passed, shares the belief among the edges that lead on, and returns the
  /// least of what the node keeps.
  template <int Width, bool IsForward>
  [[gnu::always_inline]] static inline double visit(MessagePassing& self, int node, double momentum) {
    using Vector = typename lanes::Vectors<Width>::Type;
    const Node& own = self.nodes_[node];
    const PairwiseModel::Node& unary = self.model_.nodes[node];
    const std::span<const Port> earlier = self.between(own.earlier, own.later);
    const std::span<const Port> later = self.between(own.later, self.nodes_[node + 1].earlier);
    const int stride = unary.costs->stride();
    double* const messages = self.messages_.data();
    double* const belief = &self.beliefs_[own.belief];
    for (int j = 0; j < stride; j += Width)
      *reinterpret_cast<Vector*>(belief + j) =
          unary.weight * *reinterpret_cast<const Vector*>(unary.costs->row(0) + j);
    for (const Port& port : IsForward ? earlier : later) {
      lanes::min_plus<Width, -1>(messages + port.theirs, port.from_other->row(0), port.from_other->rows(),
                                 stride, messages + port.mine);
      lanes::add_scaled<Width>(belief, messages + port.mine, port.weight, stride);
    }
    for (const Port& port : IsForward ? later : earlier) {
      for (int j = port.mine; IsForward && j < port.mine + stride; j += Width) {
        const Vector now = *reinterpret_cast<Vector*>(messages + j);
        auto* const before = reinterpret_cast<Vector*>(&self.previous_[j]);
        *reinterpret_cast<Vector*>(messages + j) = now + momentum * (now - *before);
        *before = now;
      }
      lanes::add_scaled<Width>(belief, messages + port.mine, port.weight, stride);
    }
    // The least belief stays with the node, which keeps the messages small.
    double least = belief[0];
    for (int state = 1; state < unary.states(); ++state) least = std::min(least, belief[state]);
    for (int j = 0; j < stride; j += Width) *reinterpret_cast<Vector*>(belief + j) -= least;
    for (const Port& port : IsForward ? later : earlier)
      lanes::add_scaled<Width>(messages + port.mine, belief, -own.share, stride);
    return least;
  }

  /// After either pass, each edge's least remaining cost is zero, so the nodes hold the whole bound.
  template <int Width>
  [[gnu::always_inline]] static inline double sweep(MessagePassing& self, double momentum) {
    const int nodes = count(self.model_.nodes);
    double forward = self.model_.constant;
    for (int node = 0; node < nodes; ++node) forward += visit<Width, true>(self, node, momentum);
    self.belief_base_ = forward;
    double backward = self.model_.constant;
    for (int node = nodes - 1; node >= 0; --node) backward += visit<Width, false>(self, node, 0);
    return backward;
  }

#if defined(__x86_64__)
  [[gnu::target("avx2")]] static double avx2(MessagePassing& self, double momentum) {
    return sweep<4>(self, momentum);
  }
  [[gnu::target("avx512f")]] static double avx512(MessagePassing& self, double momentum) {
    return sweep<8>(self, momentum);
  }
#endif

  static double fastest(MessagePassing& self, double momentum) {
#if defined(__x86_64__)
    if (lanes::widest() == 8) return avx512(self, momentum);
    if (lanes::widest() == 4) return avx2(self, momentum);
#endif
    return sweep<2>(self, momentum);
  }
};

double MessagePassing::sweep() {
  // Nesterov's schedule tends to 1, where the messages overshoot and the bound falls. A fall restarts it.
  constexpr double kMaxMomentum = 0.92;
  const double steps = std::max(run_length_ - 1, 0);
  const double bound = Sweeper::fastest(*this, std::min(kMaxMomentum, steps / (steps + 2)));
  run_length_ = run_length_ > 0 && bound < last_bound_ ? 1 : run_length_ + 1;
  last_bound_ = bound;
  return bound;
}

Choice MessagePassing::decode() const {
  Choice choice(model_.nodes.size());
  Cells scores;
  for (int node = 0; node < count(choice); ++node) {
    const PairwiseModel::Node& own = model_.nodes[node];
    const int stride = own.costs->stride();
    scores.assign(stride, 0);
    lanes::add_scaled<2>(scores.data(), own.costs->row(0), own.weight, stride);
    for (const Port& port : ports(node)) {
      const double* row =
          port.other < node ? port.from_other->row(choice[port.other]) : &messages_[port.mine];
      lanes::add_scaled<2>(scores.data(), row, port.weight, stride);
    }
    choice[node] = argmin(scores.data(), own.states());
  }
  return choice;
}

}  // namespace dtplan::solver
