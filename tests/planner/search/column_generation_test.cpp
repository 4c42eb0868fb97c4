#include <limits>

#include "planner/io/configs/model_config.h"
#include "planner/models/decoder/decoder.h"
#include "planner/problem/solving.h"
#include "planner/search/column_generation/dual_bound.h"
#include "planner/search/column_generation/shortlist_search.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

namespace {

constexpr double kRounding = 1 + 1e-9;

/// A model's formulation, with all that it refers to. Memory is slow, so that sharding tiny tensors pays.
struct Formulated {
  static Cluster slow_cluster() {
    Cluster slow = default_cluster();
    slow.gpu.memory_gb_per_s = 0.01;
    return slow;
  }
  Formulated(Model given, const std::string& mesh_text, const Cluster& cluster = slow_cluster(),
             bool is_explicit = false)
      : step(make_step(std::move(given))),
        costs(Mesh::parse(mesh_text), cluster),
        pins(*step->model, costs.mesh()),
        space(*step, pins, costs, 1),
        formulation(space, is_explicit) {}

  StepPtr step;
  CostModel costs;
  Pins pins;
  SearchSpace space;
  Formulation formulation;
};

Model llama_of(int layers) {
  io::ModelStep step{16, 2048};
  step.overrides.emplace_back("num_hidden_layers", std::to_string(layers));
  const io::Json config = io::parse_json(R"({"model_type": "llama", "vocab_size": 1000, "hidden_size": 1024,
      "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 4})");
  return {models::decoder_graph(io::decoder_from_config(config, step))};
}

/// Floyd-Warshall over every pair of stops, with no hubs.
std::vector<std::vector<double>> all_shortest_times(const MoveGraph& graph, const CostModel& costs) {
  const int stops = graph.stop_count();
  std::vector times(stops, std::vector(stops, std::numeric_limits<double>::infinity()));
  for (int from = 0; from < stops; ++from) {
    times[from][from] = 0;
    for (int to = 0; to < stops; ++to) {
      if (const std::optional<Move> move = find_move(graph.placement(from), graph.placement(to)))
        times[from][to] = static_cast<double>(costs.move_time(*move, graph.bytes(from), graph.bytes(to)));
    }
  }
  for (int via = 0; via < stops; ++via) {
    for (std::vector<double>& row : times) {
      for (int to = 0; to < stops; ++to) row[to] = std::min(row[to], row[via] + times[via][to]);
    }
  }
  return times;
}

}  // namespace

TEST_CASE("routes through hubs are the shortest, and spreading is a close bound on them") {
  const bool is_even = GENERATE(true, false);
  const std::string shape = is_even ? "[4096, 2048]" : "[4099, 2050]";
  const Formulated made(
      model_from(R"({"inputs": [{"name": "a", "dtype": "float32", "shape": )" + shape + R"(}],
      "ops": [{"op": "t", "inputs": {"self": "a"}, "outputs": ["b"]},
              {"op": "mm", "inputs": {"self": "a", "mat2": "b"}, "outputs": ["c"]}], "outputs": ["c"]})"),
      "x=4,y=2,z=4", default_cluster());
  const RouteTable& routes = made.space.routes(made.step->graph().find("c"));
  REQUIRE(routes.size() == 64);
  const auto shortest = all_shortest_times(routes, made.costs);
  int wrong_routes = 0;
  int wrong_bounds = 0;
  for (int from = 0; from < routes.size(); ++from) {
    std::vector<double> onward(routes.size(), std::numeric_limits<double>::infinity());
    onward[from] = 0;
    std::vector<double> back = onward;
    routes.spread(onward, MoveGraph::Direction::forward, {});
    routes.spread(back, MoveGraph::Direction::backward, {});
    for (int to = 0; to < routes.size(); ++to) {
      wrong_routes += routes.from(from).time(to) == shortest[from][to] ? 0 : 1;
      wrong_bounds +=
          onward[to] <= shortest[from][to] && onward[to] >= (is_even ? 0.75 : 0.3) * shortest[from][to] ? 0
                                                                                                        : 1;
      wrong_bounds +=
          back[to] <= shortest[to][from] && back[to] >= (is_even ? 0.75 : 0.3) * shortest[to][from] ? 0 : 1;
    }
  }
  CHECK(wrong_routes == 0);
  CHECK(wrong_bounds == 0);
}

TEST_CASE("an all-to-all between shards of unequal size is bounded at the price of the larger") {
  const Mesh mesh = Mesh::parse("x=8");
  const CostModel costs(mesh, default_cluster());
  const TensorType type{{2, 4, 1 << 20}, DType::float32};
  std::vector<Placement> placements = {Placement(1)};
  for (int dim = 0; dim < type.rank(); ++dim)
    placements.push_back(canonical({AxisPlacement::sharded(SubDim::whole(type.shape, dim))}, mesh).value());
  const RouteTable routes(type, placements, costs);
  std::vector<double> values(placements.size(), solver::kUnlimited);
  values[3] = 0;
  routes.spread(values, MoveGraph::Direction::forward, {});
  CHECK(values[2] ==
        static_cast<double>(costs.move_time({MoveKind::all_to_all, 1}, routes.bytes(3), routes.bytes(2))));
  CHECK(values[1] == routes.from(3).time(1));
}

