#include "planner/models/decoder/functions.h"

#include <numeric>

namespace dtplan::models {
namespace {

template <class Pull>
Var unary(const std::string& op, Var x, std::vector<Arg> arguments, Pull pull) {
  arguments.emplace_back("self", x);
  const Var result = x.tape->call(op, arguments);
  return x.tape->with_gradient(result, {x}, [=](Var gradient, int) { return pull(gradient, result); });
}

/// Undoes broadcasting and promotion.
Var reduced_like(Var gradient, Var operand) {
  const int added = count(gradient.shape()) - count(operand.shape());
  Shape dims;
  for (int dim = 0; dim < count(gradient.shape()); ++dim) {
    if (dim < added || operand.size(dim - added) != gradient.size(dim)) dims.push_back(dim);
  }
  if (!dims.empty())
    gradient = operand.tape->call("sum.dim_IntList", {{"self", gradient}, {"dim", dims}, {"keepdim", true}});
  return cast(view(gradient, operand.shape()), operand.dtype());
}

Var product(Var a, Var b) { return a.tape->call("mm", {{"self", a}, {"mat2", b}}); }

}  // namespace

Var view(Var x, const Shape& shape) {
  if (x.shape() == shape) return x;
  // As transformers does, it leaves the number of heads open, which tells `emit` that shards can pass here.
  Shape sizes = shape;
  const auto [fewer, more] = std::minmax({shape.size(), x.shape().size()});
  if (fewer == 3 && more == 4 && shape[0] == x.size(0) && shape[1] == x.size(1)) sizes[2] = -1;
  return unary("view", x, {{"size", sizes}}, [x](Var gradient, Var) { return view(gradient, x.shape()); });
}

Var transpose(Var x, int first, int second) {
  Shape order(x.shape().size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[first], order[second]);
  return unary("permute", x, {{"dims", order}},
               [=](Var gradient, Var) { return transpose(gradient, first, second); });
}

Var slice(Var x, int64_t start, int64_t end) {
  const std::vector<Arg> range = {{"dim", int64_t{-1}}, {"start", start}, {"end", end}};
  return unary("slice.Tensor", x, range, [=](Var gradient, Var) {
    const Var zeros = x.tape->call("full", {{"size", x.shape()}, {"fill_value", 0.0}, {"dtype", x.dtype()}});
    std::vector<Arg> arguments = range;
    arguments.insert(arguments.end(), {{"self", zeros}, {"src", gradient}});
    return x.tape->call("slice_scatter", arguments);
  });
}

Var concat(Var left, Var right) {
  const Var joined = left.tape->call("cat", {{"tensors", std::vector{left, right}}, {"dim", int64_t{-1}}});
  return left.tape->with_gradient(joined, {left, right}, [=](Var gradient, int operand) {
    return operand == 0 ? slice(gradient, 0, left.size(-1)) : slice(gradient, left.size(-1), joined.size(-1));
  });
}

Var cast(Var x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return unary("_to_copy", x, {{"dtype", dtype}},
               [x](Var gradient, Var) { return cast(gradient, x.dtype()); });
}

Var widened(Var x) { return cast(x, x.dtype() == DType::float64 ? DType::float64 : DType::float32); }

Var with_copied_gradient(Var x) {
  if (!x.varies) return x;
  return unary("alias", x, {}, [x](Var gradient, Var) {
    return x.tape->call("clone", {{"self", gradient}});
  });
}

Var operator-(Var x) {
  return unary("neg", x, {}, [](Var gradient, Var) { return -gradient; });
}

Var operator+(Var a, Var b) {
  return a.tape->with_gradient(
      a.tape->call("add.Tensor", {{"self", a}, {"other", b}}), {a, b},
      [=](Var gradient, int operand) { return reduced_like(gradient, operand == 0 ? a : b); });
}

Var operator*(Var a, Var b) {
  return a.tape->with_gradient(
      a.tape->call("mul.Tensor", {{"self", a}, {"other", b}}), {a, b}, [=](Var gradient, int operand) {
        return operand == 0 ? reduced_like(gradient * b, a) : reduced_like(gradient * a, b);
      });
}

Var operator+(Var x, double number) {
  return unary("add.Scalar", x, {{"other", number}}, [](Var gradient, Var) { return gradient; });
}

Var operator*(Var x, double number) {
  return unary("mul.Scalar", x, {{"other", number}}, [=](Var gradient, Var) { return gradient * number; });
}

Var power(Var x, double exponent) {
  return unary("pow.Tensor_Scalar", x, {{"exponent", exponent}},
               [=](Var gradient, Var) { return gradient * (power(x, exponent - 1) * exponent); });
}

Var rsqrt(Var x) {
  return unary("rsqrt", x, {}, [](Var gradient, Var result) {
    const Var cube = power(result, 3);
    return gradient * -0.5 * cube;
  });
}

Var mean(Var x) {
  return unary("mean.dim", x, {{"dim", Shape{-1}}, {"keepdim", true}}, [x](Var gradient, Var) {
    const Var spread = x.tape->call("expand", {{"self", gradient}, {"size", x.shape()}});
    return x.tape->call("div.Scalar", {{"self", spread}, {"other", x.size(-1)}});
  });
}

Var project(Var x, Var weight, Var bias) {
  Tape& tape = *x.tape;
  Shape shape = x.shape();
  const Var rows = view(x, {element_count(shape) / shape.back(), shape.back()});
  const Var result = bias.id == kNone
                         ? product(rows, weight)
                         : tape.call("addmm", {{"self", bias}, {"mat1", rows}, {"mat2", weight}});
  const auto pull = [=](Var gradient, int operand) {
    if (operand == 0) return product(gradient, transpose(weight, 0, 1));
    if (operand == 1) return transpose(product(transpose(gradient, 0, 1), rows), 0, 1);
    return reduced_like(gradient, bias);
  };
  shape.back() = weight.size(1);
  return view(tape.with_gradient(result, {rows, weight, bias}, pull), shape);
}

}  // namespace dtplan::models
