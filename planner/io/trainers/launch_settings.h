#pragma once

#include <map>

#include "planner/io/text/files.h"
#include "planner/trainers/layout.h"

/// A trainer's own settings, read and written.
namespace dtplan::io {

/// The keys of a file with their values, and which of them have been read.
class LaunchSettings {
 public:
  /// As in a list of arguments, the last value counts. A key that may not be given at all cannot be read.
  void add(const std::string& key, std::vector<std::string> values, int line, bool is_doubtful = false);

  bool has(const std::string& key);
  /// Its words; none if it is not there.
  std::vector<std::string> words(const std::string& key);
  std::string word(const std::string& key, std::string_view otherwise);
  int64_t number(const std::string& key, int64_t otherwise, int64_t least = 1);
  /// The place of its word in `names`, whatever its case.
  size_t choice(const std::string& key, const std::vector<std::string>& names, size_t otherwise = 0);
  bool flag(const std::string& key, bool otherwise) {
    return choice(key, {"false", "true"}, otherwise ? 1 : 0) == 1;
  }

  /// Says that the price leaves out a small effect of the key, or of its absence.
  static void approximate(const std::string& key, std::string_view how);
  [[noreturn]] void fail(const std::string& key, const std::string& cause) const;
  /// Throws, naming each key that has not been read and that matches none of the globs.
  void refuse_unread(const std::vector<std::string>& harmless) const;

 private:
  struct Entry {
    std::vector<std::string> values;
    int line;
    bool is_doubtful, is_read = false;
  };
  std::map<std::string, Entry> entries_;
};

/// What a file says of its job before the model is known.
struct Launch {
  Degrees degrees;
  int64_t batch, length;
  int64_t microbatch;  ///< A data-parallel rank's samples in one.
};

/// One trainer's format. A `gpus` of 0 is not given.
struct TrainerFormat {
  std::string_view release;
  LaunchSettings (*parse)(const std::string& text);
  Launch (*read_launch)(LaunchSettings& settings, int gpus);
  /// Fills in the rest of a layout that has its degrees and micro-batches.
  void (*read_layout)(LaunchSettings& settings, const DecoderFacts& facts, TrainerLayout& layout);
  std::string (*write)(const TrainerLayout& layout, const DecoderFacts& facts);
  std::string_view harmless;  ///< Globs of the keys that cost nothing, between spaces.
};
const TrainerFormat& torchtitan_format();
const TrainerFormat& megatron_format();

/// The ranks that are left for a degree, once `others` have theirs.
int remaining_ranks(int gpus, int64_t others);

class SettingsFile {
 public:
  /// With no trainer, a file that is named *.toml is torchtitan's, and any other Megatron's.
  SettingsFile(Path path, std::optional<Trainer> trainer, int gpus);

  Trainer trainer() const { return trainer_; }
  const Launch& launch() const { return launch_; }
  /// `options` are from for_trainer(). Throws if the file has a key that is neither understood, harmless nor
  /// matched by a glob of `ignored`, or a layout that cannot be priced.
  TrainerLayout layout(const DecoderFacts& facts, const PlanOptions& options,
                       std::vector<std::string> ignored);

 private:
  Path path_;
  Trainer trainer_;
  LaunchSettings settings_;
  Launch launch_{};
};

/// The trainer's settings for a plan, under comments that say what they are predicted to take. Throws a
/// Rejection if it cannot express the plan.
std::string settings_text(const Plan& plan, Trainer trainer);

}  // namespace dtplan::io
