#include <valijson/adapters/nlohmann_json_adapter.hpp>
#include <valijson/schema.hpp>
#include <valijson/schema_parser.hpp>
#include <valijson/validator.hpp>

#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"
#include "planner/io/documents.h"
#include "planner/io/hardware/hardware_json.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;
using nlohmann::json;
using valijson::adapters::NlohmannJsonAdapter;

namespace {

json schema_file(const std::string& name) {
  return json::parse(io::read_text(source_path("schemas/" + name)));
}

/// Checks `document` against the schema that its "format" names. Empty if it holds.
std::string violation(const json& document) {
  const std::string format = document.at("format");
  const json source = schema_file(format.substr(7, format.find('/') - 7) + ".schema.json");
  valijson::Schema schema;
  valijson::SchemaParser().populateSchema(
      NlohmannJsonAdapter(source), schema,
      [](const std::string& name) -> const json* { return new json(schema_file(name)); },
      [](const json* fetched) { delete fetched; });
  valijson::ValidationResults results;
  if (valijson::Validator().validate(schema, NlohmannJsonAdapter(document), &results)) return "";
  return join(results.begin()->context, "") + ": " + results.begin()->description;
}

}  // namespace

TEST_CASE("every example holds to its schema, and so does the plan of each graph") {
  int checked = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(source_path("examples"))) {
    const std::filesystem::path& path = entry.path();
    CAPTURE(path);
    bool is_graph = path.extension() == ".pt2" || path.extension() == ".gz";
    if (path.extension() == ".json") {
      const json document = json::parse(io::read_text(path));
      // Hugging Face's and the contest's formats, which model_test.py and solve_test.py cover.
      if (document.contains("model_type") || document.contains("problem")) continue;
      CHECK(violation(document).empty());
      is_graph = document["format"] == "dtplan.graph/1";
    }
    if (!is_graph) continue;
    const Model model =
        io::open_document(path, {{}, io::open_rules({source_path("examples/custom/rules.json")})}).model();
    const Plan plan = plan_on(model, model.mesh ? to_string(*model.mesh) : "dp=2,tp=3",
                              path.extension() == ".gz" ? "auto" : "random")
                          .plan;
    CHECK_THAT(violation(json::parse(io::plan_text(plan, path, "", 2))), Catch::Matchers::Equals(""));
    ++checked;
  }
  CHECK(checked >= 6);
}

TEST_CASE("every shipped family holds to its schema") {
  for (const auto& entry : std::filesystem::directory_iterator(source_path("families"))) {
    CAPTURE(entry.path());
    json family = json::parse(io::read_text(entry.path()));
    if (entry.path().stem() == "base") family["model_type"] = "base";
    CHECK_THAT(violation(family), Catch::Matchers::Equals(""));
    family["settings"]["attention"]["sinks"] = "yes";
    CHECK_FALSE(violation(family).empty());
  }
}

TEST_CASE("the presets hold to the cluster schema, and read back") {
  for (const Cluster& preset : cluster_presets()) {
    const io::Json written = io::to_json(preset);
    CHECK(violation(json::parse(written.dump())).empty());
    CHECK(io::cluster_from_json(io::Field(written)) == preset);
  }
  CHECK(io::open_cluster(source_path("examples/cluster.json")).levels.size() == 3);
  CHECK(to_string(io::open_mesh(source_path("examples/mesh.json"))) == "dp=8,tp=8");
}

TEST_CASE("the schemas refuse what is wrong, in the files that they refer to as well") {
  const json plan =
      json::parse(io::plan_text(plan_on(example_model("mlp.json"), "dp=2,tp=4").plan, "", "", 1));
  for (const std::string pointer :
       {"/summary/comm_bytes", "/mesh/axes/0/size", "/cluster/gpu/launch_us", "/outputs/0/placement/0",
        "/graph/inputs/0/dtype", "/graph/inputs/0/placment"}) {
    CAPTURE(pointer);
    json broken = plan;
    broken[json::json_pointer(pointer)] = "nonsense";
    CHECK_FALSE(violation(broken).empty());
  }
}
