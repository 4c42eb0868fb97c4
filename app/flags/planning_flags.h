#pragma once

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

#include "app/flags/framework_flags.h"
#include "app/flags/pipeline_flags.h"
#include "app/flags/recipe_flags.h"
#include "app/flags/trainer_flags.h"
#include "app/output/terminal.h"
#include "planner/compare/following.h"
#include "planner/io/documents.h"

namespace dtplan::app {

/// The flags of every subcommand that plans a graph.
class PlanningFlags {
 public:
  void add_to(CLI::App& command);

  io::Document open(const io::Path& path) const;
  /// `path` is only for messages.
  PlannedProgram plan(Model model, const io::Path& path, ProgressLine& progress,
                      ProblemObserver on_problem = {}, const Guide& guide = {}) const;
  /// Adds the backward pass and the pins.
  void prepare(Model& model, const io::Path& path) const;
  /// `progress` must outlive the result. `cluster` is for when no flag names one.
  PlanOptions options(ProgressLine& progress, const Cluster& cluster = default_cluster()) const;
  /// Throws if a flag was given that only a search could honour.
  void refuse_for_finished_plan(const io::Path& path) const;

  /// Shows the plan step by step if --trace was given: on stderr if stdout is kept for JSON.
  void trace(const PlannedProgram& planned, bool is_json) const;

  uint64_t seed() const { return seed_; }
  const PipelineFlags& pipeline() const { return pipeline_; }
  int threads() const { return threads_; }
  std::optional<Trainer> trainer() const { return trainer_.trainer(target_); }
  /// 0 if neither --gpus nor --settings says.
  int gpus() const;
  /// That of --settings, if they are given. `model` is prepared.
  std::optional<TrainerLayout> given_layout(const Model& model, const PlanOptions& options) const;

 private:
  std::string mesh_, cluster_, memory_, strategy_ = "auto", target_;
  std::vector<std::string> pins_, dims_, rules_;
  io::ModelStep step_;
  RecipeFlags recipe_;
  PipelineFlags pipeline_;
  FrameworkFlags framework_;
  TrainerFlags trainer_;
  bool train_ = false;
  bool explicit_ = false;
  bool trace_ = false;
  bool keeps_best_on_interrupt_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t seed_ = 0;
  int threads_ = 1;
  double time_limit_ = 0;
  std::vector<const CLI::Option*> search_flags_;
};

}  // namespace dtplan::app
