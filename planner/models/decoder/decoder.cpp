#include "planner/models/decoder/decoder.h"

#include "planner/models/decoder/attention.h"
#include "planner/models/decoder/experts.h"
#include "planner/step/passes/backward.h"

namespace dtplan::models {
namespace {

using Scope = ModuleWriter::Scope;
constexpr int64_t kIgnoredLabel = -100;
constexpr int64_t kSumReduction = 2;  // PyTorch's at::Reduction::Sum.

/// Moves each row of `text`, [batch, rows], this many places towards its start, and fills its end.
Var shifted(Var text, int64_t places, int64_t fill) {
  const Var padded = text.call("constant_pad_nd", {{"pad", Shape{0, places}}, {"value", fill}});
  return padded.slice(places, padded.size(1)).call("clone");
}

/// The mean cross-entropy of each position's logits against the label `ahead` positions later. As under
/// transformers' Trainer, a sum is divided by a count of labels, which ranks then exchange only once.
Var cross_entropy(Var logits, Var labels, int64_t ahead) {
  const int64_t tokens = element_count(labels.shape());
  const Var scores = logits.widened().view({tokens, logits.size(-1)});
  const Var targets = shifted(labels, ahead, kIgnoredLabel).view({tokens});
  const Var logs = scores.call("_log_softmax", {{"dim", 1}});
  const Var labelled = targets.call("ne.Scalar", {{"other", kIgnoredLabel}}).sum({0}).to(scores.dtype());
  const Args summed = {{"target", targets}, {"reduction", kSumReduction}, {"ignore_index", kIgnoredLabel}};
  return logs.call("nll_loss_forward", summed, 2)[0] / labelled;
}

class Decoder {
 public:
  explicit Decoder(const DecoderConfig& config) : config_(config), paths_(config.paths), writer_(config) {}

  Graph forward_pass() {
    const TensorType text{{config_.batch, config_.length}, DType::int64};
    const Var ids = writer_.input("input_ids", text);
    const Var labels = config_.is_training ? writer_.input("labels", text) : Var{};
    Var hidden = stack(ids);
    if (!config_.is_training) return writer_.finish(logits(hidden), "logits");

    Var loss = cross_entropy(logits(hidden), labels, 1);
    const int depths = count(config_.mtp_layers);
    for (int depth = 0; depth < depths; ++depth) {
      hidden = mtp_layer(hidden, shifted(ids, depth + 1, 0), depth);
      loss = loss + cross_entropy(logits(hidden), labels, depth + 2) * (config_.mtp_loss_weight / depths);
    }
    if (!loads_.empty()) loss = loss + load_balancing_loss(loads_) * config_.balance_loss_weight;
    return writer_.finish(loss, "loss");
  }

 private:
  Var norm(const std::string& name, Var x) { return name.empty() ? x : writer_.norm(name, x, config_.norm); }

  Var embed(Var ids) {
    const Scope scope(writer_, paths_.embedding);
    if (!table_) table_ = writer_.parameter("weight", {config_.vocabulary, config_.width});
    const Var rows = writer_.call(
        "embedding", {{"weight", table_}, {"indices", ids}, {"padding_idx", config_.padding_token}});
    return scaled(rows, config_.embedding_scale);
  }

  Var learned_positions() {
    const Scope scope(writer_, paths_.positions);
    return writer_.call("embedding",
                        {{"weight", writer_.parameter("weight", {config_.learned_positions, config_.width})},
                         {"indices", writer_.call("arange", {{"end", config_.length}})}});
  }

  /// The last hidden state, after its norm.
  Var stack(Var ids) {
    const Scope scope(writer_, paths_.model);
    Var x = embed(ids);
    if (config_.learned_positions > 0) x = x + learned_positions();
    x = writer_.dropout(x, config_.embedding_dropout);
    for (const auto* layers : {&config_.layers, &config_.mtp_layers}) {
      for (const DecoderLayer& layer : *layers) {
        if (layer.attention.rope) rotary_.add(writer_, *layer.attention.rope);
      }
    }
    for (int index = 0; index < count(config_.layers); ++index) {
      const Scope of_layer(writer_, layer_name(index));
      x = block(x, config_.layers[index]);
    }
    return norm(paths_.final_norm, x);
  }

  std::string layer_name(int index) const { return fmt::format("{}.{}", paths_.layers, index); }

  Var block(Var x, const DecoderLayer& layer) {
    const auto add = [&](Var branch, const std::string& norm_after) {
      return x + scaled(writer_.dropout(norm(norm_after, branch), config_.residual_dropout),
                        config_.residual_scale);
    };
    x = add(self_attention(writer_, norm(paths_.norm_before_attention, x), layer.attention, rotary_),
            paths_.norm_after_attention);
    const Var normed = norm(paths_.norm_before_mlp, x);
    return add(layer.experts ? mixture_of_experts(writer_, normed, *layer.experts, layer.mlp, loads_)
                             : writer_.mlp(paths_.mlp, normed, layer.mlp),
               paths_.norm_after_mlp);
  }

  /// DeepSeek-V3's multi-token prediction: a block over the last depth's state and the next token's
  /// embedding. Its checkpoints number these layers on from the main ones.
  Var mtp_layer(Var hidden, Var next_ids, int depth) {
    const Scope scope(writer_, paths_.model);
    const Var embedded = embed(next_ids);
    const Scope of_layer(writer_, layer_name(count(config_.layers) + depth));
    const Var both = writer_.cat({norm("enorm", embedded), norm("hnorm", hidden)});
    const Var x = writer_.linear("eh_proj", both, config_.width, false);
    return norm("shared_head.norm", block(x, config_.mtp_layers[depth]));
  }

  Var logits(Var hidden) {
    const Scope scope(writer_, paths_.head);
    if (!head_) head_ = config_.ties_embeddings ? table_ : writer_.parameter("weight", table_.shape());
    const Var plain = scaled(project(hidden, head_.call("t"), {}), config_.logit_scale);
    const double cap = config_.logit_softcap;
    return cap == 0 ? plain : (plain / cap).call("tanh") * cap;
  }

  const DecoderConfig& config_;
  const ModulePaths& paths_;
  ModuleWriter writer_;
  RotaryTables rotary_;
  Var table_, head_;
  std::vector<ExpertLoad> loads_;
};

}  // namespace

Graph decoder_graph(const DecoderConfig& config) {
  Model model{Decoder(config).forward_pass()};
  if (config.is_training) add_backward_pass(model);
  for (GraphOutput& output : model.graph.outputs) {
    if (output.gradient_of != kNone) output.name = model.graph.inputs[output.gradient_of].path + ".grad";
  }
  return std::move(model.graph);
}

}  // namespace dtplan::models
