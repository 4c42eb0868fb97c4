#include "planner/sharding/factor_rule.h"

#include <algorithm>
#include <numeric>

namespace dtplan {
namespace {

/// Fills in the rule of one equation. It starts with every dim whole.
class RuleWriter {
 public:
  RuleWriter(const Body& body, const Equation& equation)
      : body_(body), equation_(equation), result_(count(equation.operands)) {
    for (int operand = 0; operand <= result_; ++operand) rule_.dims.emplace_back(shape(operand).size());
  }
  FactorRule take() { return std::move(rule_); }

  void operator()(const prim::Input& /*input*/) { elementwise(); }
  void operator()(const prim::Constant& /*constant*/) { elementwise(); }
  void operator()(const prim::Iota& /*iota*/) { elementwise(); }
  void operator()(const prim::Random& /*random*/) { elementwise(); }
  void operator()(const prim::Map& /*map*/) { elementwise(); }
  void operator()(const prim::Cast& /*cast*/) { elementwise(); }
  void operator()(const prim::Broadcast& /*broadcast*/) { elementwise(); }
  void operator()(const prim::Opaque& /*opaque*/) {}

  void operator()(const prim::Bitcast& /*bitcast*/) { elementwise(); }
  void operator()(const prim::Scan& scan) { elementwise_but(scan.dim); }
  void operator()(const prim::Sort& sort) { elementwise_but(sort.dim); }

  void operator()(const prim::Linalg& linalg) {
    same_dims();
    for (int operand = 0; operand <= result_; ++operand) {
      rule_.dims[operand].end()[-2] = {};
      // Each right-hand side is solved for by itself.
      if (!linalg.is_solve() || operand < result_ - 1) rule_.dims[operand].back() = {};
    }
  }

  void operator()(const prim::Custom& custom) {
    const prim::CustomKernel& kernel = *custom.kernel;
    for (const auto& [label, size] : kernel.sizes) {
      const int factor = count(rule_.factors);
      rule_.factors.push_back({size, kernel.reduction});
      for (int operand = 0; operand <= result_; ++operand) {
        const std::vector<int>& labels =
            operand < result_ ? kernel.inputs[operand] : kernel.results[custom.result];
        const auto dim = std::ranges::find(labels, label) - labels.begin();
        if (dim == count(labels) || shape(operand)[dim] != size) continue;
        rule_.dims[operand][dim] = {factor};
        if (operand == result_) rule_.factors[factor].reduction.reset();
      }
    }
  }

  void operator()(const prim::Reduce& reduce) {
    add_factors_of(0);
    int kept = 0;
    for (int dim = 0; dim < rank(0); ++dim) {
      if (std::ranges::binary_search(reduce.dims, dim)) {
        rule_.factors[dim].reduction = reduce.reduction;
      } else {
        rule_.dims[result_][kept++] = {dim};
      }
    }
  }

  void operator()(const prim::Contract& contract) {
    int operand = 0;
    for (const std::vector<int>* labels : {&contract.lhs, &contract.rhs, &contract.result}) {
      for (int dim = 0; dim < count(*labels); ++dim) {
        const int label = (*labels)[dim];
        rule_.factors.resize(std::max(count(rule_.factors), label + 1));
        rule_.factors[label] = {shape(operand)[dim],
                                operand == result_ ? std::nullopt : std::optional(Reduction{})};
        rule_.dims[operand][dim] = {label};
      }
      ++operand;
    }
  }

  /// One factor, the flat index, of which each dim is a stretch.
  void operator()(const prim::Reshape& /*reshape*/) {
    if (element_count(shape(0)) == 0 || rank(0) == 0 || rank(result_) == 0) return;
    rule_.factors.push_back({element_count(shape(0))});
    for (const int operand : {0, result_}) {
      const Shape strides = strides_of(shape(operand));
      for (int dim = 0; dim < rank(operand); ++dim) rule_.dims[operand][dim] = {0, strides[dim]};
    }
  }

  void operator()(const prim::Transpose& transpose) {
    add_factors_of(0);
    for (int dim = 0; dim < rank(result_); ++dim) rule_.dims[result_][dim] = {transpose.order[dim]};
  }

