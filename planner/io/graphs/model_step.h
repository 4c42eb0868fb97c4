#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace dtplan::io {

/// What a model's config does not say, or is not to decide.
struct ModelStep {
  int64_t batch = 0, length = 0;  ///< 0 if not given.
  bool is_forward = false;
  /// Keys of the config, each with a new value in JSON or as a bare word.
  std::vector<std::pair<std::string, std::string>> overrides{};
  std::vector<std::string> family_files{};  ///< Families that go before the shipped ones.
  bool has_unfused_attention = false;
  /// For a config that is given no sizes. Other formats pass over these three.
  int64_t usual_batch = 0, usual_length = 0;
  bool is_for_trainer = false;  ///< Its weights are then bfloat16, unless an override says otherwise.

  bool is_given() const {
    return batch > 0 || length > 0 || is_forward || has_unfused_attention || !overrides.empty() ||
           !family_files.empty();
  }
};

}  // namespace dtplan::io
