#include "runtime/host/batched_matmul.h"

#include <algorithm>
#include <map>

namespace dtplan::runtime {
namespace {

using Labels = std::vector<int>;

bool has(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }

Labels joined(Labels first, const Labels& second, const Labels& third) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

std::vector<int> order_between(const Labels& held, const Labels& wanted) {
  std::vector<int> order;
  for (const int label : wanted)
    order.push_back(static_cast<int>(std::ranges::find(held, label) - held.begin()));
  return order;
}

void note_sizes(std::map<int, int64_t>& sizes, const Labels& labels, const Shape& shape) {
  for (size_t dim = 0; dim < labels.size(); ++dim) {
    if (sizes.emplace(labels[dim], shape[dim]).first->second != shape[dim])
      throw Rejection("the shards of its operands do not line up");
  }
}

}  // namespace

BatchedMatmul as_batched_matmul(const prim::Contract& contract, const Shape& lhs, const Shape& rhs) {
  std::map<int, int64_t> sizes;
  note_sizes(sizes, contract.lhs, lhs);
  note_sizes(sizes, contract.rhs, rhs);
  const auto shape_of = [&](const Labels& labels) {
    Shape shape;
    for (const int label : labels) shape.push_back(sizes.at(label));
    return shape;
  };
  Labels batch, rows, columns, summed;
  for (const int label : contract.result)
    (!has(contract.rhs, label) ? rows : has(contract.lhs, label) ? batch : columns).push_back(label);
  for (const int label : contract.lhs) {
    if (!has(contract.result, label)) summed.push_back(label);
  }
  const Labels made = joined(batch, rows, columns);
  return {.batches = element_count(shape_of(batch)),
          .m = element_count(shape_of(rows)),
          .n = element_count(shape_of(columns)),
          .k = element_count(shape_of(summed)),
          .lhs_order = order_between(contract.lhs, joined(batch, rows, summed)),
          .rhs_order = order_between(contract.rhs, joined(batch, summed, columns)),
          .output_shape = shape_of(made),
          .result_order = order_between(made, contract.result)};
}

}  // namespace dtplan::runtime
