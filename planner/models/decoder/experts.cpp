#include "planner/models/decoder/experts.h"

#include <limits>

namespace dtplan::models {
namespace {

Var rows_at(Var x, Var indices) { return x.call("index.Tensor", {{"indices", std::vector{indices}}}); }
Var flattened(Var x) { return x.view({element_count(x.shape())}); }
Var softmax_of(Var x) { return x.call("_softmax", {{"dim", 1}}); }

/// The greatest values along the last dim, and their indices.
std::vector<Var> top_k(Var x, int64_t k) { return x.call("topk", {{"k", k}}, 2); }

/// How often each expert is in `ids`. Float64 keeps the counts of a large batch exact.
Var count_by_expert(Var ids, int64_t experts) {
  return ids.to(DType::float64).call("histc", {{"bins", experts}, {"min", 0}, {"max", experts}});
}

/// DeepSeek's group-limited routing: the scores, with minus infinity outside each token's best groups.
Var within_best_groups(Var scores, const RouterConfig& router) {
  const Var grouped = scores.view({scores.size(0), router.groups, scores.size(1) / router.groups});
  const Var of_groups = top_k(grouped, router.group_top_k)[0].sum({-1});
  const Var best = top_k(of_groups, router.top_groups)[1];
  const Var is_left_out = of_groups.call("ones_like", {{"dtype", DType::boolean}})
                              .call("scatter.value", {{"dim", 1}, {"index", best}, {"value", false}});
  return grouped
      .call("masked_fill.Scalar",
            {{"mask", is_left_out.unsqueeze(-1)}, {"value", -std::numeric_limits<double>::infinity()}})
      .view(scores.shape());
}

/// Each token's experts and their weights, both [tokens, top_k].
struct Routing {
  Var weights, chosen;
};

/// Every op here works on each token alone.
Routing route(ModuleWriter& writer, Var tokens, const ExpertsConfig& experts,
              std::vector<ExpertLoad>& loads) {
  const RouterConfig& router = experts.router;
  const ModuleWriter::Scope scope(writer, writer.paths().router);
  const Var source = router.has_logits_in_float32 ? tokens.widened() : tokens;
  const Var weight = writer.parameter("weight", {experts.count, tokens.size(1)}).to(source.dtype());
  const Var bias = router.has_bias ? writer.parameter("bias", {experts.count}).to(source.dtype()) : Var{};
  const Var logits = project(source, weight.call("t"), bias);
  const auto scored = [&](Var x) {
    return router.is_sigmoid ? x.widened().call("sigmoid") : softmax_of(x.widened());
  };

  const Var scores = router.scores_after_top_k ? logits : scored(logits);
  Var ranked = scores;
  if (router.has_correction_bias)
    ranked = ranked + writer.buffer("e_score_correction_bias", {{experts.count}, DType::float32});
  if (router.top_groups < router.groups) ranked = within_best_groups(ranked, router);
  const std::vector<Var> top = top_k(ranked, router.top_k);
  Var weights = ranked.id == scores.id ? top[0] : scores.call("gather", {{"dim", 1}, {"index", top[1]}});
  if (router.scores_after_top_k) weights = scored(weights);
  if (router.normalizes) {
    constexpr double kLeastTotal = 1e-20;  // transformers' guard against sigmoids that all round to 0.
    const Var total = weights.sum({1}, true);
    weights = weights / (router.is_sigmoid ? total + kLeastTotal : total);
  }
  weights = scaled(weights, router.scale);
  if (writer.config().is_training && writer.config().balance_loss_weight != 0) {
    const bool has_probabilities = !router.is_sigmoid && !router.scores_after_top_k;
    loads.push_back({has_probabilities ? scores : softmax_of(logits.widened()), top[1]});
  }
  return {router.has_weights_in_float32 ? weights : weights.to(tokens.dtype()), top[1]};
}

/// From each row's gates and values, [rows, 2 x width], to [rows, width].
Var gated(Var both, const ExpertsConfig& experts, Activation activation) {
  const int64_t width = experts.width;
  const std::vector<Var> parts =
      experts.is_interleaved ? std::vector<Var>{both.slice(0, 2 * width, 2), both.slice(1, 2 * width, 2)}
                             : both.split({width, width});
  const double limit = experts.swiglu_limit;
  if (limit == 0) return activate(parts[0], activation) * parts[1];
  const Var gate = parts[0].call("clamp", {{"max", limit}});
  const Var value = parts[1].call("clamp", {{"min", -limit}, {"max", limit}});
  const Var swish = gate * (gate * experts.swiglu_alpha).call("sigmoid");
  return (value + 1) * swish;
}

/// transformers' grouped_mm_experts_forward: one row for each visit of a token to an expert, sorted by
/// expert, through two grouped matmuls, and back.
Var routed_experts(ModuleWriter& writer, Var tokens, const Routing& routing, const ExpertsConfig& experts,
                   Activation activation) {
  const ModuleWriter::Scope scope(writer, writer.paths().experts);
  const int64_t visits = experts.router.top_k;
  const std::vector<Var> sorted = flattened(routing.chosen).call("sort", {}, 2);
  const Var ids = sorted[0];
  const Var order = sorted[1];
  Var rows = rows_at(tokens, order.call("floor_divide", {{"other", visits}}));
  const Var weights = rows_at(flattened(routing.weights), order).unsqueeze(-1);
  const Var ends = count_by_expert(ids, experts.count).call("cumsum", {{"dim", 0}, {"dtype", DType::int32}});
  const auto grouped_linear = [&](const std::string& name, Var x, int64_t width) {
    const Var matrices = experts.is_transposed
                             ? writer.parameter(name, {experts.count, x.size(1), width})
                             : writer.parameter(name, {experts.count, width, x.size(1)}).transpose(-2, -1);
    const Var product = x.call("_grouped_mm", {{"mat2", matrices}, {"offs", ends}});
    if (!experts.has_bias) return product;
    return product + rows_at(writer.parameter(name + "_bias", {experts.count, width}), ids);
  };

  if (experts.router.weights_inputs) rows = (rows * weights).to(tokens.dtype());
  rows = gated(grouped_linear("gate_up_proj", rows, 2 * experts.width), experts, activation);
  rows = grouped_linear("down_proj", rows, tokens.size(1));
  if (!experts.router.weights_inputs) rows = rows * weights;
  const Var returned = rows_at(rows, order.call("sort", {}, 2)[1]);
  return returned.view({tokens.size(0), visits, tokens.size(1)}).sum({1}).to(tokens.dtype());
}

}  // namespace

Var mixture_of_experts(ModuleWriter& writer, Var x, const ExpertsConfig& experts, const MlpConfig& shared,
                       std::vector<ExpertLoad>& loads) {
  const ModuleWriter::Scope scope(writer, writer.paths().mlp);
  if (const double jitter = experts.router.jitter; jitter > 0 && writer.config().is_training)
    x = x * x.call("uniform", {{"from", 1 - jitter}, {"to", 1 + jitter}});
  const Var tokens = x.view({x.size(0) * x.size(1), x.size(2)});
  const Routing routing = route(writer, tokens, experts, loads);
  const Var mixed = routed_experts(writer, tokens, routing, experts, shared.activation).view(x.shape());
  return shared.width == 0 ? mixed : mixed + writer.mlp(writer.paths().shared_expert, x, shared);
}

Var load_balancing_loss(const std::vector<ExpertLoad>& loads) {
  Var probabilities;
  Var counts;
  for (const ExpertLoad& load : loads) {
    const Var of_layer = load.probabilities.sum({0});
    probabilities = probabilities ? probabilities + of_layer : of_layer;
    const Var sent = count_by_expert(flattened(load.chosen), of_layer.size(0));
    counts = counts ? counts + sent : sent;
  }
  const auto rows = static_cast<double>(loads[0].probabilities.size(0) * count(loads));
  const Var shares = (counts * (1 / rows)).to(probabilities.dtype());
  return (shares * probabilities).sum({0}) * (static_cast<double>(counts.size(0)) / rows);
}

}  // namespace dtplan::models
