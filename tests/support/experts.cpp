#include "tests/support/experts.h"

#include "planner/step/passes/backward.h"

namespace dtplan::test {
namespace {

Model trained(Model model) {
  add_backward_pass(model);
  return model;
}

}  // namespace

Model expert_layer(int groups, int tokens, int experts, int capacity, const std::string& placement, int width,
                   int choices) {
  const std::string pin = placement.empty() ? "" : R"(, "placement": )" + placement;
  return model_from(fmt::format(R"json({{"format": "dtplan.graph/1",
    "inputs": [{{"name": "x", "shape": [{0}, {1}, {5}], "dtype": "float64", "kind": "parameter" {4}}},
               {{"name": "chosen", "shape": [{0}, {1}, {6}], "dtype": "int64" {4}}},
               {{"name": "shares", "shape": [{0}, {1}, {6}], "dtype": "float64", "kind": "parameter" {4}}},
               {{"name": "w", "shape": [{2}, {5}, {5}], "dtype": "float64", "kind": "parameter"}}],
    "ops": [{{"op": "moe.dispatch", "inputs": {{"self": "x", "indices": "chosen"}},
             "attrs": {{"num_experts": {2}, "capacity": {3}}}, "outputs": ["rows", "load"]}},
            {{"op": "matmul", "inputs": {{"self": "rows", "other": "w"}}, "outputs": ["hidden"]}},
            {{"op": "tanh", "inputs": {{"self": "hidden"}}, "outputs": ["answers"]}},
            {{"op": "moe.combine", "inputs": {{"self": "answers", "indices": "chosen", "weights": "shares"}},
             "outputs": ["y"]}},
            {{"op": "mean", "inputs": {{"self": "y"}}, "outputs": ["loss"]}}],
    "outputs": [{{"name": "loss"}}, {{"name": "y" {4}}}, {{"name": "rows" {4}}}]}})json",
                                groups, tokens, experts, capacity, pin, width, choices));
}

std::vector<std::string> routes_of(const PlannedProgram& planned) {
  const auto& [plan, program] = planned;
  std::vector<std::string> routes;
  for (int index = 0; index < count(program.commands); ++index) {
    for (const Program::Collective& collective : program.commands[index].collectives) {
      if (!collective.is_routed) continue;
      routes.push_back(
          plan.graph().nodes[plan.instructions[index].as<Instruction::Op>()->node].operation->name);
      for (const std::string& axis : plan.mesh.names(collective.move.axes)) routes.back() += " " + axis;
    }
  }
  return routes;
}

PlannedProgram RoutedLayer::plan() const {
  // Slow memory and a slow network make routing pay at these sizes.
  PlanOptions options;
  options.cluster.gpu.memory_gb_per_s = 1e-2;
  for (NetworkLevel& level : options.cluster.levels) level.gb_per_s = 1e-2;
  return make_plan(trained(expert_layer(groups, tokens, experts, capacity, placement, 24, choices)),
                   Mesh::parse(mesh), options);
}

const std::vector<RoutedLayer>& routed_layers() {
  static const std::vector<RoutedLayer> layers = {
      {"an expert a rank", "ep=4", R"j(["S(1)"])j", 1, 64, 2, 4, 64},
      {"several, and tokens are dropped", "ep=2", R"j(["S(1)"])j", 1, 256, 1, 8, 32},
      {"within each data-parallel group", "dp=2,ep=3", R"j(["S(0)", "S(1)"])j", 4, 96, 1, 6, 20},
      {"over two axes", "a=2,b=2", R"j(["S(1)", "S(1)"])j", 2, 128, 2, 8, 40},
      {"more bins than the kernels take", "ep=2", R"j(["S(1)"])j", 1, 1202, 1, 520, 3},
  };
  return layers;
}

PlannedProgram random_layer_plan(uint64_t seed) {
  Dice dice(seed);
  const int groups = dice.between(1, 3), experts = dice.between(2, 8), tokens = experts * dice.between(1, 3);
  const Model model = trained(expert_layer(groups, tokens, experts, dice.between(0, 6), ""));
  return plan_on(model, dice.among(std::vector<std::string>{"x=3", "x=5", "x=2,y=2", "x=3,y=2"}), "random",
                 seed);
}

}  // namespace dtplan::test
