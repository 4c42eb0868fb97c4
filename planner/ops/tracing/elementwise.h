#pragma once

#include <limits>

#include "planner/ops/tracing/value.h"

/// Arithmetic on values, with PyTorch's broadcasting and type promotion.
namespace dtplan {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// As torch.result_type.
DType result_type(const std::vector<Value>& values);
/// `dtype` if it is floating point, else the default float32.
DType floating_type(DType dtype);

/// Does nothing if `x` has that dtype already.
Value cast(Value x, DType dtype);
/// `x` in its compute type: float32 for the narrower floats.
Value widen(Value x);
/// A result with storage of its own. A body made only of views would otherwise share its input's.
Value copy(Value x);

/// Promotes the operands, and applies any function but `where`.
Value apply(prim::Function function, Value x);
Value apply(prim::Function function, Value a, Value b);
Value where(Value condition, Value if_true, Value if_false);

Value operator-(Value x);
/// Logical for bool, bitwise for integers.
Value operator~(Value x);
Value operator&(Value a, Value b);
Value operator|(Value a, Value b);
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
/// Truncates if both are integers.
Value operator/(Value a, Value b);
Value operator%(Value a, Value b);
Value operator<(Value a, Value b);
Value operator<=(Value a, Value b);
Value operator>(Value a, Value b);
Value operator>=(Value a, Value b);
Value equal(Value a, Value b);
Value is_nan(Value x);

/// The same bits as another dtype of the same size.
Value bitcast(Value x, DType dtype);
/// -1, 0 or 1, and 0 for NaN.
Value sign(Value x);
Value floor(Value x);
Value log1p(Value x);
Value abs(Value x);
Value exp(Value x);
Value log(Value x);
Value sqrt(Value x);
Value tanh(Value x);
Value erf(Value x);
Value sigmoid(Value x);
Value pow(Value base, Value exponent);
/// These two propagate NaN.
Value maximum(Value a, Value b);
Value minimum(Value a, Value b);

/// Whether `x` is a constant that equals `number`.
bool is_constant(Value x, double number);

}  // namespace dtplan
