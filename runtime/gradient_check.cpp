#include "runtime/gradient_check.h"

#include <algorithm>
#include <cmath>

#include "kernels/philox.h"
#include "planner/passes/backward.h"
#include "runtime/cpu/elements.h"
#include "runtime/cpu/ranks.h"
#include "runtime/unsharded.h"

namespace dtplan::runtime {

void check_gradients(const Plan& plan, const std::vector<Array>& inputs, uint64_t seed, RunReport& report) {
  constexpr double kStep = 1e-6;
  constexpr double kShare = 1e-5;
  constexpr double kRounding = 1e-14;  // Of the loss, which the division by the step magnifies.
  constexpr int kDirections = 2;
  const Graph& graph = plan.graph();
  Plan forward{Model{graph}, plan.mesh, plan.cluster};
  forward.model.graph.outputs = {graph.outputs[loss_output(graph)]};
  forward = unsharded_plan(forward);
  const Program program = lower(forward);

  for (const GraphOutput& output : graph.outputs) {
    const int input = output.gradient_of;
    if (input == kNone || !inputs[input].storage) continue;
    const std::vector<double> gradient = cpu::numbers_of<double>(report.outputs.at(output.name));
    ++report.checked_gradients;
    for (int trial = 0; trial < kDirections; ++trial) {
      const auto direction = [&](size_t element) {
        return 2 * kernels::uniform(seed, uint64_t{1} << 62 | (input * kDirections + trial), element) - 1;
      };
      const auto loss_at = [&](double distance) {
        std::vector<double> numbers = cpu::numbers_of<double>(inputs[input]);
        for (size_t i = 0; i < numbers.size(); ++i) numbers[i] += distance * direction(i);
        std::vector<Array> moved = inputs;
        moved[input] = cpu::array_of(inputs[input].type, numbers);
        return cpu::numbers_of<double>(
            cpu::run_on_threads(forward, program, moved, seed).ranks[0].outputs[0])[0];
      };
      double slope = 0;
      double squares = 0;
      for (size_t i = 0; i < gradient.size(); ++i) {
        slope += gradient[i] * direction(i);
        squares += gradient[i] * gradient[i];
      }
      // A step may cross a kink, as ReLU has. A shorter one then does not.
      double measured = 0;
      const auto agrees = [&](double step) {
        const double ahead = loss_at(step);
        measured = (ahead - loss_at(-step)) / (2 * step);
        return std::abs(measured - slope) <=
               kShare * std::sqrt(squares) + kRounding * (std::abs(ahead) + 1) / step;
      };
      if (agrees(kStep) || agrees(kStep / 100)) continue;
      report.failures.push_back(
          fmt::format("the gradient of '{}' gives a slope of {:.8g}, but finite differences give {:.8g}",
                      graph.label(graph.inputs[input]), slope, measured));
      return;
    }
  }
  if (report.checked_gradients == 0)
    throw InputError("--gradcheck found no gradient among the outputs; add --train");
}

}  // namespace dtplan::runtime
