#include "runtime/check/gradient_check.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/philox.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/structure.h"
#include "runtime/check/unsharded.h"
#include "runtime/cpu/ranks.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

/// The forward pass of an unsharded program, with the loss as its only output.
Program loss_program(const Program& whole) {
  Model forward = whole.model();
  forward.graph.outputs = {forward.graph.outputs[loss_output(forward.graph)]};
  TrainingStep step = *whole.step;
  step.model = std::make_shared<const Model>(std::move(forward));
  return unsharded_program(std::make_shared<const TrainingStep>(std::move(step)), whole.cluster);
}

/// Whether it is detach's result, or a view of one.
bool is_detached(const Graph& graph, TensorId id) {
  while (graph.tensors[id].producer != kNone) {
    const Node& node = graph.nodes[graph.tensors[id].producer];
    if (node.is(OpKind::detach)) return true;
    if (!node.body().is_view()) break;
    id = node.inputs[0];
  }
  return false;
}

/// The loss as a function of one input. A gradient takes what is detached, or made under no_grad, for a
/// constant, so those tensors keep the values that they have at the given inputs.
class Loss : private cpu::LoneBackend {
 public:
  Loss(const Program& step, std::vector<Array> inputs, uint64_t seed)
      : program_(loss_program(step)), inputs_(std::move(inputs)), seed_(seed) {
    value_ = evaluate(inputs_);
    has_constants_ = true;
  }

  double value() const { return value_; }

  /// Autograd passes a gradient through such a write as if it had not happened, which no loss does.
  void refuse_untracked_writes() const {
    const Graph& graph = program_.source_model().graph;
    const std::vector<Sources> sources = tensor_sources(graph);
    for (const Program::Command& command : program_.commands) {
      const int index = origin_of(command);
      if (index == kNone) continue;
      const Node& node = graph.nodes[index];
      for (const Operation::Write& write : node.operation->writes) {
        const TensorId target = node.inputs[write.slot];
        const bool is_untracked = node.autograd == Autograd::no_grad || is_detached(graph, target);
        if (!is_untracked || (sources[target] & kFromWeights) == 0) continue;
        throw InputError(
            "finite differences cannot check gradients that pass through {}, a write under no_grad or "
            "to a detached tensor; leave out --gradcheck, or make that op out of place",
            graph.describe(index));
      }
    }
  }

  double at(int input, const std::vector<double>& direction, double distance) {
    std::vector<double> numbers = numbers_of<double>(inputs_[input]);
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] += distance * direction[i];
    std::vector<Array> moved = inputs_;
    moved[input] = array_of(inputs_[input].type, numbers);
    return evaluate(moved);
  }

 private:
  double evaluate(const std::vector<Array>& inputs) {
    next_constant_ = 0;
    return numbers_of<double>(run(program_, inputs, seed_)[0])[0];
  }

  /// kNone for what the recipe added.
  int origin_of(const Program::Command& command) const {
    const auto* op = command.as<Instruction::Op>();
    return op == nullptr ? kNone : program_.graph().nodes[op->node].origin;
  }

  bool stops_gradients(int command) const {
    const int index = origin_of(program_.commands[command]);
    if (index == kNone) return false;
    const Node& node = program_.source_model().graph.nodes[index];
    return node.autograd == Autograd::no_grad || node.is(OpKind::detach);
  }

  void begin_command(int index) override { command_ = index; }
  void end_command(const std::vector<Array>& /*operands*/, std::vector<Array>& made) override {
    if (!stops_gradients(command_)) return;
    made = has_constants_ ? constants_.at(next_constant_++) : constants_.emplace_back(made);
  }

  Program program_;
  std::vector<Array> inputs_;
  uint64_t seed_;
  double value_ = 0;
  std::vector<std::vector<Array>> constants_;  ///< In the order in which they are made.
  bool has_constants_ = false;
  size_t next_constant_ = 0;
  int command_ = 0;
};

/// What is wrong with the gradient's slope along `direction`, if anything.
std::optional<std::string> slope_complaint(Loss& loss, int input, const std::vector<double>& gradient,
                                           const std::vector<double>& direction) {
  // The first balances truncation against rounding in float64. The second is for a step that crosses a kink,
  // as ReLU has, and the third for a loss that is a small difference of large terms.
  constexpr std::array kSteps = {1e-6, 1e-8, 1e-4};
  constexpr double kShare = 1e-5;      // Of the gradient's norm.
  constexpr double kRounding = 1e-14;  // Of the loss, which the division by the step magnifies.
  double slope = 0;
  double squares = 0;
  for (size_t i = 0; i < gradient.size(); ++i) {
    slope += gradient[i] * direction[i];
    squares += gradient[i] * gradient[i];
  }
  std::vector<double> measured;
  for (const double step : kSteps) {
    measured.push_back((loss.at(input, direction, step) - loss.at(input, direction, -step)) / (2 * step));
    if (std::abs(measured.back() - slope) <=
        kShare * std::sqrt(squares) + kRounding * (std::abs(loss.value()) + 1) / step)
      return std::nullopt;
  }
  return fmt::format("gives a slope of {:.8g}, but finite differences give {:.8g}", slope, measured[0]);
}

}  // namespace

void check_gradients(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                     RunReport& report) {
  // Each costs two runs or more, and a wrong gradient is most unlikely to pass in two random directions.
  constexpr int kDirections = 2;
  const Program step = reference_program(program, false);
  const Graph& graph = step.graph();
  if (!has_gradients(graph)) throw InputError("--gradcheck found no gradient among the outputs; add --train");
  // Any step's inputs begin with its source's. The executor sets the index of the micro-batch.
  std::vector<Array> given(inputs.begin(), inputs.begin() + count(program.source_model().graph.inputs));
  given.resize(graph.inputs.size());
  Loss loss(step, given, seed);
  if (!std::isfinite(loss.value()))
    throw InputError("--gradcheck needs a finite loss, and it is {}; give other --inputs", loss.value());
  // With an optimizer the gradients are not outputs, so those of an unsharded run are checked. The proof has
  // already compared the sharded updates with the unsharded ones.
  std::vector<Array> unsharded;
  if (program.recipe().optimizer != Optimizer::none) unsharded = cpu::LoneBackend().run(step, given, seed);

  for (int index = 0; index < count(graph.outputs); ++index) {
    const GraphOutput& output = graph.outputs[index];
    const int input = output.gradient_of;
    if (input == kNone || !given[input].storage) continue;
    const std::vector<double> gradient =
        numbers_of<double>(unsharded.empty() ? report.outputs.at(output.name) : unsharded[index]);
    ++report.checked_gradients;
    for (int trial = 0; trial < kDirections; ++trial) {
      std::vector<double> direction(gradient.size());
      for (size_t i = 0; i < direction.size(); ++i)
        direction[i] = 2 * kernels::uniform(seed, uint64_t{1} << 62 | (input * kDirections + trial), i) - 1;
      if (const auto complaint = slope_complaint(loss, input, gradient, direction)) {
        loss.refuse_untracked_writes();
        report.failures.push_back(
            fmt::format("the gradient of '{}' {}", graph.label(graph.inputs[input]), *complaint));
        return;
      }
    }
  }
}

}  // namespace dtplan::runtime
