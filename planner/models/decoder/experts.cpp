#include "planner/models/decoder/experts.h"

#include "planner/models/decoder/layers.h"

namespace dtplan::models {
namespace {

Var derived(const std::string& op, const std::vector<Arg>& arguments, const std::vector<Var>& operands) {
  return operands[0].tape->call_with_derived_gradient(op, arguments, operands)[0];
}

Var rows_at(Var x, Var indices) {
  return derived("index.Tensor", {{"self", x}, {"indices", std::vector{indices}}}, {x});
}

Var sum_along(Var x, int64_t dim, bool keeps_dim) {
  return derived("sum.dim_IntList", {{"self", x}, {"dim", Shape{dim}}, {"keepdim", keeps_dim}}, {x});
}

/// `weights` is [experts, out, in], and `ends` says where each expert's rows end.
Var project_by_expert(Var rows, Var weights, Var ends) {
  const auto product = [ends](Var a, Var b) {
    return ends.tape->call("_grouped_mm", {{"self", a}, {"mat2", b}, {"offs", ends}});
  };
  return rows.tape->with_gradient(
      product(rows, transpose(weights.detached(), 1, 2)), {rows, weights}, [=](Var gradient, int operand) {
        return operand == 0 ? product(gradient, weights) : product(transpose(gradient, 0, 1), rows);
      });
}

struct Routing {
  Var shares, experts;  ///< Each [tokens, experts a token].
  Var probabilities;
};

Routing route(Var tokens, Var gate, const DecoderConfig& config) {
  const Var logits = widened(project(tokens, transpose(gate, 0, 1), {}));
  const Var odds = derived("_softmax", {{"self", logits}, {"dim", int64_t{1}}}, {logits});
  const std::vector<Var> top = tokens.tape->call_with_derived_gradient(
      "topk", {{"self", odds}, {"k", config.experts_a_token}}, {odds}, 2);
  if (!config.normalizes_routing) return {top[0], top[1], odds};
  const Var total = sum_along(top[0], 1, true);
  return {derived("div.Tensor", {{"self", top[0]}, {"other", total}}, {top[0], total}), top[1], odds};
}

}  // namespace

Var mixture_of_experts(Var x, const std::string& path, const DecoderConfig& config, const DecoderLayer& layer,
                       std::vector<ExpertLoad>& loads) {
  Tape& tape = *x.tape;
  if (const double jitter = config.router_jitter; jitter > 0 && tape.is_training())
    x = x * tape.call("uniform", {{"self", x}, {"from", 1 - jitter}, {"to", 1 + jitter}});
  const int64_t token_count = config.batch * config.length;
  const int64_t visits = token_count * config.experts_a_token;
  const Var tokens = view(x, {token_count, config.width});
  tape.enter(path + ".gate");
  const Routing routing =
      route(tokens, tape.parameter("weight", {{layer.experts, config.width}, config.dtype}), config);

  tape.enter(path + ".experts");
  const Var up =
      tape.parameter("gate_up_proj", {{layer.experts, 2 * layer.mlp_width, config.width}, config.dtype});
  const Var down =
      tape.parameter("down_proj", {{layer.experts, config.width, layer.mlp_width}, config.dtype});
  const Var chosen = view(routing.experts, {visits});
  const Var order = tape.call("sort", {{"self", chosen}}, 2)[1];
  const Var counts = tape.call("histc", {{"self", cast(chosen, DType::float64)},
                                         {"bins", layer.experts},
                                         {"min", int64_t{0}},
                                         {"max", layer.experts}});
  loads.push_back({routing.probabilities, counts});
  const Var ends = tape.call("cumsum", {{"self", counts}, {"dim", int64_t{0}}, {"dtype", DType::int32}});
  const Var senders = tape.call("floor_divide", {{"self", order}, {"other", config.experts_a_token}});

  const Var both = project_by_expert(rows_at(tokens, senders), up, ends);
  const Var gate = activate(slice(both, 0, layer.mlp_width), config);
  const Var answers = project_by_expert(gate * slice(both, layer.mlp_width, 2 * layer.mlp_width), down, ends);
  const Var weighted = answers * view(rows_at(view(routing.shares, {visits}), order), {visits, 1});
  const Var returned = rows_at(weighted, tape.call("sort", {{"self", order}}, 2)[1]);
  const Var mixed = sum_along(view(returned, {token_count, config.experts_a_token, config.width}), 1, false);
  return view(cast(mixed, config.dtype), x.shape());
}

Var load_balancing_loss(const std::vector<ExpertLoad>& loads) {
  Var probabilities = sum_along(loads[0].probabilities, 0, false);
  Var counts = loads[0].counts;
  for (int layer = 1; layer < count(loads); ++layer) {
    probabilities = probabilities + sum_along(loads[layer].probabilities, 0, false);
    counts = counts + loads[layer].counts;
  }
  const auto rows = static_cast<double>(loads[0].probabilities.size(0) * count(loads));
  const Var shares = cast(counts * (1 / rows), probabilities.dtype());
  return sum_along(shares * probabilities, 0, false) * (static_cast<double>(counts.size(0)) / rows);
}

}  // namespace dtplan::models
