#include "planner/solver/lagrangian/bucket_elimination.h"

#include <limits>
#include <queue>

namespace dtplan::solver {

/// A function of the options of some nodes, with the last node's varying fastest.
struct BucketElimination::Factor {
  std::vector<int> scope;
  std::vector<double> values;
};

BucketElimination::BucketElimination(const PairwiseModel& model, std::vector<std::vector<int>> shortlists,
                                     double table_limit)
    : model_(model), shortlists_(std::move(shortlists)) {
  choose_order(table_limit);
}

void BucketElimination::choose_order(double table_limit) {
  const int nodes = count(model_.nodes);
  std::vector<std::vector<int>> neighbours(nodes);
  const auto connect = [&](int a, int b) {
    // Searching the shorter list keeps a node with very many neighbours cheap.
    const bool a_is_shorter = neighbours[a].size() < neighbours[b].size();
    if (std::ranges::count(neighbours[a_is_shorter ? a : b], a_is_shorter ? b : a) > 0) return;
    neighbours[a].push_back(b);
    neighbours[b].push_back(a);
  };
  for (const PairwiseModel::Edge& edge : model_.edges) {
    if (options(edge.u) > 1 && options(edge.v) > 1) connect(edge.u, edge.v);
  }

  using Candidate = std::pair<double, int>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> cheapest;
  std::vector<double> table_size(nodes);
  const auto update = [&](int node) {
    table_size[node] = options(node);
    for (const int other : neighbours[node]) {
      table_size[node] *= options(other);
      if (table_size[node] > table_limit * table_limit) break;
    }
    cheapest.emplace(table_size[node], node);
  };
  const auto remove = [&](int node) {
    table_size[node] = 0;
    for (const int other : neighbours[node]) std::erase(neighbours[other], node);
  };
  for (int node = 0; node < nodes; ++node) {
    if (options(node) > 1) update(node);
  }
  while (!cheapest.empty()) {
    auto [size, node] = cheapest.top();
    cheapest.pop();
    if (size != table_size[node]) continue;
    const std::vector<int>& around = neighbours[node];
    if (size > table_limit && !around.empty()) {
      node = *std::ranges::max_element(around, {}, [&](int other) { return neighbours[other].size(); });
      shortlists_[node].resize(1);
      is_complete_ = false;
    } else {
      order_.push_back(node);
      work_ += size;
      for (size_t a = 0; a < around.size(); ++a) {
        for (size_t b = 0; b < a; ++b) connect(around[a], around[b]);
      }
    }
    remove(node);
    for (const int other : neighbours[node]) update(other);
  }
}

BucketElimination::Factor BucketElimination::eliminate(int node, const std::vector<Factor>& bucket,
                                                       std::vector<int>& best_options) const {
  Factor result;
  size_t cells = 1;
  for (const Factor& factor : bucket) {
    for (const int other : factor.scope) {
      if (other == node || std::ranges::count(result.scope, other) > 0) continue;
      result.scope.push_back(other);
      cells *= options(other);
    }
  }
  // strides[d * factors + f] is how far factor f moves for a step along dim d. The last dim is `node`.
  const size_t factors = bucket.size();
  const size_t dims = result.scope.size();
  std::vector<ptrdiff_t> strides((dims + 1) * factors);
  std::vector<const double*> cursors;
  for (size_t f = 0; f < factors; ++f) {
    ptrdiff_t stride = 1;
    for (auto member = bucket[f].scope.rbegin(); member != bucket[f].scope.rend(); ++member) {
      strides[(std::ranges::find(result.scope, *member) - result.scope.begin()) * factors + f] = stride;
      stride *= options(*member);
    }
    cursors.push_back(bucket[f].values.data());
  }

  result.values.resize(cells);
  best_options.resize(cells);
  std::vector<int> position(dims);
  const ptrdiff_t* own_strides = &strides[dims * factors];
  for (size_t cell = 0; cell < cells; ++cell) {
    double least = std::numeric_limits<double>::infinity();
    for (int option = 0; option < options(node); ++option) {
      double total = 0;
      for (size_t f = 0; f < factors; ++f) total += cursors[f][option * own_strides[f]];
      if (total < least) best_options[cell] = option;
      least = std::min(least, total);
    }
    result.values[cell] = least;
    for (size_t dim = dims; dim-- > 0;) {
      const bool wraps = ++position[dim] == options(result.scope[dim]);
      const ptrdiff_t steps = wraps ? 1 - position[dim] : 1;
      for (size_t f = 0; f < factors; ++f) cursors[f] += steps * strides[dim * factors + f];
      if (!wraps) break;
      position[dim] = 0;
    }
  }
  return result;
}

Choice BucketElimination::solve() const {
  const int nodes = count(model_.nodes);
  std::vector<int> turn(nodes);
  for (int index = 0; index < count(order_); ++index) turn[order_[index]] = index;
  std::vector<std::vector<Factor>> buckets(nodes);
  const auto file = [&](Factor factor) {
    std::erase_if(factor.scope, [&](int node) { return options(node) == 1; });
    if (factor.scope.empty()) return;
    buckets[*std::ranges::min_element(factor.scope, {}, [&](int node) { return turn[node]; })].push_back(
        std::move(factor));
  };
  for (int node = 0; node < nodes; ++node) {
    Factor factor{{node}, {}};
    const PairwiseModel::Node& own = model_.nodes[node];
    for (const int state : shortlists_[node]) factor.values.push_back(own.weight * (*own.costs)(0, state));
    file(std::move(factor));
  }
  for (const PairwiseModel::Edge& edge : model_.edges) {
    Factor factor{{edge.u, edge.v}, {}};
    factor.values.reserve(shortlists_[edge.u].size() * shortlists_[edge.v].size());
    for (const int a : shortlists_[edge.u]) {
      for (const int b : shortlists_[edge.v]) factor.values.push_back(edge.weight * (*edge.from_u)(a, b));
    }
    file(std::move(factor));
  }

  std::vector<std::vector<int>> best_options(nodes);
  std::vector<std::vector<int>> depends_on(nodes);
  for (const int node : order_) {
    Factor result = eliminate(node, buckets[node], best_options[node]);
    buckets[node] = {};
    depends_on[node] = result.scope;
    file(std::move(result));
  }
  Choice choice(nodes);
  for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
    size_t cell = 0;
    for (const int other : depends_on[*node]) cell = cell * options(other) + choice[other];
    choice[*node] = best_options[*node][cell];
  }
  for (int node = 0; node < nodes; ++node) choice[node] = shortlists_[node][choice[node]];
  return choice;
}

}  // namespace dtplan::solver
