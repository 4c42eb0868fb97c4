#pragma once

#include <array>
#include <vector>

#include "planner/solver/core/table.h"

namespace dtplan::solver {

/// Builds expressions over tables, and evaluates each distinct one once.
/// Repeated blocks of a graph ask for the same expressions, so all but the first block cost only look-ups.
class TableAlgebra {
 public:
  /// `given` has the first ids, and must outlive this.
  explicit TableAlgebra(const std::vector<Table>& given) : given_(given) {}

  int zeros(int rows, int columns) { return expression({Op::zeros, rows, columns}); }
  /// a + weight * b
  int sum(int a, int b, double weight = 1);
  int transposed(int a);
  /// The diagonal, as a row.
  int diagonal(int a) { return expression({Op::diagonal, a}); }
  /// The row out(j) = min over x of unary(x) + edge(x, j).
  int folded(int unary, int edge) { return expression({Op::folded, unary, edge}); }
  /// out(i, j) = min over x of unary(x) + left(x, i) + right(x, j).
  int bridged(int unary, int left, int right) { return expression({Op::bridged, unary, left, right}); }

  /// Evaluates every expression. Call it once, after the last one is built.
  void evaluate(int threads);
  const Table& operator[](int id) const { return is_given(id) ? given_[id] : results_[id - given_.size()]; }

 private:
  enum class Op : uint8_t { zeros, sum, transposed, diagonal, folded, bridged };
  struct Expression {
    Op op;
    int a = -1, b = -1, c = -1;
    double weight = 0;

    std::array<int, 3> operands() const {
      return op == Op::zeros ? std::array{-1, -1, -1} : std::array{a, b, c};
    }
    uint64_t hash() const { return mix(Hash{}(std::array{static_cast<int>(op), a, b, c}), Hash{}(weight)); }
    bool operator==(const Expression&) const = default;
  };

  bool is_given(int id) const { return id < static_cast<int>(given_.size()); }
  /// Null for a given table.
  const Expression* find(int id) const { return is_given(id) ? nullptr : &expressions_[id - given_.size()]; }
  int expression(const Expression& wanted);
  Table compute(const Expression& expression) const;

  const std::vector<Table>& given_;
  std::vector<Expression> expressions_;
  HashMap<Expression, int> ids_;
  std::vector<Table> results_;
};

}  // namespace dtplan::solver
