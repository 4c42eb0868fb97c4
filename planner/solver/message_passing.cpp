#include "planner/solver/message_passing.h"

#include "planner/solver/min_plus.h"

namespace dtplan::solver {
namespace {

void add_scaled(double* target, const double* source, double scale, int n) {
  for (int i = 0; i < n; ++i) target[i] += scale * source[i];
}

}  // namespace

MessagePassing::MessagePassing(const PairwiseModel& model)
    : model_(model),
      earlier_(model.nodes.size()),
      later_(model.nodes.size()),
      message_start_{0},
      belief_start_{0} {
  for (const PairwiseModel::Node& node : model.nodes) {
    belief_start_.push_back(belief_start_.back() + node.states());
    negated_.resize(std::max(count(negated_), node.states()));
  }
  for (const PairwiseModel::Edge& edge : model.edges) {
    const size_t to_u = message_start_.back();
    const size_t to_v = to_u + edge.from_v->stride();
    message_start_.push_back(to_v + edge.from_u->stride());
    (edge.u < edge.v ? later_ : earlier_)[edge.u].push_back({edge.from_v, to_u, to_v, edge.v, edge.weight});
    (edge.u < edge.v ? earlier_ : later_)[edge.v].push_back({edge.from_u, to_v, to_u, edge.u, edge.weight});
  }
  messages_.resize(message_start_.back());
  beliefs_.resize(belief_start_.back());
}

double MessagePassing::visit(int node, const std::vector<Port>& incoming, const std::vector<Port>& outgoing) {
  const PairwiseModel::Node& own = model_.nodes[node];
  const int states = own.states();
  double* belief = &beliefs_[belief_start_[node]];
  for (int state = 0; state < states; ++state) belief[state] = own.weight * (*own.costs)(0, state);
  double weight_in = 0;
  double weight_out = 0;
  for (const Port& port : incoming) {
    const double* theirs = &messages_[port.theirs];
    for (int state = 0; state < port.from_other->rows(); ++state) negated_[state] = -theirs[state];
    min_plus(negated_.data(), *port.from_other, &messages_[port.mine]);
    add_scaled(belief, &messages_[port.mine], port.weight, states);
    weight_in += port.weight;
  }
  for (const Port& port : outgoing) {
    add_scaled(belief, &messages_[port.mine], port.weight, states);
    weight_out += port.weight;
  }
  // The least belief stays with the node, which keeps the messages small.
  const double least = belief[argmin(belief, states)];
  for (int state = 0; state < states; ++state) belief[state] -= least;
  for (const Port& port : outgoing)
    add_scaled(&messages_[port.mine], belief, -1 / std::max(weight_in, weight_out), states);
  return least;
}

double MessagePassing::sweep() {
  const int nodes = count(model_.nodes);
  for (int node = 0; node < nodes; ++node) visit(node, earlier_[node], later_[node]);
  // Each edge's last update leaves its least remaining cost at zero, so the nodes hold the whole bound.
  double bound = model_.constant;
  for (int node = nodes - 1; node >= 0; --node) bound += visit(node, later_[node], earlier_[node]);
  return bound;
}

Choice MessagePassing::decode() const {
  Choice choice(model_.nodes.size());
  std::vector<double> scores;
  for (int node = 0; node < count(choice); ++node) {
    const PairwiseModel::Node& own = model_.nodes[node];
    const int states = own.states();
    scores.assign(states, 0);
    add_scaled(scores.data(), own.costs->row(0), own.weight, states);
    for (const Port& port : earlier_[node])
      add_scaled(scores.data(), port.from_other->row(choice[port.other]), port.weight, states);
    for (const Port& port : later_[node])
      add_scaled(scores.data(), &messages_[port.mine], port.weight, states);
    choice[node] = argmin(scores.data(), states);
  }
  return choice;
}

}  // namespace dtplan::solver