TEST_CASE("a link's messages never exceed those of its dense, relaxed table") {
  for (int seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Formulated made(random_model(dice, 6), "x=2,y=3", Formulated::slow_cluster(), seed % 4 == 0);
    const solver::Problem problem = made.formulation.problem();
    solver::Multipliers multipliers;
    for (int time_step = 0; time_step < problem.time_steps; time_step += 2) {
      multipliers.time_steps.push_back(time_step);
      multipliers.per_byte.push_back(dice.between(0, 300));
    }
    const column_generation::RelaxedGraph graph(made.formulation, multipliers);
    for (int trial = 0; trial < 20; ++trial) {
      solver::Choice choice;
      for (const int states : problem.state_counts) choice.push_back(dice.below(states));
      double dense = problem.cost(choice);
      const std::vector<double> profile = problem.profile(choice);
      for (size_t at = 0; at < multipliers.time_steps.size(); ++at)
        dense += multipliers.per_byte[at] * profile[multipliers.time_steps[at]];

      double relaxed = 0;
      for (int node = 0; node < graph.node_count(); ++node) relaxed += graph.costs(node)[choice[node]];
      for (const column_generation::RelaxedGraph::Link& link : graph.links()) {
        const int side = dice.below(2);
        std::vector<double> offers(problem.state_counts[link.ends[1 - side]], -solver::kUnlimited);
        std::vector<double> least(problem.state_counts[link.ends[side]]);
        offers[choice[link.ends[1 - side]]] = 0;
        graph.send(link.kind, side, offers, least);
        relaxed += least[choice[link.ends[side]]];
      }
      // A plan with a forbidden collective is charged for each, where the table charges once.
      if (dense < Formulation::kUnaskedCollective) CHECK(relaxed <= dense * kRounding);
      CHECK(relaxed >= 0.5 * std::min(dense, Formulation::kUnaskedCollective));
    }
  }
}

TEST_CASE("on small graphs, the search by shortlists agrees with the dense problem") {
  int optimal = 0;
  constexpr int kGraphs = 30;
  for (int seed = 0; seed < kGraphs; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const Formulated made(random_model(dice, dice.between(2, 7)), seed % 2 == 0 ? "x=2,y=3" : "x=2,y=2,z=2");
    const solver::Problem problem = made.formulation.problem();
    const solver::Solution unlimited = solver::solve(problem, {});
    const solver::SolveOptions options{seed % 3 == 0 ? solver::kUnlimited : 0.85 * unlimited.peak};
    const solver::Solution dense = solver::solve(problem, options);
    const solver::Solution found =
        column_generation::search_by_shortlists(LayerRuns(made.formulation), options).solution;
    CHECK(found.cost == problem.cost(found.choice));
    CHECK(found.peak == std::ranges::max(problem.profile(found.choice)));
    if (dense.fits) CHECK(found.lower_bound <= dense.cost * kRounding);
    if (dense.fits && found.fits) CHECK(dense.lower_bound <= found.cost * kRounding);
    optimal += found.fits == dense.fits && (!dense.fits || found.cost <= 1.01 * dense.cost) ? 1 : 0;
  }
  CHECK(optimal >= kGraphs * 8 / 10);
}

TEST_CASE("the folded bound holds for the dense problem, whatever the margin, and comes close to it") {
  const Formulated made(llama_of(12), "dp=4,tp=4", default_cluster());
  const solver::Problem problem = made.formulation.problem();
  const double limit = 0.97 * solver::solve(problem, {}).peak;
  const solver::Solution dense = solver::solve(problem, {limit});
  REQUIRE(dense.fits);
  REQUIRE(dense.multipliers.total() > 0);
  for (const int margin : {0, 2, 6}) {
    CAPTURE(margin);
    column_generation::DualBound dual(made.formulation, dense.multipliers, margin);
    CHECK(2 * count(dual.folded().nodes) < problem.node_count());
    double bound = 0;
    for (int sweep = 0; sweep < 40; ++sweep)
      bound = std::max(bound, dual.sweep({}).value() - dense.multipliers.total() * limit);
    CHECK(bound <= dense.cost * kRounding);
    if (margin > 0) CHECK(bound >= 0.99 * dense.lower_bound);
  }
  CHECK(column_generation::search_by_shortlists(LayerRuns(made.formulation), {limit}).solution.cost <=
        1.01 * dense.cost);
}

TEST_CASE("a search that is stopped at once still gives a plan that fits") {
  const std::atomic<bool> stop = true;
  PlanOptions options;
  options.memory_limit = int64_t{2} << 30;
  options.stop = &stop;
  const Summary stopped = make_plan(llama_of(4), Mesh::parse("a=2,b=2,c=4"), options).plan.summary;
  options.stop = nullptr;
  const Summary finished = make_plan(llama_of(4), Mesh::parse("a=2,b=2,c=4"), options).plan.summary;
  CHECK(stopped.peak_memory_bytes <= options.memory_limit);
  CHECK(stopped.lower_bound < finished.lower_bound);
  CHECK(stopped.objective <= 2 * finished.objective);
}

TEST_CASE("the problem that is shown to an observer is the one whose solution is the plan") {
  const std::string strategy = GENERATE("auto", "fsdp");
  PlanOptions options;
  options.strategy = strategy;
  double solved = 0;
  options.on_problem = [&](const solver::Problem& problem, double limit) {
    solved += solver::solve(problem, {limit}).cost;
  };
  const Plan plan = make_plan(llama_of(2), Mesh::parse("a=2,b=2,c=4"), options).plan;
  CHECK(solved == Approx(plan.summary.objective).epsilon(0).margin(0.5));
}
