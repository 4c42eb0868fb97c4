#include "planner/io/documents.h"

#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"
#include "planner/io/configs/model_config.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/torch_export.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/plans/plan_json.h"
#include "planner/models/decoder/decoder.h"

namespace dtplan::io {
namespace {

bool is_plan(const Json& document) {
  const auto format = document.find("format");
  return format != document.end() && format->is_string() &&
         format->get_ref<const std::string&>().starts_with("dtplan.plan/");
}

/// As text, or as bytecode.
bool is_mlir(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
  const auto begins = [&](std::string_view start) { return text.starts_with(start); };
  return std::ranges::any_of(std::array{"module ", "#loc", "\"builtin.module", "func.func", "ML\xEFR"},
                             begins);
}

/// The figures that follow from a summary's others are checked as it is read, if they are there.
void drop_derived_figures(Json& plan) {
  if (!plan.contains("summary") || !plan["summary"].is_object()) return;
  for (const char* key : kDerivedSummaryKeys) plan["summary"].erase(key);
}

/// Calls `read` on a JSON file's top level, and names the file in any error.
template <class Read>
auto read_json(const Path& path, Read read) {
  return in_file(path, [&] { return read(Field(parse_json(read_text(path)))); });
}

/// A model's folder stands for its config.
Path file_at(const Path& path) { return is_there(path / "config.json") ? path / "config.json" : path; }

Model built_from(const Json& config, const ModelStep& step, const Path& path) {
  return {models::decoder_graph(decoder_from_config(config, step, path.string()))};
}

}  // namespace

CustomRules open_rules(const std::vector<std::string>& paths) {
  CustomRules rules;
  for (const std::string& path : paths) {
    read_json(path, [&](const Field& document) {
      document.expect_format("dtplan.rules/1");
      document.allow_only({"format", "ops"});
      add_rules(document["ops"], rules);
    });
  }
  return rules;
}

Model open_model_config(const Path& path, const ModelStep& step) {
  return read_json(file_at(path), [&](const Field& config) {
    if (!is_model_config(config.json()))
      throw InputError("it has no \"model_type\", so it is not a Hugging Face config");
    return built_from(config.json(), step, path);
  });
}

Document open_document(const Path& file_or_folder, const ReadOptions& options) {
  const Path path = file_at(file_or_folder);
  const auto refuse_step = [&] {
    if (options.step.is_given())
      throw InputError("--batch, --seq and the like are for a Hugging Face config, and this file is not one");
  };
  return in_file(path, [&]() -> Document {
    const bool is_archive = Pt2Archive::is_archive(path);
    std::string text = is_archive ? Pt2Archive(path).graph_json() : read_text(path);
    if (is_mlir(text)) {
      throw InputError(
          "it is a StableHLO program; make its graph with: python -m dtplan.jax FILE -o graph.json");
    }
    if (std::optional<Model> exported = model_from_export(text, options.dims, options.rules)) {
      refuse_step();
      return {std::move(*exported), is_archive ? path : Path()};
    }
    Json json = parse_json(std::move(text));
    const Field document(json);
    if (!options.dims.empty())
      throw InputError("--dim is for a PyTorch export with symbolic sizes, and this file has none");
    if (is_model_config(json)) return {built_from(json, options.step, path)};
    refuse_step();
    if (is_plan(json)) {
      if (!options.judges_summary) drop_derived_figures(json);
      const std::string weights = document.text_or("weights", "");
      const std::optional<Field> origin = document.find("origin");
      return {plan_from_json(document), weights.empty() ? Path() : path.parent_path() / weights,
              origin ? origin_from_json(*origin, path.parent_path()) : Origin{}};
    }
    if (!json.contains("format") && !json.contains("ops")) {
      throw InputError(
          "it is not a graph, a PyTorch export, a model's config or a plan; see the manual's page on "
          "formats");
    }
    return {model_from_json(document, options.rules)};
  });
}

Document open_plan(const Path& path, const ReadOptions& options) {
  Document document = open_document(path, options);
  if (!std::holds_alternative<Plan>(document.contents))
    throw InputError("{} is a graph, not a plan; make one with 'dtplan plan'", path.string());
  return document;
}

Origin open_origin(const Path& plan) {
  return read_json(plan, [&](const Field& document) {
    document["format"];  // Throws if it is left out, which expect_format() allows.
    document.expect_format("dtplan.plan/1");
    const std::optional<Field> origin = document.find("origin");
    return origin ? origin_from_json(*origin, plan.parent_path()) : Origin{};
  });
}

bool names_a_mesh_file(const std::string& text) {
  std::error_code ignored;
  return text.ends_with(".json") || (is_there(text) && !std::filesystem::is_directory(text, ignored));
}

Mesh open_mesh(const std::string& text_or_path) {
  if (!names_a_mesh_file(text_or_path)) {
    return at_place([] { return "--mesh"; }, [&] { return Mesh::parse(text_or_path); });
  }
  return read_json(text_or_path, mesh_from_json);
}

Cluster open_cluster(const std::string& name_or_path) {
  const bool is_file = is_there(name_or_path);
  if (names_a_preset(name_or_path) && (!is_file || name_or_path.find('+') == std::string::npos))
    return at_place([] { return "--cluster"; }, [&] { return cluster_preset(name_or_path); });
  if (is_file) return read_json(name_or_path, cluster_from_json);
  std::vector<std::string> names;
  for (const Cluster& preset : cluster_presets()) names.push_back(preset.name);
  throw InputError("--cluster: '{}' is not a file, nor one of {}{}", name_or_path, join(names, ", "),
                   did_you_mean(lowercase(name_or_path.substr(0, name_or_path.find('+'))), names));
}

std::string graph_text(const Model& model, int threads) { return model_to_json(model, 0, threads) + "\n"; }

std::string plan_text(const Plan& plan, const Path& weights, const Path& folder, int threads,
                      const Origin& origin) {
  return plan_to_json(plan, weights.empty() || is_stream(weights) ? "" : relative_to(folder, weights),
                      threads, origin.graph.empty() ? Json() : to_json(origin, folder));
}

}  // namespace dtplan::io
