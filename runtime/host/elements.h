#pragma once

#include <span>
#include <vector>

#include "planner/ir/array.h"

/// Host arrays as numbers. Kernels compute in double or int64_t, and round or wrap when they store.
namespace dtplan::runtime {

/// For Number = double, float or int64_t: converts the elements from `first` on.
template <class Number>
void load(const Array& array, int64_t first, std::span<Number> out);
template <class Number>
void store(const Array& array, int64_t first, std::span<const Number> values);

template <class Number>
std::vector<Number> numbers_of(const Array& array) {
  std::vector<Number> numbers(array.elements());
  load<Number>(array, 0, numbers);
  return numbers;
}

template <class Number>
Array array_of(TensorType type, const std::vector<Number>& numbers) {
  Array array = Array::allocate(std::move(type));
  store<Number>(array, 0, numbers);
  return array;
}

/// Calls `work` with a zero of the type that `dtype` is computed in.
template <class Work>
decltype(auto) with_number_type(DType dtype, Work&& work) {
  return is_floating(dtype) ? work(double{}) : work(int64_t{});
}

}  // namespace dtplan::runtime
