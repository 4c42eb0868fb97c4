#pragma once

#include <CLI/CLI.hpp>

#include <algorithm>
#include <string>
#include <vector>

#include "app/flags/flag_values.h"
#include "planner/base/error.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {

/// The flags that say how a graph becomes a training step.
class RecipeFlags {
 public:
  std::vector<const CLI::Option*> add_to(CLI::App& command) {
    const auto add = [&](const char* name, std::string& value, const std::vector<std::string>& choices,
                         const char* help) {
      return add_value(command, name, "NAME", value, help)
          ->transform(CLI::IsMember(choices, CLI::ignore_case));
    };
    std::vector<std::string> levels(kRecomputeNames.begin(), kRecomputeNames.end());
    levels.insert(levels.begin(), "auto");
    return {
        add("--optimizer", optimizer_, {kOptimizerNames.begin(), kOptimizerNames.end()},
            "Adds the optimizer's update and its state to the step; by default, room for AdamW's state"),
        add("--precision", precision_, {"mixed", "pure"},
            "For the optimizer: float32 master weights, state and reduction (mixed, the default), or none"),
        command.add_flag("--half-gradients", sums_in_half_,
                         "With an optimizer, sums and reduces 16-bit weights' gradients in 16 bits"),
        add("--fp8", fp8_, {kFp8Names.begin(), kFp8Names.end()},
            "Prices the linear layers' matmuls in fp8, with these scales"),
        add("--recompute", recompute_, levels,
            "Which activations the backward pass makes again; by default auto"),
        add_value(command, "--microbatches", "auto|N", microbatches_,
                  "Sums the gradients of this many parts of the batch; by default auto"),
        add_value(command, "--loss-chunks", "auto|N", loss_chunks_,
                  "Makes the logits for this many parts of the tokens in turn; by default auto"),
        command.add_flag("--fused", is_fused_,
                         "Runs each chain of pointwise ops as one kernel, as a compiler would"),
        command.add_flag("--unfused-loss", leaves_loss_,
                         "With --fused, leaves the ops on the logits as they are"),
        add("--balance-loss", balance_, {"batch", "microbatch"},
            "What a load-balancing loss is taken over; by default the batch, which then stays whole"),
        add_value(command, "--expert-imbalance", "FACTOR", imbalance_,
                  "The rows that the fullest rank's experts get, over the mean; by default 1.1"),
    };
  }

  /// If not, the optimizer is taken to be the user's own AdamW.
  bool names_optimizer() const { return !optimizer_.empty(); }

  RecipeOptions options() const {
    RecipeOptions options{
        names_optimizer() ? named<Optimizer>(kOptimizerNames, optimizer_) : Optimizer::adamw,
        precision_ == "mixed",
        is_fused_,
        {},
        {}};
    if (recompute_ != "auto") options.recompute = named<Recompute>(kRecomputeNames, recompute_);
    options.fp8 = named<Fp8>(kFp8Names, fp8_);
    options.sums_in_half = sums_in_half_;
    options.fuses_loss = !leaves_loss_;
    options.balances_microbatches = balance_ == "microbatch";
    if (!imbalance_.empty()) options.expert_imbalance = parse_real(imbalance_).value_or(0);
    if (!(options.expert_imbalance >= 1 && options.expert_imbalance <= kMaxExpertImbalance))
      throw InputError("--expert-imbalance '{}': give a factor from 1, for even routing, to {}, such as 1.2",
                       imbalance_, kMaxExpertImbalance);
    options.microbatches = count_or_auto("--microbatches", microbatches_, kMaxMicrobatches);
    options.loss_chunks = count_or_auto("--loss-chunks", loss_chunks_, kMaxLossChunks);
    options.key_head_copies.reset();
    return options;
  }

 private:
  static std::optional<int> count_or_auto(const char* flag, const std::string& text, int most) {
    if (lowercase(text) == "auto") return std::nullopt;
    const int64_t parts = parse_count(text).value_or(0);
    if (parts < 1 || parts > most)
      throw InputError("{} '{}': give auto, or a number from 1 to {}", flag, text, most);
    return static_cast<int>(parts);
  }

  template <class Choice, class Names>
  static Choice named(const Names& names, const std::string& name) {
    return static_cast<Choice>(std::ranges::find(names, name) - names.begin());
  }

  std::string optimizer_, imbalance_, balance_, precision_ = "mixed", recompute_ = "auto",
                                                microbatches_ = "auto";
  std::string fp8_ = "none", loss_chunks_ = "auto";
  bool is_fused_ = false, sums_in_half_ = false, leaves_loss_ = false;
};

}  // namespace dtplan::app
