#include "runtime/check/rounding_noise.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/philox.h"
#include "runtime/cpu/ranks.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

/// A scalar has one sample a run. The largest of 8 is under half of their deviation once in 2,000 times.
constexpr int kRuns = 8;

/// 2^-p for a float of p significant bits, and 0 for a type that does not round.
double unit_roundoff(DType dtype) {
  using enum DType;
  static const std::map<DType, int> kSignificantBits = {{float8_e5m2, 3}, {float8_e4m3fn, 4}, {bfloat16, 8},
                                                        {float16, 11},    {float32, 24},      {float64, 53}};
  return is_floating(dtype) ? std::ldexp(1.0, -kSignificantBits.at(dtype)) : 0;
}

bool depends_on_order(const Equation& equation) {
  const auto rounds = [](const Reduction& reduction) {
    return reduction.kind != Reduction::max && reduction.kind != Reduction::min;
  };
  if (const auto* reduce = equation.as<prim::Reduce>()) return rounds(reduce->reduction);
  if (const auto* scan = equation.as<prim::Scan>()) return rounds(scan->reduction);
  if (const auto* scatter = equation.as<prim::Scatter>())
    return scatter->combine && rounds(*scatter->combine);
  return equation.as<prim::Contract>() != nullptr;
}

bool is_discrete(const Equation& equation) {
  using enum prim::Function;
  const auto* map = equation.as<prim::Map>();
  return !is_floating(equation.type.dtype) ||
         (map != nullptr && std::ranges::count(std::array{floor, ceil, round, trunc}, map->function) > 0);
}

/// Its first run is undisturbed.
class JitteredBackend : public cpu::LoneBackend {
 public:
  explicit JitteredBackend(const Program& program) : program_(program) {}

  void start_next_run() {
    ++run_;
    next_discrete_ = 0;
  }

  /// An op may sum in a wider type than it stores, but a partial sum is stored before it is added.
  void begin_command(int index) override {
    stored_roundoff_ = 0;
    const auto* op = program_.commands[index].as<Instruction::Op>();
    if (op == nullptr) return;
    for (const TensorId output : program_.graph().nodes[op->node].outputs)
      stored_roundoff_ =
          std::max(stored_roundoff_, unit_roundoff(program_.graph().tensors[output].type.dtype));
  }

  Array compute(const Launch& launch) override {
    if (is_discrete(launch.equation))
      return run_ == 0 ? discrete_.emplace_back(LoneBackend::compute(launch))
                       : discrete_.at(next_discrete_++);
    if (run_ == 0 || !depends_on_order(launch.equation)) return LoneBackend::compute(launch);
    Launch disturbed = launch;
    for (Array& operand : disturbed.operands) {
      if (is_floating(operand.type.dtype)) operand = jittered(operand);
    }
    return LoneBackend::compute(disturbed);
  }

 private:
  Array jittered(const Array& array) {
    const double roundoff = std::max(stored_roundoff_, unit_roundoff(array.type.dtype));
    std::vector<double> numbers = numbers_of<double>(array);
    ++stream_;
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (std::isfinite(numbers[i]))
        numbers[i] += numbers[i] * roundoff * (2 * kernels::uniform(run_, stream_, i) - 1);
    }
    return array_of(array.type, numbers);
  }

  const Program& program_;
  uint64_t run_ = 0, stream_ = 0;
  double stored_roundoff_ = 0;
  std::vector<Array> discrete_;  ///< In the order in which the first run made them.
  size_t next_discrete_ = 0;
};

double largest_finite_difference(const Array& first, const Array& second) {
  const std::vector<double> from = numbers_of<double>(first);
  const std::vector<double> to = numbers_of<double>(second);
  double largest = 0;
  for (size_t i = 0; i < from.size(); ++i) {
    if (std::isfinite(to[i] - from[i])) largest = std::max(largest, std::abs(to[i] - from[i]));
  }
  return largest;
}

}  // namespace

std::vector<double> rounding_noise(const Program& program, const std::vector<Array>& inputs, uint64_t seed) {
  JitteredBackend backend(program);
  const std::vector<Array> undisturbed = backend.run(program, inputs, seed);
  std::vector<double> noise(undisturbed.size());
  for (int run = 0; run < kRuns; ++run) {
    backend.start_next_run();
    const std::vector<Array> outputs = backend.run(program, inputs, seed);
    for (size_t output = 0; output < noise.size(); ++output)
      noise[output] =
          std::max(noise[output], largest_finite_difference(undisturbed[output], outputs[output]));
  }
  return noise;
}

}  // namespace dtplan::runtime
