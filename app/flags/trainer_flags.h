#pragma once

#include <CLI/CLI.hpp>

#include "planner/io/trainers/launch_settings.h"

namespace dtplan::app {

/// The flags that hold a plan to a trainer, or to its settings.
class TrainerFlags {
 public:
  /// `command` must have the other planning flags already.
  std::vector<const CLI::Option*> add_to(CLI::App& command);

  bool has_settings() const { return !settings_.empty(); }
  int gpus() const { return gpus_; }
  /// That of `target`, or else of the settings.
  std::optional<Trainer> trainer(const std::string& target) const;
  /// Null if there are none.
  io::SettingsFile* settings(const std::string& target) const;
  const std::vector<std::string>& ignored() const { return ignored_; }

 private:
  std::string settings_;
  std::vector<std::string> ignored_;
  int gpus_ = 0;
  mutable std::optional<io::SettingsFile> file_;  ///< Read once, since it may be a stream.
};

}  // namespace dtplan::app
