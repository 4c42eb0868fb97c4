#include <set>
#include <sstream>

#include "planner/base/text.h"
#include "planner/io/text/files.h"
#include "planner/ops/example_call.h"
#include "planner/ops/registry/operator_names.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/check/strategy_proof.h"
#include "tests/support/cases.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

const std::vector<Case>& cases() {
  static const std::vector<Case> all = [] {
    std::vector<Case> read;
    std::istringstream lines(io::read_text(source_path("tests/data/op_cases.jsonl.gz")));
    for (std::string line; std::getline(lines, line);) read.push_back(case_from(line));
    return read;
  }();
  return all;
}

std::string key_of(const Signature& signature) { return signature.name + "." + signature.overloads[0]; }

}  // namespace

TEST_CASE("every operator has a case") {
  const Registry& registry = *Registry::built_in();
  std::set<std::string> covered = {"dtplan.redistribute.default"};  // The dispatcher's tests have that.
  for (const Case& entry : cases()) {
    for (const Node& node : entry.model.graph.nodes)
      covered.insert(
          key_of(registry.resolve(node.operation->name, node.operation->arguments).definition->signature));
  }
  std::set<std::string> missing;
  for (const std::string& name : registry.names()) {
    if (name.starts_with("stablehlo.") || name.starts_with("chlo.")) continue;  // tests/jax has those.
    for (const DefinitionPtr& definition :
         registry.definitions_behind(element_operator(registry.parse_name(name).base))) {
      if (!covered.contains(key_of(definition->signature))) missing.insert(key_of(definition->signature));
    }
  }
  CHECK_THAT(join({missing.begin(), missing.end()}, " "), Catch::Matchers::Equals(""));
}

TEST_CASE("every operator gives PyTorch's values under a random plan") {
  uint64_t seed = 0;
  for (const Case& entry : cases()) {
    CAPTURE(entry.id);
    const auto [plan, program] = plan_on(entry.model, "x=2,y=3", "random", ++seed);
    const RunReport report =
        runtime::prove(program, runtime::gather_inputs(plan, entry.inputs, {}, 0), entry.expected, 0);
    CAPTURE(report.failures);
    CHECK(report.ok());
  }
}

TEST_CASE("every strategy of every operator gives the unsharded values") {
  int strategies = 0;
  for (const Case& entry : cases()) {
    const Graph& graph = entry.model.graph;
    const Node& node = graph.nodes.back();
    const Graph call = graph.nodes.size() == 1 ? graph : isolated(graph, node, Registry::built_in());
    NamedArrays inputs;
    for (const GraphInput& input : call.inputs) {
      if (entry.inputs.contains(call.label(input))) inputs.insert(*entry.inputs.find(call.label(input)));
    }
    if (inputs.size() != call.inputs.size()) inputs.clear();
    CAPTURE(entry.id);
    // Along one axis every strategy is run. On two, they are products of those, and a sample is.
    for (const runtime::StrategyProof& proof :
         {runtime::prove_strategies(call, {Mesh::parse("x=2"), Mesh::parse("x=3")}, inputs, INT32_MAX),
          runtime::prove_strategies(call, {Mesh::parse("x=2,y=3")}, inputs, 12)}) {
      CAPTURE(proof.counterexample);
      CHECK(proof.counterexample.empty());
      strategies += proof.strategies;
    }
  }
  CHECK(strategies > 10 * count(cases()));
}
