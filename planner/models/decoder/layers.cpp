#include "planner/models/decoder/layers.h"

#include <limits>

namespace dtplan::models {
namespace {

constexpr int64_t kIgnoredLabel = -100;

/// For an op whose one backward call gives the gradients of all its operands.
Tape::Rule all_at_once(std::function<std::vector<Var>(Var)> pull) {
  return [pull = std::move(pull), made = std::vector<Var>()](Var gradient, int operand) mutable {
    if (made.empty()) made = pull(gradient);
    return made[operand];
  };
}

Var sigmoid(Var x) { return x.tape->call("sigmoid", {{"self", x}}); }
Var subtract(Var a, Var b) { return a.tape->call("sub.Tensor", {{"self", a}, {"other", b}}); }
Var divide(Var a, Var b) { return a.tape->call("div.Tensor", {{"self", a}, {"other", b}}); }
Var where(Var condition, Var x) {
  return x.tape->call("where.ScalarOther", {{"condition", condition}, {"self", x}, {"other", int64_t{0}}});
}
Var sum(Var x, const Shape& dims) {
  return x.tape->call("sum.dim_IntList", {{"self", x}, {"dim", dims}, {"keepdim", !dims.empty()}});
}

/// An exported joint graph holds it in pieces, and a forward graph whole.
Var silu(Var x, bool is_whole) {
  Tape& tape = *x.tape;
  if (is_whole || !tape.is_training()) {
    return tape.with_gradient(tape.call("silu", {{"self", x}}), {x}, [x](Var gradient, int) {
      return x.tape->call("silu_backward", {{"grad_output", gradient}, {"self", x}});
    });
  }
  const Var wide = widened(x.detached());
  return tape.with_gradient(cast(wide * sigmoid(wide), x.dtype()), {x}, [x](Var gradient, int) {
    const Var gate = sigmoid(x);
    const Var ones = x.tape->call("ones_like", {{"self", x}});
    return gradient * (gate * (x * subtract(ones, gate) + 1));
  });
}

Var attention_with_dropout(std::vector<Arg> arguments, const std::vector<Var>& operands, Var mask) {
  Tape& tape = *operands[0].tape;
  arguments.emplace_back("attn_bias", mask);
  std::vector<Arg> forward = arguments;
  forward.emplace_back("compute_log_sumexp", true);
  const std::vector<Var> made = tape.call("_scaled_dot_product_efficient_attention", forward, 4);
  return tape.with_gradient(
      made[0], operands, all_at_once([=](Var gradient) mutable {
        arguments.insert(arguments.end(), {{"grad_out_", gradient},
                                           {"out", made[0]},
                                           {"logsumexp", made[1]},
                                           {"philox_seed", made[2]},
                                           {"philox_offset", made[3]}});
        arguments.emplace_back("grad_input_mask", Attribute::List{{true}, {true}, {true}, {false}});
        return gradient.tape->call("_scaled_dot_product_efficient_attention_backward", arguments, 4);
      }));
}

}  // namespace

Var embedding(Var table, Var indices, int64_t padding) {
  Tape& tape = *table.tape;
  const Var rows = tape.call("embedding", {{"weight", table}, {"indices", indices}});
  return tape.with_gradient(rows, {table}, [=](Var gradient, int) {
    // Many tokens add to one row, so the sum is kept wide.
    return cast(table.tape->call("embedding_dense_backward", {{"grad_output", widened(gradient)},
                                                              {"indices", indices},
                                                              {"num_weights", table.size(0)},
                                                              {"padding_idx", padding},
                                                              {"scale_grad_by_freq", false}}),
                table.dtype());
  });
}

Var rms_norm(Var x, Var weight, double epsilon) {
  const Var wide = widened(x);
  return weight * cast(wide * rsqrt(mean(power(wide, 2)) + epsilon), x.dtype());
}

Var layer_norm(Var x, Var weight, Var bias, double epsilon) {
  std::vector<Arg> arguments = {
      {"input", x}, {"normalized_shape", weight.shape()}, {"weight", weight}, {"bias", bias}};
  std::vector<Arg> forward = arguments;
  forward.emplace_back("eps", epsilon);
  const std::vector<Var> made = x.tape->call("native_layer_norm", forward, 3);
  return x.tape->with_gradient(made[0], {x, weight, bias}, all_at_once([=](Var gradient) mutable {
                                 arguments.insert(arguments.end(),
                                                  {{"grad_out", gradient},
                                                   {"mean", made[1]},
                                                   {"rstd", made[2]},
                                                   {"output_mask", Attribute::List(3, {true})}});
                                 return x.tape->call("native_layer_norm_backward", arguments, 3);
                               }));
}

Var activate(Var x, const DecoderConfig& config) {
  const Activation activation = config.activation;
  if (activation == Activation::silu) return silu(x, config.has_whole_kernels);
  if (activation == Activation::relu)
    return x.tape->call_with_derived_gradient("relu", {{"self", x}}, {x})[0];
  const Arg form("approximate", std::string(activation == Activation::gelu ? "none" : "tanh"));
  return x.tape->with_gradient(x.tape->call("gelu", {{"self", x}, form}), {x}, [=](Var gradient, int) {
    return x.tape->call("gelu_backward", {{"grad_output", gradient}, {"self", x}, form});
  });
}

Var dropout(Var x, double rate) {
  if (rate == 0 || !x.tape->is_training()) return x;
  const std::vector<Var> made =
      x.tape->call("native_dropout", {{"input", x}, {"p", rate}, {"train", true}}, 2);
  return x.tape->with_gradient(made[0], {x}, [=](Var gradient, int) {
    return x.tape->call("native_dropout_backward",
                        {{"grad_output", gradient}, {"mask", made[1]}, {"scale", 1 / (1 - rate)}});
  });
}

Var attention(Var query, Var key, Var value, Var mask, double scale, const DecoderConfig& config) {
  Tape& tape = *query.tape;
  const double rate = tape.is_training() ? config.attention_dropout : 0;
  std::vector<Arg> arguments = {
      {"query", query}, {"key", key}, {"value", value}, {"dropout_p", rate}, {"is_causal", config.is_causal},
      {"scale", scale}};
  if (rate > 0) return attention_with_dropout(arguments, {query, key, value}, mask);
  arguments.emplace_back("attn_mask", mask);
  const std::vector<Var> made = tape.call("_scaled_dot_product_flash_attention_for_cpu", arguments, 2);
  return tape.with_gradient(
      made[0], {query, key, value}, all_at_once([=](Var gradient) mutable {
        arguments.insert(arguments.end(), {{"grad_out", gradient}, {"out", made[0]}, {"logsumexp", made[1]}});
        return query.tape->call("_scaled_dot_product_flash_attention_for_cpu_backward", arguments, 3);
      }));
}

Var window_mask(Tape& tape, int64_t window, const DecoderConfig& config) {
  const Var closed = tape.call("full", {{"size", Shape{config.length, config.length}},
                                        {"fill_value", -std::numeric_limits<double>::infinity()},
                                        {"dtype", config.dtype}});
  if (config.is_causal) return tape.call("tril", {{"self", closed}, {"diagonal", -window}});
  const Var behind = tape.call("tril", {{"self", closed}, {"diagonal", -window - 1}});
  return behind + transpose(behind, 0, 1);
}

Var next_token_loss(Var logits, Var labels, const DecoderConfig& config) {
  Tape& tape = *logits.tape;
  const int64_t tokens = element_count(labels.shape());
  const Var scores = view(widened(logits), {tokens, logits.size(-1)});
  const Var padded =
      tape.call("constant_pad_nd", {{"self", labels}, {"pad", Shape{0, 1}}, {"value", kIgnoredLabel}});
  const Var targets = view(tape.call("clone", {{"self", slice(padded, 1, padded.size(1))}}), {tokens, 1});
  const Arg class_dim("dim", int64_t{1});
  const Var logs = tape.call("_log_softmax", {{"self", scores}, class_dim, {"half_to_float", false}});
  const Var counts = tape.call("ne.Scalar", {{"self", targets}, {"other", kIgnoredLabel}});
  const Var classes = where(counts, targets);
  const Var each = where(counts, -tape.call("gather", {{"self", logs}, class_dim, {"index", classes}}));
  const Var total = cast(sum(counts, {}), scores.dtype());
  return tape.with_gradient(
      divide(sum(each, {}), total), {scores}, [=, is_whole = config.has_whole_kernels](Var gradient, int) {
        if (is_whole) {
          const Var of_logs = logs.tape->call("nll_loss_backward", {{"grad_output", gradient},
                                                                    {"self", logs},
                                                                    {"target", view(targets, {tokens})},
                                                                    {"total_weight", total}});
          return logs.tape->call(
              "_log_softmax_backward_data",
              {{"grad_output", of_logs}, {"output", logs}, class_dim, {"input_dtype", scores.dtype()}});
        }
        const Var zeros = logs.tape->call("zeros_like", {{"self", logs}});
        const Var picked = logs.tape->call("scatter.value",
                                           {{"self", zeros}, class_dim, {"index", classes}, {"value", -1.0}});
        const Var of_logs = picked * where(counts, divide(gradient, total));
        const Var probabilities = logs.tape->call("exp", {{"self", logs}});
        return subtract(of_logs, probabilities * sum(of_logs, {1}));
      });
}

}  // namespace dtplan::models
