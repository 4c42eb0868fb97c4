#include <map>
#include <set>

#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/output/ops_results.h"
#include "app/output/run_results.h"
#include "app/output/terminal.h"
#include "planner/base/text.h"
#include "planner/io/documents.h"
#include "planner/io/text/escapes.h"
#include "planner/ops/example_call.h"
#include "planner/ops/registry/operator_names.h"
#include "planner/ops/registry/registry.h"
#include "runtime/check/strategy_proof.h"
#include "runtime/gpu/codegen/formulas.h"

namespace dtplan::app {
namespace {

struct OpsFlags {
  std::string name, graph;
  std::vector<std::string> rules;
  bool prove = false;
  bool json = false;
};

/// The definitions behind a name, which may be that of a derived form.
std::vector<DefinitionPtr> definitions_named(const Registry& registry, const std::string& written) {
  const OperatorName name = registry.parse_name(written);
  std::vector<DefinitionPtr> found = registry.definitions_behind(element_operator(name.base));
  std::vector<DefinitionPtr> exact = found;
  std::erase_if(exact, [&](const DefinitionPtr& definition) {
    return std::ranges::count(definition->signature.overloads, name.overload) == 0;
  });
  return exact.empty() ? found : exact;
}

/// Whether its example call has a GPU kernel for every step.
bool stays_on_gpu(const CustomRules& rules, const Definition& definition) {
  const std::optional<Graph> call = example_call(rules.registry, definition);
  return !call || std::ranges::none_of(call->nodes.back().body().equations, runtime::gpu::needs_host);
}

std::vector<OperatorEntry> entries(const CustomRules& rules, const std::string& only) {
  const Registry& registry = *rules.registry;
  std::map<DefinitionPtr, bool> on_gpu;
  const OperatorName wanted = registry.parse_name(only);
  std::vector<OperatorEntry> result;
  for (const std::string& name : registry.names()) {
    const OperatorName own = registry.parse_name(name);
    if (!only.empty() &&
        (own.base != wanted.base || (!wanted.overload.empty() && own.overload != wanted.overload)))
      continue;
    const DefinitionPtr definition = definitions_named(registry, name).at(0);
    result.push_back({name, definition->can_run, definition->can_run && memoized(on_gpu, definition, [&] {
                                                   return stays_on_gpu(rules, *definition);
                                                 })});
  }
  return result;
}

/// One-op graphs to show or prove the operator on.
std::vector<Graph> calls_of(const OpsFlags& flags, const CustomRules& rules) {
  std::vector<Graph> calls;
  if (flags.graph.empty()) {
    for (const DefinitionPtr& definition : definitions_named(*rules.registry, flags.name)) {
      if (std::optional<Graph> call = example_call(rules.registry, *definition))
        calls.push_back(std::move(*call));
    }
    return calls;
  }
  io::Document document = io::open_document(flags.graph, {{}, rules});
  const Model& model = document.model();
  std::set<const Operation*> seen;
  for (const Node& node : model.graph.nodes) {
    const bool matches =
        rules.registry->parse_name(node.operation->name).base == rules.registry->parse_name(flags.name).base;
    if (matches && seen.insert(node.operation.get()).second)
      calls.push_back(isolated(model.graph, node, model.rules.registry));
  }
  return calls;
}

std::string strategies_text(const Graph& call) {
  const Mesh mesh({{"x", 2}});
  std::vector<std::string> operands;
  for (const GraphInput& input : call.inputs)
    operands.push_back(call.tensors[input.tensor].name + " " + to_string(call.tensors[input.tensor].type));
  std::string text = io::printable(fmt::format("{}({}), along one mesh axis:", call.nodes[0].operation->name,
                                               join(operands, ", "))) +
                     "\n";
  for (const Strategy& strategy : runtime::strategies_of(call.nodes[0], mesh)) {
    text += "  " + io::printable(runtime::describe_strategy(call, call.nodes[0], strategy, mesh)) + "\n";
  }
  return text;
}

void prove_calls(const OpsFlags& flags, const std::vector<Graph>& calls) {
  if (calls.empty())
    throw InputError("there is no call of {} to try; name a graph that uses it with --in", flags.name);
  runtime::StrategyProof total;
  for (const Graph& call : calls) {
    const runtime::StrategyProof proof = runtime::prove_strategies(
        call, {Mesh::parse("x=2"), Mesh::parse("x=3"), Mesh::parse("x=2,y=3")}, {}, INT32_MAX);
    total.strategies += proof.strategies;
    if (proof.counterexample.empty()) continue;
    const Rejection rejection("{}: {}", flags.name, proof.counterexample);
    if (flags.json) print(rejection_json(rejection));
    throw Rejection(rejection);
  }
  print(flags.json ? proved_json(total.strategies)
                   : fmt::format("ok: all {} strategies on 2, 3 and 2 x 3 ranks give the unsharded values\n",
                                 total.strategies));
}

void list_ops(const OpsFlags& flags) {
  const CustomRules rules = io::open_rules(flags.rules);
  const Registry& registry = *rules.registry;
  if (flags.name.empty() && flags.prove)
    throw InputError("--prove needs an operator's name, as in: dtplan ops --prove mm");
  if (!flags.name.empty() && flags.graph.empty() && definitions_named(registry, flags.name).empty()) {
    throw InputError("there is no operator {}{}", flags.name, operator_hint(registry, flags.name));
  }
  if (flags.prove) return prove_calls(flags, calls_of(flags, rules));
  if (flags.json) return print(operators_json(entries(rules, flags.name)));
  if (flags.name.empty()) return print(operators_text(entries(rules, "")));
  for (const DefinitionPtr& definition : definitions_named(registry, flags.name)) {
    const Signature& signature = definition->signature;
    print(io::printable(fmt::format("{}.{}({})", signature.name, join(signature.overloads, "|"),
                                    signature.parameter_text)) +
          "\n");
  }
  const std::vector<Graph> calls = calls_of(flags, rules);
  for (const Graph& call : calls) print("\n" + strategies_text(call));
  if (calls.empty())
    print("\nIts rule depends on its arguments. To see it, name a graph that uses it with --in.\n");
}

}  // namespace

void add_ops_command(CLI::App& app) {
  const auto flags = std::make_shared<OpsFlags>();
  CLI::App& command =
      *app.add_subcommand("ops", "Lists the known operators, or shows or proves the rule of one");
  command.add_option("NAME", flags->name, "An operator, such as aten.mm");
  add_value(command, "--rules", "FILE", flags->rules, "Adds or overrides operators; may be repeated")
      ->allow_extra_args(false);
  add_value(command, "--in", "GRAPH", flags->graph,
            "Takes the operator's arguments from its calls in this graph");
  command.add_flag("--prove", flags->prove,
                   "Executes every strategy, and gives a counterexample for a wrong one");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer("Example:\n  dtplan ops --rules examples/custom/rules.json --prove my.linear");
  command.callback([flags] { list_ops(*flags); });
}

}  // namespace dtplan::app
