#include <algorithm>
#include <map>

#include "runtime/cpu/blas.h"
#include "runtime/cpu/copying.h"
#include "runtime/cpu/elements.h"
#include "runtime/cpu/primitives.h"

namespace dtplan::runtime::cpu {
namespace {

using Labels = std::vector<int>;

/// The labels of `from` that are in `a` and `b` exactly as `in_a` and `in_b` say.
Labels picked(const Labels& from, const Labels& a, bool in_a, const Labels& b, bool in_b) {
  Labels labels = from;
  std::erase_if(labels, [&](int label) {
    return (std::ranges::count(a, label) > 0) != in_a || (std::ranges::count(b, label) > 0) != in_b;
  });
  return labels;
}

Labels joined(Labels first, const Labels& second, const Labels& third) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

Array arranged(const Array& array, const Labels& has, const Labels& wanted) {
  std::vector<int> order;
  for (const int label : wanted)
    order.push_back(static_cast<int>(std::ranges::find(has, label) - has.begin()));
  return transposed(array, order);
}

struct Sizes {
  int64_t batches, m, n, k;
};

template <class Number>
Array multiply_batches(const Array& lhs, const Array& rhs, const Sizes& sizes, const TensorType& type) {
  const auto [batches, m, n, k] = sizes;
  if (std::max({m, n, k}) > INT32_MAX)
    throw MachineError("a matrix has a side of over 2^31, which BLAS cannot take; use more ranks");
  Array result = Array::allocate(type);
  std::vector<Number> a(m * k);
  std::vector<Number> b(k * n);
  std::vector<Number> c(m * n);
  for (int64_t batch = 0; batch < batches && !c.empty(); ++batch) {
    load<Number>(lhs, batch * m * k, a);
    load<Number>(rhs, batch * k * n, b);
    if (k > 0)
      multiply_matrices(static_cast<int>(m), static_cast<int>(n), static_cast<int>(k), a.data(), b.data(),
                        c.data());
    store<Number>(result, batch * m * n, c);
  }
  return result;
}

}  // namespace

/// Any two-operand einsum is a batch of matrix products, once its dims are in order.
Array run(const prim::Contract& contract, const Launch& launch) {
  const Labels batch = picked(contract.result, contract.lhs, true, contract.rhs, true);
  const Labels rows = picked(contract.result, contract.lhs, true, contract.rhs, false);
  const Labels columns = picked(contract.result, contract.lhs, false, contract.rhs, true);
  const Labels summed = picked(contract.lhs, contract.rhs, true, contract.result, false);
  std::map<int, int64_t> size_of_label;
  for (int operand = 0; operand < 2; ++operand) {
    const Labels& labels = operand == 0 ? contract.lhs : contract.rhs;
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      const int64_t size = launch.operands[operand].shape()[dim];
      if (size_of_label.emplace(labels[dim], size).first->second != size)
        throw Rejection("the shards of its operands do not line up");
    }
  }
  const auto shape_of = [&](const Labels& labels) {
    Shape shape;
    for (const int label : labels) shape.push_back(size_of_label[label]);
    return shape;
  };
  const Sizes sizes{element_count(shape_of(batch)), element_count(shape_of(rows)),
                    element_count(shape_of(columns)), element_count(shape_of(summed))};
  const Array lhs = arranged(launch.operands[0], contract.lhs, joined(batch, rows, summed));
  const Array rhs = arranged(launch.operands[1], contract.rhs, joined(batch, summed, columns));
  const Labels made = joined(batch, rows, columns);
  const TensorType type{shape_of(made), launch.step.type.dtype};
  auto* multiply = type.dtype == DType::float64 ? multiply_batches<double> : multiply_batches<float>;
  if (!is_floating(type.dtype)) multiply = multiply_batches<int64_t>;
  return arranged(multiply(lhs, rhs, sizes, type), made, contract.result);
}

}  // namespace dtplan::runtime::cpu
