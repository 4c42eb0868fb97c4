#include "planner/solver/lagrangian/table_algebra.h"

#include <atomic>

#include "planner/base/arithmetic.h"
#include "planner/base/parallel.h"
#include "planner/solver/core/min_plus.h"

namespace dtplan::solver {

int TableAlgebra::expression(const Expression& wanted) {
  return memoized(ids_, wanted, [&] {
    expressions_.push_back(wanted);
    return count(given_) + count(expressions_) - 1;
  });
}

int TableAlgebra::sum(int a, int b, double weight) {
  if (weight == 1 && find(a) != nullptr && find(a)->op == Op::zeros) return b;
  return expression({Op::sum, a, b, -1, weight});
}

int TableAlgebra::transposed(int a) {
  if (find(a) != nullptr && find(a)->op == Op::transposed) return find(a)->a;
  return expression({Op::transposed, a});
}

Table TableAlgebra::compute(const Expression& expression) const {
  if (expression.op == Op::zeros) return {expression.a, expression.b};
  const Table& a = (*this)[expression.a];
  if (expression.op == Op::transposed) return a.transposed();
  if (expression.op == Op::diagonal) return Table::filled(1, a.rows(), [&](int, int j) { return a(j, j); });
  const Table& b = (*this)[expression.b];
  if (expression.op == Op::sum) {
    Table result = a;
    result.add(b, expression.weight);
    return result;
  }
  if (expression.op == Op::folded) {
    Table result(1, b.columns());
    min_plus(a.row(0), b, result.row(0));
    return result;
  }
  const Table& right = (*this)[expression.c];
  Table result(b.columns(), right.columns());
  std::vector<double> weights(b.rows());
  for (int i = 0; i < b.columns(); ++i) {
    for (int x = 0; x < b.rows(); ++x) weights[x] = a(0, x) + b(x, i);
    min_plus(weights.data(), right, result.row(i));
  }
  return result;
}

void TableAlgebra::evaluate(int threads) {
  const int first = count(given_);
  const int total = count(expressions_);
  // Shallow expressions go first, so that a thread seldom waits for an operand.
  std::vector<int> depth(total);
  for (int index = 0; index < total; ++index) {
    for (const int operand : expressions_[index].operands()) {
      if (operand >= first) depth[index] = std::max(depth[index], depth[operand - first] + 1);
    }
  }
  std::vector<int> order = indices(total);
  std::ranges::stable_sort(order, {}, [&](int index) { return depth[index]; });

  enum State : int { pending, done, failed };
  results_.resize(total);
  std::vector<std::atomic<int>> states(total);
  // Most expressions are over in far less time than it takes to start a thread.
  constexpr int kExpressionsWorthAThread = 200;
  parallel_for(total, std::min(threads, 1 + total / kExpressionsWorthAThread), [&](int position) {
    const int index = order[position];
    const auto finish = [&](State state) {
      states[index] = state;
      states[index].notify_all();
    };
    for (const int operand : expressions_[index].operands()) {
      if (operand < first) continue;
      states[operand - first].wait(pending);
      if (states[operand - first] == failed) return finish(failed);
    }
    try {
      results_[index] = compute(expressions_[index]);
    } catch (...) {
      finish(failed);
      throw;
    }
    finish(done);
  });
}

}  // namespace dtplan::solver
