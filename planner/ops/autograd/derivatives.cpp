#include <algorithm>
#include <limits>

#include "planner/ops/autograd/derivation.h"

/// The ops that PyTorch's autograd runs for common operators, after its derivatives.yaml. A derived backward
/// op would give the same values. These also save the tensors and launch the kernels that PyTorch does, so a
/// plan's memory and time are those of an eager job.
namespace dtplan {
namespace {

using Formula = Var (*)(Derivation&);

/// For operators whose other results are only saved for the backward op.
void state(Registry& registry, std::initializer_list<const char*> names, const Derivative& derivative) {
  for (const char* name : names) {
    registry.set_derivative(name, [derivative](Derivation& d) {
      for (int saved = 1; saved < d.result_count(); ++saved) {
        if (d.gradient(saved)) return;
      }
      derivative(d);
    });
  }
}

/// For operators with a gradient only for `self`.
void state_self(Registry& registry, std::initializer_list<const char*> names, Formula formula) {
  state(registry, names, [formula](Derivation& d) { d.give("self", [&] { return formula(d); }); });
}

Attribute output_mask(Derivation& d, std::initializer_list<const char*> names) {
  Attribute::List mask;
  for (const char* name : names) mask.push_back({d.wants(name)});
  return {mask};
}

bool is_empty(Var x) { return element_count(x.shape()) == 0; }

void cat_derivative(Derivation& d) {
  const std::vector<Var> parts = d.list("tensors");
  if (std::ranges::any_of(parts, is_empty)) return;  // An empty part may have another rank.
  const int dim = wrap_dim(d.options().integer("dim"), d.result().rank());
  Shape starts = {0};
  for (const Var part : parts) starts.push_back(starts.back() + part.size(dim));
  d.give_each("tensors", [&](int part) {
    return d.gradient().call("slice.Tensor",
                             {{"dim", dim}, {"start", starts[part]}, {"end", starts[part + 1]}});
  });
}

void join_gradients(Derivation& d, const char* join) {
  if (is_empty(d["self"])) return;
  d.give("self", [&] {
    std::vector<Var> parts;
    for (int part = 0; part < d.result_count(); ++part)
      parts.push_back(d.gradient(part) ? d.gradient(part) : d.result(part).call("zeros_like"));
    return d.call(join, d.with({"dim"}, {{"tensors", parts}}));
  });
}

void state_views(Registry& r) {
  state_self(r, {"alias", "clone", "contiguous", "_to_copy", "to.dtype", "expand"},
             [](Derivation& d) { return d.gradient(); });
  state_self(r, {"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"}, [](Derivation& d) {
    return d.gradient().call("reshape", {{"shape", d["self"].shape()}});
  });
  state_self(r, {"t"}, [](Derivation& d) { return d.gradient().call("t"); });
  state_self(r, {"transpose.int"}, [](Derivation& d) {
    return d.gradient().call("transpose.int", d.with({"dim0", "dim1"}, {}));
  });
  state_self(r, {"permute"}, [](Derivation& d) {
    const Shape order = d.options().integers("dims");
    Shape inverse(order.size());
    for (int dim = 0; dim < count(order); ++dim) inverse[wrap_dim(order[dim], count(order))] = dim;
    return d.gradient().call("permute", {{"dims", inverse}});
  });
  state_self(r, {"slice.Tensor"}, [](Derivation& d) {
    const int64_t end = d.options().integer_or("end", std::numeric_limits<int64_t>::max());
    return d.call("slice_backward", d.with({"dim", "step"}, {{"grad_output", d.gradient()},
                                                             {"input_sizes", d["self"].shape()},
                                                             {"start", d.options().integer_or("start", 0)},
                                                             {"end", end}}));
  });
  state(r, {"cat", "concat"}, cat_derivative);
  state(r, {"stack"}, [](Derivation& d) {
    d.give_each("tensors", [&](int part) {
      return d.gradient().call("select.int", d.with({"dim"}, {{"index", part}}));
    });
  });
  for (const char* name : {"split.Tensor", "split_with_sizes", "split_with_sizes_copy", "chunk"})
    r.set_derivative(name, [](Derivation& d) { join_gradients(d, "cat"); });
  r.set_derivative("unbind.int", [](Derivation& d) { join_gradients(d, "stack"); });
}

/// The gradient of a sum, which is its result's gradient along all the reduced dims.
Var spread_over_input(Derivation& d) {
  const Var self = d["self"];
  const Shape dims = d.options().integers("dim");
  Shape kept = dims.empty() ? Shape(self.rank(), 1) : self.shape();
  for (const int64_t dim : dims) {
    if (!kept.empty()) kept[wrap_dim(dim, self.rank())] = 1;
  }
  return d.gradient().view(kept).to(self.dtype()).call("expand", {{"size", self.shape()}});
}

void state_arithmetic(Registry& r) {
  for (const bool subtracts : {false, true}) {
    state(r, {subtracts ? "sub.Tensor" : "add.Tensor"}, [subtracts](Derivation& d) {
      if (d.is_number("alpha") && d.options().real("alpha") == 1)
        d.give("other", [&] { return subtracts ? -d.gradient() : d.gradient(); });
      d.give("self", [&] { return d.gradient(); });
    });
  }
  state(r, {"mul.Tensor"}, [](Derivation& d) {
    d.give("other", [&] { return d.gradient().call("mul.Tensor", {d.argument("self", "other")}); });
    d.give("self", [&] { return d.gradient().call("mul.Tensor", d.with({"other"}, {})); });
  });
  state(r, {"div.Tensor"}, [](Derivation& d) {
    d.give("other", [&] { return -(d.gradient() * (d.result() / d["other"])); });
    d.give("self", [&] { return d.gradient().call("div.Tensor", d.with({"other"}, {})); });
  });
  state(r, {"pow.Tensor_Scalar"}, [](Derivation& d) {
    if (!d.is_number("exponent") || d.options().real("exponent") == 0) return;
    const double exponent = d.options().real("exponent");
    d.give("self", [&] { return d.gradient() * (d["self"].pow(exponent - 1) * exponent); });
  });
  state_self(r, {"neg"}, [](Derivation& d) { return -d.gradient(); });
  state_self(r, {"rsqrt"}, [](Derivation& d) {
    const Var cube = d.result().pow(3);
    return d.gradient() * -0.5 * cube;
  });
  state_self(r, {"sum"}, spread_over_input);
  state(r, {"mean"}, [](Derivation& d) {
    if (is_empty(d["self"])) return;
    const int64_t terms = element_count(d["self"].shape()) / element_count(d.result().shape());
    d.give("self", [&] { return spread_over_input(d).call("div.Scalar", {{"other", terms}}); });
  });
}

bool is_transposed(Var x) {
  const Graph& graph = x.writer->graph();
  if (graph.tensors[x.id].producer == kNone) return false;
  const Body& body = graph.nodes[graph.tensors[x.id].producer].body();
  return body.is_view() && body.contains<prim::Transpose>();
}

/// For `left` times `right`, with `matmul` as the backward op. As in PyTorch, the gradient of a transposed
/// weight is computed in the weight's own layout.
void give_matmul(Derivation& d, const char* left, const char* right, const char* matmul, const Args& rest) {
  const auto times = [&](Var a, Var b) {
    Args arguments = rest;
    arguments.emplace_back("mat2", b);
    return a.call(matmul, arguments);
  };
  if (d[left].dtype() != d.gradient().dtype() || d[right].dtype() != d.gradient().dtype()) return;
  d.give(right, [&] {
    return is_transposed(d[right]) ? times(d.gradient().transpose(-2, -1), d[left]).transpose(-2, -1)
                                   : times(d[left].transpose(-2, -1), d.gradient());
  });
  d.give(left, [&] { return times(d.gradient(), d[right].transpose(-2, -1)); });
}

void state_matmuls(Registry& r) {
  state(r, {"mm"}, [](Derivation& d) { give_matmul(d, "self", "mat2", "mm", {}); });
  state(r, {"bmm"}, [](Derivation& d) { give_matmul(d, "self", "mat2", "bmm", {}); });
  state(r, {"addmm"}, [](Derivation& d) {
    const auto is_one = [&](const char* name) { return d.is_number(name) && d.options().real(name) == 1; };
    if (is_one("beta")) d.give("self", [&] { return d.gradient(); });
    if (is_one("alpha")) give_matmul(d, "mat1", "mat2", "mm", {});
  });
  state(r, {"_grouped_mm"}, [](Derivation& d) {
    if (d["self"].rank() == 2 && d["mat2"].rank() == 3)
      give_matmul(d, "self", "mat2", "_grouped_mm", d.with({"offs"}, {}));
  });
}

Var from_output(Derivation& d, const char* op) {
  return d.call(op, {{"grad_output", d.gradient()}, {"output", d.result()}});
}

Var softmax_gradient(Derivation& d, const char* op) {
  return d.call(op, d.with({"dim"}, {{"grad_output", d.gradient()},
                                     {"output", d.result()},
                                     {"input_dtype", d["self"].dtype()}}));
}

void state_activations(Registry& r) {
  state_self(r, {"sigmoid"}, [](Derivation& d) { return from_output(d, "sigmoid_backward"); });
  state_self(r, {"tanh"}, [](Derivation& d) { return from_output(d, "tanh_backward"); });
  state_self(r, {"relu"}, [](Derivation& d) {
    return d.result().call("threshold_backward", {{"grad_output", d.gradient()}, {"threshold", 0}});
  });
  state_self(r, {"silu"}, [](Derivation& d) {
    return d["self"].call("silu_backward", {{"grad_output", d.gradient()}});
  });
  state_self(r, {"gelu"}, [](Derivation& d) {
    return d["self"].call("gelu_backward", d.with({"approximate"}, {{"grad_output", d.gradient()}}));
  });
  state_self(r, {"_softmax", "softmax.int", "_safe_softmax"},
             [](Derivation& d) { return softmax_gradient(d, "_softmax_backward_data"); });
  state_self(r, {"_log_softmax", "log_softmax.int"},
             [](Derivation& d) { return softmax_gradient(d, "_log_softmax_backward_data"); });
}

void state_layers(Registry& r) {
  state_self(r, {"nll_loss_forward"}, [](Derivation& d) {
    return d.call("nll_loss_backward",
                  d.with({"self", "target", "weight", "reduction", "ignore_index"},
                         {{"grad_output", d.gradient()}, {"total_weight", d.result(1)}}));
  });
  state(r, {"embedding"}, [](Derivation& d) {
    d.give("weight", [&] {
      // Many tokens add to one row, so the sum is kept wide.
      return d.call("embedding_dense_backward",
                    d.with({"indices", "padding_idx", "scale_grad_by_freq"},
                           {{"grad_output", d.gradient().widened()}, {"num_weights", d["weight"].size(0)}}));
    });
  });
  state(r, {"native_dropout"}, [](Derivation& d) {
    if (!d.is_number("p") || (d.options().has("train") && !d.options().flag("train"))) return;
    const double kept = 1 - d.options().real("p");
    d.give_all({"input"}, "native_dropout_backward",
               {{"grad_output", d.gradient()}, {"mask", d.result(1)}, {"scale", kept == 0 ? 0 : 1 / kept}});
  });
  state(r, {"native_layer_norm"}, [](Derivation& d) {
    d.give_all({"input", "weight", "bias"}, "native_layer_norm_backward",
               d.with({"input", "normalized_shape", "weight", "bias"},
                      {{"grad_out", d.gradient()},
                       {"mean", d.result(1)},
                       {"rstd", d.result(2)},
                       {"output_mask", output_mask(d, {"input", "weight", "bias"})}}));
  });
  state(r, {"_fused_rms_norm"}, [](Derivation& d) {
    d.give_all({"input", "weight"}, "_fused_rms_norm_backward",
               d.with({"input", "normalized_shape", "weight"},
                      {{"grad_out", d.gradient()},
                       {"rstd", d.result(1)},
                       {"output_mask", output_mask(d, {"input", "weight"})}}));
  });
}

/// What every attention kernel's backward op takes. `upstream` is its name for the output's gradient.
Args attention_arguments(Derivation& d, const char* upstream, std::initializer_list<const char*> own) {
  return d.with(own, d.with({"query", "key", "value", "dropout_p", "is_causal", "scale"},
                            {{upstream, d.gradient()}, {"out", d.result()}, {"logsumexp", d.result(1)}}));
}

void state_attention(Registry& r) {
  state(r, {"_scaled_dot_product_flash_attention_for_cpu"}, [](Derivation& d) {
    if (d.options().real("dropout_p") != 0) return;
    d.give_all({"query", "key", "value"}, "_scaled_dot_product_flash_attention_for_cpu_backward",
               attention_arguments(d, "grad_out", {"attn_mask"}));
  });
  state(r, {"_scaled_dot_product_efficient_attention"}, [](Derivation& d) {
    if (!d.options().flag("compute_log_sumexp")) return;
    Args arguments = attention_arguments(d, "grad_out_", {"attn_bias"});
    arguments.insert(arguments.end(),
                     {{"philox_seed", d.result(2)},
                      {"philox_offset", d.result(3)},
                      {"grad_input_mask", output_mask(d, {"query", "key", "value", "attn_bias"})}});
    d.give_all({"query", "key", "value", "attn_bias"}, "_scaled_dot_product_efficient_attention_backward",
               arguments);
  });
  state(r, {"dtplan::attention"}, [](Derivation& d) {
    if (d.options().real("dropout_p") != 0 && !d["philox_seed"]) return;
    d.give_all(
        {"query", "key", "value", "sinks"}, "dtplan::attention_backward",
        attention_arguments(d, "grad_out",
                            {"attn_mask", "sinks", "segments", "softcap", "window", "chunk", "philox_seed"}));
  });
}

}  // namespace

void define_derivatives(Registry& registry) {
  state_views(registry);
  state_arithmetic(registry);
  state_matmuls(registry);
  state_activations(registry);
  state_layers(registry);
  state_attention(registry);
}

}  // namespace dtplan
