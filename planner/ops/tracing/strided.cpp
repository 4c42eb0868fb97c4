#include "planner/ops/tracing/strided.h"

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/ops/tracing/call.h"

namespace dtplan {
namespace {

/// Follows a layout through the equations of a view. A view that is written as a look-up, as `diagonal` and
/// `unfold` are, has indices that are affine in the position. So an index tensor is described as a layout is,
/// by an offset and a stride for each dim, and a look-up composes the two.
class LayoutRule {
 public:
  LayoutRule(const Body& body, const Equation& equation, const std::vector<std::optional<Strided>>& earlier)
      : body_(body), equation_(equation), earlier_(earlier) {}

  using Result = std::optional<Strided>;

  Result operator()(const prim::Constant& constant) const { return Strided{{}, constant.integer}; }
  Result operator()(const prim::Iota& /*iota*/) const { return Strided{{1}}; }
  Result operator()(const prim::Cast& /*cast*/) const { return operand(0); }
  Result operator()(const prim::Bitcast& /*bitcast*/) const { return operand(0); }
  Result operator()(const prim::Broadcast& /*broadcast*/) const { return broadcast(0); }

  Result operator()(const prim::Reshape& /*reshape*/) const {
    const Shape& source = body_.equations[equation_.operands[0]].type.shape;
    const std::optional<Shape> strides = reshaped_strides(source, operand(0).strides, equation_.type.shape);
    return strides ? Result({*strides, operand(0).offset}) : std::nullopt;
  }

  Result operator()(const prim::Transpose& transposed) const {
    Strided layout{{}, operand(0).offset};
    for (const int dim : transposed.order) layout.strides.push_back(operand(0).strides[dim]);
    return layout;
  }

  Result operator()(const prim::Slice& sliced) const {
    Strided layout = operand(0);
    int64_t& stride = layout.strides[sliced.dim];
    layout.offset = checked_add(layout.offset, checked_mul(sliced.start, stride));
    stride = checked_mul(stride, sliced.step);
    return layout;
  }

  Result operator()(const prim::Map& map) const {
    if (map.function == prim::Function::add) return plus(broadcast(0), broadcast(1), 1);
    if (map.function != prim::Function::mul || !operand(1).strides.empty()) return std::nullopt;
    return plus({Shape(equation_.type.rank())}, broadcast(0), operand(1).offset);
  }

  Result operator()(const prim::Gather& gather) const {
    const Strided& table = operand(0);
    Strided layout{Shape(equation_.type.rank()), table.offset};
    for (int dim = 0, index = 1; dim < count(table.strides); ++dim) {
      if (gather.addressing[dim] == prim::kIndexed) {
        layout = plus(layout, broadcast(index++), table.strides[dim]);
      } else {
        layout.strides[gather.addressing[dim]] += table.strides[dim];
      }
    }
    return layout;
  }

  Result operator()(const auto& /*other*/) const { return std::nullopt; }

 private:
  const Strided& operand(int index) const { return *earlier_[equation_.operands[index]]; }

  Strided broadcast(int index) const {
    Strided layout = operand(index);
    layout.strides.insert(layout.strides.begin(), equation_.type.rank() - count(layout.strides), 0);
    return layout;
  }

  static Strided plus(Strided sum, const Strided& term, int64_t times) {
    sum.offset = checked_add(sum.offset, checked_mul(term.offset, times));
    for (int dim = 0; dim < count(sum.strides); ++dim)
      sum.strides[dim] = checked_add(sum.strides[dim], checked_mul(term.strides[dim], times));
    return sum;
  }

  const Body& body_;
  const Equation& equation_;
  const std::vector<std::optional<Strided>>& earlier_;
};

}  // namespace

int64_t last_position(const Shape& shape, const Strided& layout) {
  require(shape.size() == layout.strides.size() &&
              std::ranges::all_of(layout.strides, [](int64_t stride) { return stride >= 0; }),
          "size {} needs one stride a dim, none negative", to_string(shape));
  require(layout.offset >= 0, "a storage offset cannot be {}", layout.offset);
  int64_t last = layout.offset;
  for (int dim = 0; dim < count(shape); ++dim)
    last = checked_add(last, checked_mul(std::max<int64_t>(shape[dim] - 1, 0), layout.strides[dim]));
  require(last < limits::kTensorElements, "strides {} reach past 2^48 elements, the limit",
          to_string(layout.strides));
  return last;
}

std::vector<int64_t> storage_order(const Shape& strides) {
  Dims order = all_dims(count(strides));
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return strides[dim]; });
  return order;
}

Shape dense_strides(const Shape& shape, const std::vector<int64_t>& order) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= shape[*dim];
  }
  return strides;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  const Shape dense = dense_strides(shape, storage_order(strides));
  for (int dim = 0; dim < count(shape); ++dim) {
    if (shape[dim] != 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

std::vector<std::optional<Strided>> view_layouts(const Body& body, const Strided& input) {
  const int viewed = body.first_read_slot();
  std::vector<std::optional<Strided>> layouts(body.equations.size());
  for (int value = viewed; value < count(body.equations); ++value) {
    const Equation& equation = body.equations[value];
    if (!std::ranges::all_of(equation.operands, [&](int operand) { return layouts[operand].has_value(); }))
      continue;
    std::optional<Strided>& layout = layouts[value];
    layout = value == viewed ? input : std::visit(LayoutRule(body, equation, layouts), equation.primitive);
    // Nothing steps along a dim of size 1, and a stride of 0 lets it broadcast.
    for (int dim = 0; layout && dim < equation.type.rank(); ++dim) {
      if (equation.type.shape[dim] == 1) layout->strides[dim] = 0;
    }
  }
  std::vector<std::optional<Strided>> results;
  for (const int result : body.results) results.push_back(layouts[result]);
  return results;
}

}  // namespace dtplan
