#include "app/flags/model_flags.h"

#include <algorithm>
#include <array>

#include "app/flags/flag_values.h"
#include "planner/base/error.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan::app {
namespace {

struct SizeFlag {
  const char *names, *key;
};

constexpr std::array<SizeFlag, 9> kSizeFlags = {{{"--layers", "num_hidden_layers"},
                                                 {"--hidden", "hidden_size"},
                                                 {"--heads", "num_attention_heads"},
                                                 {"--kv-heads", "num_key_value_heads"},
                                                 {"--head-dim", "head_dim"},
                                                 {"--intermediate", "intermediate_size"},
                                                 {"--vocab", "vocab_size"},
                                                 {"--experts", "num_local_experts"},
                                                 {"--top-k", "num_experts_per_tok"}}};

/// Rewrites counts and Python's constants. A suffix is taken only for a size, since rope_theta=500k is not
/// meant in 1024s.
std::string as_json(const std::string& key, std::string_view value) {
  if (value == "True" || value == "False") return lowercase(value);
  if (value == "None") return "null";
  const bool is_size = key == "max_position_embeddings" || key == "sliding_window" ||
                       std::ranges::count(kSizeFlags, key, &SizeFlag::key) > 0;
  const bool has_letters = value.find_first_not_of("0123456789,_+") != std::string_view::npos;
  const std::optional<int64_t> count = is_size || !has_letters ? parse_count(value) : std::nullopt;
  return count ? std::to_string(*count) : std::string(value);
}

}  // namespace

void add_model_flags(CLI::App& command, io::ModelStep& step) {
  const auto listed = [](CLI::Option* option, const char* type) {
    return option->group("For a Hugging Face config")->type_name(type);
  };
  const CLI::Validator size = count_between(1, 1 << 28);
  listed(command.add_option("--batch", step.batch, "Sequences in a step, over all GPUs"), "N")
      ->transform(size);
  listed(command.add_option("--seq", step.length, "Tokens in a sequence"), "N")->transform(size);
  listed(command.add_flag("--forward", step.is_forward, "Returns the logits, not the loss and the gradients"),
         "");

  listed(command.add_flag_callback(
             "--mtp", [&step] { step.overrides.emplace_back("multi_token_prediction", "true"); },
             "Also trains the model's layers for multi-token prediction"),
         "");
  listed(command.add_flag("--unfused-attention", step.has_unfused_attention,
                          "Makes the whole matrix of scores, as code without FlashAttention does"),
         "");
  listed(command.add_option("--family", step.family_files, "Adds a model family; may be repeated"), "FILE")
      ->allow_extra_args(false);
  // Scripts and plans' origins may still give it.
  listed(command.add_flag("--whole-kernels"), "")
      ->description("Has no effect: a config always gives the kernels of eager PyTorch");

  const auto add_override = [&](const char* names, const char* key) {
    return command.add_option_function<std::string>(
        names, [&step, key](const std::string& value) { step.overrides.emplace_back(key, value); },
        fmt::format("Overrides {}", key));
  };
  for (const SizeFlag& flag : kSizeFlags) listed(add_override(flag.names, flag.key), "N")->transform(size);
  listed(add_override("--dtype", "dtype"), "NAME");
  const auto set = [&step](const std::vector<std::string>& assignments) {
    for (const std::string& assignment : assignments) {
      const size_t equals = assignment.find('=');
      if (equals == std::string::npos)
        throw InputError("--set '{}': write KEY=VALUE, as in tie_word_embeddings=true", assignment);
      const std::string key(trim(std::string_view(assignment).substr(0, equals)));
      step.overrides.emplace_back(key, as_json(key, trim(std::string_view(assignment).substr(equals + 1))));
    }
  };
  listed(command.add_option_function<std::vector<std::string>>("--set", set,
                                                               "Overrides any key; may be repeated"),
         "KEY=VALUE")
      ->allow_extra_args(false);
}

}  // namespace dtplan::app
