#include "tests/support/catch.h"
#include "tests/support/listings.h"

using namespace dtplan;
using namespace dtplan::test;

TEST_CASE("each pass gives its listing") {
  const auto [name, recipe] = GENERATE(table<std::string, Recipe>({
      {"backward", Recipe{}},
      {"recompute_pointwise", Recipe{.recompute = Recompute::pointwise, .recomputed_blocks = 2}},
      {"recompute_full", Recipe{.recompute = Recompute::full, .recomputed_blocks = 2}},
      {"fusion", Recipe{.is_fused = true}},
      {"microbatches", Recipe{.microbatches = 4}},
      {"adamw", Recipe{.optimizer = Optimizer::adamw}},
  }));
  check_listing("tests/planner/step/listings/" + name + ".txt",
                listing(make_step(three_layers(), recipe)->graph()));
}

TEST_CASE("a recomputed op has the origin of the one that it repeats") {
  const StepPtr step =
      make_step(three_layers(), {.microbatches = 2, .recompute = Recompute::full, .recomputed_blocks = 2});
  int recomputed = 0;
  for (const Node& node : step->graph().nodes) {
    if (node.phase != Phase::recomputation) continue;
    ++recomputed;
    const Graph& source = step->source->graph;
    const std::string& original = source.tensors[source.nodes.at(node.origin).outputs[0]].name;
    CHECK(step->graph().tensors[node.outputs[0]].name == original + "@recomputed");
  }
  CHECK(recomputed >= 2);
}
