#pragma once

#include "runtime/gpu/ranks.h"
#include "tests/support/fixtures.h"

namespace dtplan::test {

/// The double in dtplan_gpu_tests, and CUDA in dtplan_gpu_check. Call it anew for each run.
runtime::gpu::Driver& driver_under_test();
/// Unless DTPLAN_CASE_STRIDE says otherwise, every this-many-th case of a file is run.
int default_case_stride();

struct Trial {
  std::string name;
  PlannedProgram planned;
  NamedArrays inputs{}, expected{};
  NamedArrays weights{};
};

RunReport run_trial(runtime::gpu::Driver& driver, const Trial& trial,
                    runtime::gpu::RunOptions options = {{64}});
/// Compiles all their kernels at once, runs them, and lists those that fail.
std::string failures_of(const std::vector<Trial>& trials);

/// The training step that `recipes` makes of a model.
Trial step_trial(const Model& model, const std::string& mesh, const std::string& strategy,
                 const RecipeOptions& recipes, int gpus_a_node = 8);

/// One op, whose inputs are written "name:dtype[2,3]", perhaps followed by "@S(0),R".
Model one_op(const std::string& op, const std::vector<std::string>& inputs,
             const std::string& attributes = "", int results = 1);
/// A dense copy of a batch of matrices such as "int16[1,96,80]", transposed.
Model transposed_copy(const std::string& type);

}  // namespace dtplan::test
