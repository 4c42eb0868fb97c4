#include "planner/plan/microbatches.h"

#include "planner/plan/verify.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"
#include "tests/support/listings.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

PlannedProgram plan_in_microbatches(const Model& model, const Mesh& mesh, const std::string& strategy,
                                    int microbatches, uint64_t seed = 0) {
  PlanOptions options;
  options.strategy = strategy;
  options.seed = seed;
  options.recipes = {.optimizer = Optimizer::adamw, .microbatches = microbatches};
  options.cluster.framework.overlaps[static_cast<size_t>(Overlap::updates)] = true;
  return make_plan(model, mesh, options);
}

int64_t gathers_a_step(const Program& program) {
  int64_t gathers = 0;
  for (const Program::Command& command : program.commands) {
    const auto* step = command.as<Instruction::Redistribution>();
    if (step == nullptr || step->move.kind != MoveKind::all_gather) continue;
    CHECK(program.step->roles[step->tensor] == TensorRole::parameter);
    gathers += command.runs(program.graph());
  }
  return gathers;
}

}  // namespace

TEST_CASE("ZeRO-1 gathers each weight once, and under the forward pass") {
  const Mesh mesh = Mesh::parse("dp=2");
  for (const int microbatches : {1, 2, 4}) {
    const PlannedProgram planned = plan_in_microbatches(three_layers(), mesh, "zero1", microbatches);
    CHECK(gathers_a_step(planned.program) == 3);
  }
  // FSDP frees a weight between its passes, and so holds none that both passes read.
  const Plan fsdp = plan_in_microbatches(three_layers(), mesh, "fsdp", 4).plan;
  CHECK(gathers_a_step(across_microbatches(fsdp).program) >= 2 * 2 * 4);
}

TEST_CASE("any plan is right with held weights and paired micro-batches, in the memory that it names") {
  int held = 0, paired = 0;
  for (int seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const Mesh mesh = seed % 4 == 3 ? Mesh::parse("dp=2,pp=2").with_pipeline("pp") : Mesh::parse("ep=2");
    const char* const strategy = seed < 8 ? "zero1+ep" : "random";
    const PlannedProgram planned = across_microbatches(
        plan_in_microbatches(mixture(), mesh, strategy, seed % 3 == 0 ? 2 : 4, seed).plan);
    verify(planned.plan);
    const RunReport report = run(planned);
    CAPTURE(report.failures);
    CHECK(report.ok());
    held += std::ranges::any_of(planned.program.commands, &Program::Command::is_first) ? 1 : 0;
    paired += planned.program.pairing.size() > 2 ? 1 : 0;
  }
  CHECK(held > 8);
  CHECK(paired > 8);
}