  void operator()(const prim::Slice& slice) {
    same_dims();
    rule_.factors[slice.dim].alignment = std::gcd(slice.start, shape(0)[slice.dim]);
    if (slice.step != 1) rule_.dims[0][slice.dim] = rule_.dims[result_][slice.dim] = {};
  }

  void operator()(const prim::Concat& /*concat*/) { same_dims(); }

  void operator()(const prim::Gather& gather) {
    add_factors_of(result_);
    for (int index = 1; index < result_; ++index) follow(index, result_);
    // Each rank looks up the rows that it holds, and gives zeros for the rest.
    address(0, gather.addressing,
            Reduction{equation_.type.dtype == DType::boolean ? Reduction::max : Reduction::sum});
  }

  void operator()(const prim::Scatter& scatter) {
    add_factors_of(0);
    const int indices_end = scatter.combine ? result_ : result_ - 1;
    for (int index = 1; index < indices_end; ++index) follow(index, 0);
    address(result_, scatter.addressing, std::nullopt);
    if (!scatter.combine) rule_.dims[indices_end] = rule_.dims[result_];
    for (int dim = 0; dim < rank(0); ++dim) {
      if (std::ranges::count(scatter.addressing, dim) > 0) continue;
      rule_.factors[dim].reduction = scatter.combine;
      if (scatter.combine) continue;
      // Overwrites from different ranks have no order.
      for (int operand = 0; operand < indices_end; ++operand) rule_.dims[operand][dim] = {};
    }
  }

  void operator()(const prim::Route& /*route*/) {
    rule_.factors = {{shape(0)[0]}, {shape(0)[1], std::nullopt, true}, {shape(0).back()}};
    for (int operand = 0; operand <= result_; ++operand) rule_.dims[operand][0] = {0};
    for (const int operand : {0, 1, result_}) rule_.dims[operand][prim::Route::kBlockDim] = {1};
    rule_.dims[0].back() = rule_.dims[result_].back() = {2};
  }

 private:
  const Shape& shape(int operand) const {
    return (operand == result_ ? equation_ : body_.equations[equation_.operands[operand]]).type.shape;
  }
  int rank(int operand) const { return count(shape(operand)); }

  /// Makes factor d of the rule stand for dim d of `operand`.
  void add_factors_of(int operand) {
    for (int dim = 0; dim < rank(operand); ++dim) {
      rule_.factors.push_back({shape(operand)[dim]});
      rule_.dims[operand][dim] = {dim};
    }
  }

  /// Ties `operand` to the `leader` that it broadcasts to. A dim that is repeated stays whole.
  void follow(int operand, int leader) {
    const int skipped = rank(leader) - rank(operand);
    for (int dim = 0; dim < rank(operand); ++dim) {
      if (shape(operand)[dim] == shape(leader)[skipped + dim])
        rule_.dims[operand][dim] = rule_.dims[leader][skipped + dim];
    }
  }

  void elementwise() {
    add_factors_of(result_);
    for (int operand = 0; operand < result_; ++operand) follow(operand, result_);
  }

  void elementwise_but(int whole) {
    elementwise();
    rule_.dims[0][whole] = rule_.dims[result_][whole] = {};
  }

  /// Dim d of every operand is factor d, even where sizes differ: a split must then fit them all.
  void same_dims() {
    add_factors_of(result_);
    for (int operand = 0; operand < result_; ++operand) rule_.dims[operand] = rule_.dims[result_];
  }

  void address(int table, const std::vector<int>& addressing, std::optional<Reduction> if_indexed) {
    for (int dim = 0; dim < rank(table); ++dim) {
      const bool indexed = addressing[dim] == prim::kIndexed;
      rule_.dims[table][dim] = {indexed ? count(rule_.factors) : addressing[dim]};
      if (indexed) rule_.factors.push_back({shape(table)[dim], if_indexed});
    }
  }

  const Body& body_;
  const Equation& equation_;
  int result_;
  FactorRule rule_;
};

}  // namespace

FactorRule factor_rule(const Body& body, const Equation& equation) {
  RuleWriter writer(body, equation);
  std::visit(writer, equation.primitive);
  return writer.take();
}

}  // namespace dtplan
