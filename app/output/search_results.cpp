#include "app/output/search_results.h"

#include "app/output/text_table.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/plans/plan_json.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {
namespace {

std::string table(const char* heading, const std::vector<RankedMesh>& plans, const RankedMesh& best,
                  bool by_limit) {
  Rows rows = {{heading, "step time", "slower", "exposed", "peak memory",
                best.rates.counts_tokens ? "tokens/s/GPU" : "samples/s/GPU", "MFU", "micro-batches",
                "recompute"}};
  for (const RankedMesh& plan : plans) {
    const Summary& summary = plan.summary;
    const double slower = static_cast<double>(summary.step_time - best.summary.step_time) /
                          static_cast<double>(std::max<Nanoseconds>(best.summary.step_time, 1));
    rows.push_back(
        {by_limit ? format_bytes(plan.memory_limit.value_or(0))
                  : to_string(plan.mesh) + (plan.strategy.empty() ? "" : " " + plan.strategy),
         format_time(summary.step_time), fmt::format("{:+.1f}%", 100 * slower),
         format_time(summary.exposed_comm()), format_bytes(summary.peak_memory_bytes),
         fmt::format("{:.0f}", plan.rates.per_second_per_gpu), fmt::format("{:.1f}%", 100 * plan.rates.mfu),
         std::to_string(plan.recipe.microbatches),
         describe_recomputation(plan.recipe) +
             (plan.recipe.pipeline ? fmt::format("; {} over {} stages", to_string(plan.recipe.pipeline->kind),
                                                 plan.recipe.pipeline->stages())
                                   : "")});
  }
  return format_table("<>>>>>>><", rows);
}

io::Json to_json(const RankedMesh& plan) {
  io::Json json = {{"mesh", io::to_json(plan.mesh)},
                   {"summary", io::summary_json(plan.summary, plan.rates)},
                   {"recipe", io::to_json(plan.recipe)},
                   {"memory_limit_bytes", plan.memory_limit ? io::Json(*plan.memory_limit) : io::Json()}};
  if (!plan.strategy.empty()) json["strategy"] = plan.strategy;
  return json;
}

}  // namespace

std::string ranking_text(const MeshRanking& ranking, const std::optional<GivenLayout>& given) {
  const Plan& plan = ranking.best.plan;
  std::string text =
      io::printable(fmt::format("{} ops on {} x {}, {}", plan.source_model().graph.nodes.size(),
                                plan.mesh.gpu_count(), plan.cluster.gpu.name,
                                ranking.meshes[0].strategy.empty() ? "strategy " + plan.strategy
                                                                   : "for " + plan.cluster.framework.name)) +
      "\n\n" + table("mesh", ranking.meshes, ranking.meshes[0], false);
  for (const MeshRanking::Dismissed& other : ranking.dismissed)
    text += fmt::format("{} {}\n", to_string(other.mesh), other.reason);
  if (given && given->ranked)
    text += "\n" + table("your settings", {*given->ranked}, ranking.meshes[0], false);
  if (given && !given->ranked)
    text += fmt::format("\nyour settings, {}, DO NOT FIT: their tensors need {} a rank\n",
                        to_string(given->mesh), format_bytes(given->least_bytes));
  if (!ranking.leaner.empty()) {
    text += fmt::format("\n{} in less memory:\n", to_string(plan.mesh)) +
            table("limit", ranking.leaner, ranking.meshes[0], true);
  }
  return text;
}

std::string ranking_json(const MeshRanking& ranking, const std::optional<GivenLayout>& given,
                         const io::Json& free) {
  io::LineWriter out;
  out.add_list("meshes", count(ranking.meshes), 1, [&](int index) { return to_json(ranking.meshes[index]); });
  out.add_list("leaner", count(ranking.leaner), 1, [&](int index) { return to_json(ranking.leaner[index]); });
  out.add_list("dismissed", count(ranking.dismissed), 1, [&](int index) {
    return io::Json{{"mesh", io::to_json(ranking.dismissed[index].mesh)},
                    {"reason", ranking.dismissed[index].reason}};
  });
  if (given)
    out.add("settings", given->ranked ? to_json(*given->ranked)
                                      : io::Json{{"mesh", io::to_json(given->mesh)},
                                                 {"least_bytes", given->least_bytes}});
  if (!free.is_null()) out.add("free", free);
  return out.finish() + "\n";
}

}  // namespace dtplan::app
