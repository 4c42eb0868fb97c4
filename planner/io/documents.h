#pragma once

#include <string>
#include <variant>

#include "planner/io/graphs/model_step.h"
#include "planner/io/graphs/symbolic_size.h"
#include "planner/io/plans/origin.h"
#include "planner/io/text/files.h"
#include "planner/plan/plan.h"

/// Opening and saving dtplan's files. Formats are told apart by content, never by name.
namespace dtplan::io {

struct Document {
  std::variant<Model, Plan> contents;
  Path weights{};   ///< The .pt2 that holds the graph's weights; empty if there is none.
  Origin origin{};  ///< Of a plan.

  /// The graph. A plan gives way to the graph that it was made from.
  Model& model() {
    if (const Plan* plan = std::get_if<Plan>(&contents)) contents = Model(plan->source_model());
    return std::get<Model>(contents);
  }
};

struct ReadOptions {
  DimValues dims{};
  CustomRules rules{};
  ModelStep step{};
  /// Rejects a plan whose throughput does not follow from its times as this release works it out.
  bool judges_summary = false;
};

/// The operators of these dtplan.rules/1 files, over the built-in ones.
CustomRules open_rules(const std::vector<std::string>& paths);

/// A graph in any format, a model's config, or a plan.
Document open_document(const Path& file_or_folder, const ReadOptions& options = {});
/// Throws unless it is a plan.
Document open_plan(const Path& path, const ReadOptions& options = {});
/// Only the origin, which is all that is needed to replace a plan that can no longer be read whole.
Origin open_origin(const Path& plan);
/// A Hugging Face config.json, or the folder that holds one.
Model open_model_config(const Path& path, const ModelStep& step);

/// Otherwise it spells a mesh out, though a folder of results may have the same name.
bool names_a_mesh_file(const std::string& text);
/// "dp=4,tp=2", "4x2", or a mesh file.
Mesh open_mesh(const std::string& text_or_path);
/// A preset's name, or a cluster file.
Cluster open_cluster(const std::string& name_or_path);

std::string graph_text(const Model& model, int threads);
/// The text of a plan file in `folder`, which refers to other files by relative paths.
std::string plan_text(const Plan& plan, const Path& weights, const Path& folder, int threads,
                      const Origin& origin = {});

}  // namespace dtplan::io
