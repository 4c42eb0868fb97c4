#include "runtime/check/comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

Shape position_of(int64_t flat, const Shape& shape) {
  Shape position(shape.size());
  for (int dim = count(shape) - 1; dim >= 0; flat /= shape[dim--]) position[dim] = flat % shape[dim];
  return position;
}

}  // namespace

double Tolerance::share_for(DType dtype) {
  if (is_float8(dtype)) return 0.15;
  if (dtype == DType::bfloat16) return 4e-2;
  if (dtype == DType::float16) return 1e-2;
  return dtype == DType::float32 ? 2e-4 : 1e-9;
}

double largest_finite_magnitude(const Array& array) {
  double largest = 0;
  for (const double number : numbers_of<double>(array)) {
    if (std::isfinite(number)) largest = std::max(largest, std::abs(number));
  }
  return largest;
}

Difference compare(const Array& got, const Array& wanted, const Tolerance& tolerance) {
  // JSON has no infinity, so a NaN or an infinity in the wrong place counts as the largest error there is.
  constexpr double kWorst = std::numeric_limits<double>::max();
  if (got.type != wanted.type)
    return {kWorst, kWorst, fmt::format("it is {}, not {}", to_string(got.type), to_string(wanted.type))};
  const double scale =
      std::max({largest_finite_magnitude(wanted), tolerance.least_scale, std::numeric_limits<double>::min()});
  return with_number_type(got.type.dtype, [&]<class Number>(Number) {
    const std::vector<Number> have = numbers_of<Number>(got);
    const std::vector<Number> want = numbers_of<Number>(wanted);
    Difference difference;
    for (size_t i = 0; i < have.size(); ++i) {
      if (have[i] == want[i] || (std::isnan(have[i]) && std::isnan(want[i]))) continue;
      const double error = std::abs(static_cast<double>(have[i]) - static_cast<double>(want[i]));
      const double relative = std::isfinite(error)
                                  ? std::min(kWorst, error / (std::abs(static_cast<double>(want[i])) + scale))
                                  : kWorst;
      difference.max_abs_error = std::max(difference.max_abs_error, std::isfinite(error) ? error : kWorst);
      difference.max_rel_error = std::max(difference.max_rel_error, relative);
      if (difference.complaint.empty() && (std::is_integral_v<Number> || relative > tolerance.share)) {
        difference.complaint =
            fmt::format("element {} is {}, not {}",
                        to_string(position_of(static_cast<int64_t>(i), got.shape())), have[i], want[i]);
      }
    }
    return difference;
  });
}

}  // namespace dtplan::runtime
