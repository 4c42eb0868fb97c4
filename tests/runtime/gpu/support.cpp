#include "tests/runtime/gpu/support.h"

#include "planner/base/text.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"

namespace dtplan::test {
namespace {

std::vector<Array> inputs_of(const Trial& trial) {
  return runtime::gather_inputs(trial.planned.plan, trial.inputs, trial.weights, 1);
}

}  // namespace

RunReport run_trial(runtime::gpu::Driver& driver, const Trial& trial, runtime::gpu::RunOptions options) {
  const std::vector<Array> inputs = inputs_of(trial);
  options.seed = 1;
  GpuMeasurement measured;
  const auto launch = [&](const runtime::Observer& observer) {
    runtime::gpu::GpuRun run = run_on_gpus(driver, trial.planned.program, &inputs, options, observer);
    measured = run.measurement;
    return run.results;
  };
  RunReport report = runtime::prove(trial.planned.program, inputs, trial.expected, options.seed, {launch});
  report.gpu = measured;
  return report;
}

std::string failures_of(const std::vector<Trial>& trials) {
  const std::unique_ptr<runtime::gpu::Device> device = driver_under_test().open(0);
  for (const Trial& trial : trials) {
    const std::vector<Array> inputs = inputs_of(trial);
    for (int rank = 0; rank < trial.planned.plan.mesh.rank_count(); ++rank) {
      runtime::gpu::CommandBuffer recording;
      at_place([&] { return trial.name; },
               [&] { record(recording, *device, trial.planned.program, rank, &inputs, 1); });
    }
  }
  device->compile();
  std::string failures;
  for (const Trial& trial : trials) {
    try {
      const RunReport report = run_trial(driver_under_test(), trial, {{64, 30'000'000'000}});
      if (!report.ok()) failures += fmt::format("{}: {}\n", trial.name, report.failures[0]);
    } catch (const std::exception& error) {
      failures += fmt::format("{}: {}\n", trial.name, error.what());
    }
  }
  return failures;
}

Trial step_trial(const Model& model, const std::string& mesh, const std::string& strategy,
                 const RecipeOptions& recipes, int gpus_a_node) {
  PlanOptions options;
  options.strategy = strategy;
  options.recipes = recipes;
  options.cluster.levels.front().gpus = gpus_a_node;
  return {fmt::format("{} on {}", strategy, mesh), make_plan(model, Mesh::parse(mesh), options)};
}

Model one_op(const std::string& op, const std::vector<std::string>& inputs, const std::string& attributes,
             int results) {
  std::vector<std::string> tensors, arguments, names, outputs;
  for (const std::string& input : inputs) {
    const size_t colon = input.find(':');
    const size_t bracket = input.find('[');
    const size_t at = input.find('@');
    std::vector<std::string> axes;
    if (at != std::string::npos) {
      for (const std::string_view axis : split(std::string_view(input).substr(at + 1), ','))
        axes.push_back(fmt::format("\"{}\"", axis));
    }
    tensors.push_back(fmt::format(R"({{"name": "{}", "dtype": "{}", "shape": {}{}}})", input.substr(0, colon),
                                  input.substr(colon + 1, bracket - colon - 1),
                                  input.substr(bracket, at - bracket),
                                  axes.empty() ? "" : ", \"placement\": [" + join(axes, ",") + "]"));
    arguments.push_back(fmt::format(R"("{0}": "{0}")", input.substr(0, colon)));
  }
  for (int result = 0; result < results; ++result) {
    names.push_back(fmt::format("\"y{}\"", result));
    outputs.push_back(fmt::format(R"({{"name": "y{}"}})", result));
  }
  return model_from(fmt::format(
      R"({{"inputs": [{}], "ops": [{{"op": "{}", "inputs": {{{}}}, "attrs": {{{}}}, "outputs": [{}]}}], "outputs": [{}]}})",
      join(tensors, ","), op, join(arguments, ","), attributes, join(names, ","), join(outputs, ",")));
}

Model transposed_copy(const std::string& type) {
  return model_from(fmt::format(R"({{"inputs": [{{"name": "x", "dtype": "{}", "shape": {}}}],
    "ops": [{{"op": "permute", "inputs": {{"self": "x"}}, "attrs": {{"dims": [0, 2, 1]}}, "outputs": ["t"]}},
            {{"op": "clone", "inputs": {{"self": "t"}}, "outputs": ["y"]}}],
    "outputs": [{{"name": "y"}}]}})",
                                type.substr(0, type.find('[')), type.substr(type.find('['))));
}

}  // namespace dtplan::test
