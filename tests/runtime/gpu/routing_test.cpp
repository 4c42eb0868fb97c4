#include "tests/runtime/gpu/support.h"
#include "tests/support/catch.h"
#include "tests/support/experts.h"
#include "tests/support/listings.h"

// These run on the double in CI, and on a GPU in scripts/gpu-check.
using namespace dtplan;
using namespace dtplan::test;

TEST_CASE("tokens are routed to experts on GPU ranks", "[experts]") {
  const bool is_real = default_case_stride() == 1;  // The double is slow to compile and to multiply.
  std::vector<Trial> trials;
  for (const RoutedLayer& layer : routed_layers()) {
    if (is_real || layer.experts == 6 || layer.experts > 500) trials.push_back({layer.why, layer.plan()});
  }
  for (int seed = 0; seed < (is_real ? 12 : 1); ++seed)
    trials.push_back({fmt::format("seed {}", seed), random_layer_plan(seed)});
  if (is_real) trials.push_back({"the example", plan_on(example_model("moe.json"), "ep=4")});
  const std::string failures = failures_of(trials);
  CAPTURE(failures);
  CHECK(failures.empty());

  // With one GPU the transport is symmetric memory, and the sizes stay on the device.
  for (const Trial& trial : {trials[0], trials[1]}) {
    const RunReport report = run_trial(driver_under_test(), trial, {{1}});
    CAPTURE(trial.name, report.failures);
    CHECK(report.ok());
    CHECK_FALSE(routes_of(trial.planned).empty());
    CHECK(report.gpu->host_steps == 0);
    CHECK(report.bytes_moved == run(trial.planned).bytes_moved);
  }
}

TEST_CASE("ragged rows go to their experts over each transport", "[experts]") {
  const Trial trial = step_trial(mixture(), "ep=2,dp=2", "fsdp+ep", {Optimizer::sgd, true, false, 2});
  REQUIRE_THAT(collectives_of(trial.planned), says("all_to_all"));
  CHECK(failures_of({trial}).empty());
  const RunReport shared = run_trial(driver_under_test(), trial, {{1}});
  CHECK(shared.failures == kNoFailures);
  CHECK(shared.gpu->host_steps == 0);
  CHECK(shared.bytes_moved == run(trial.planned).bytes_moved);
}

TEST_CASE("a pipeline's stages send to each other over each transport", "[pipeline]") {
  PlanOptions options;
  options.strategy = "fsdp";
  options.recipes = {.optimizer = Optimizer::sgd, .microbatches = 2, .schedule = ScheduleKind::zb_h1};
  const Trial trial{"zb-h1", make_plan(mixture(), Mesh::parse("dp=2,pp=2").with_pipeline("pp"), options)};
  CHECK(failures_of({trial}).empty());
  const RunReport shared = run_trial(driver_under_test(), trial, {{1}});
  CHECK(shared.failures == kNoFailures);
  CHECK(shared.bytes_moved == run(trial.planned).bytes_moved);
}

TEST_CASE("GPU ranks hold weights, and pair micro-batches", "[experts]") {
  PlanOptions options;
  options.recipes = {.optimizer = Optimizer::sgd, .microbatches = 4};
  options.cluster.framework.overlaps[static_cast<size_t>(Overlap::updates)] = true;
  options.strategy = "zero1+ep";
  const Trial paired{"paired", across_microbatches(make_plan(mixture(), Mesh::parse("ep=2"), options).plan)};
  Trial held{"held", paired.planned};
  held.planned.plan.pairs_microbatches = false;
  held.planned.program = lower(held.planned.plan);
  REQUIRE(paired.planned.program.pairing.size() > 2);
  REQUIRE(std::ranges::any_of(held.planned.program.commands, &Program::Command::is_first));
  CHECK(failures_of({paired, held}).empty());
  CHECK(run_trial(driver_under_test(), held, {{1}}).bytes_moved == run(held.planned).bytes_moved);
}
