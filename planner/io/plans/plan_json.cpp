#include "planner/io/plans/plan_json.h"

#include <cmath>

#include "planner/base/overloaded.h"
#include "planner/base/text.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/io/hardware/hardware_json.h"

namespace dtplan::io {
namespace {

constexpr std::string_view kPlanFormat = "dtplan.plan/1";

/// Well-formed JSON that does not suit the plan's own graph is an illegal plan, not a bad file.
template <class Work>
decltype(auto) as_claim(const Field& field, Work&& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw Rejection("{}: {}", field.path(), error.what());
  }
}

Nanoseconds time_from(const Field& field) {
  if (!(std::abs(field.real()) < 9e15)) field.fail("{} is too long a time", field.real());
  return std::llround(field.real() * 1e3);
}

Summary summary_from(const Field& field) {
  field.allow_only({"step_time_us", "objective_us", "lower_bound_us", "compute_us", "comm_us", "comm_bytes",
                    "collectives", "peak_memory_bytes", "fallback_ops", "exposed_comm_us",
                    "tokens_per_s_per_gpu", "samples_per_s_per_gpu", "mfu", "memory_bytes",
                    "device_memory_bytes", "overhead_bytes", "bubble_us", "mean_bubble_us", "step_floor_us"});
  MemoryParts memory{};
  field["memory_bytes"].allow_only({"parameters", "gradients", "optimizer_state", "activations", "buffers"});
  for (size_t kind = 0; kind < memory.size(); ++kind)
    memory[kind] = field["memory_bytes"][std::string(kMemoryKindNames[kind])].integer();
  Overheads overheads{};
  if (const std::optional<Field> listed = field.find("overhead_bytes")) {
    listed->allow_only({"optimizer_state", "workspaces", "allocator_waste", "nccl", "cuda_context"});
    for (size_t kind = 0; kind < overheads.size(); ++kind)
      overheads[kind] = (*listed)[std::string(kOverheadNames[kind])].integer();
  }
  const auto time_if_given = [&](const char* key) { return field.find(key) ? time_from(field[key]) : 0; };
  return {time_from(field["step_time_us"]),
          time_from(field["objective_us"]),
          time_from(field["lower_bound_us"]),
          time_from(field["compute_us"]),
          time_from(field["comm_us"]),
          field["comm_bytes"].integer(),
          field["collectives"].integer(),
          field["peak_memory_bytes"].integer(),
          field["fallback_ops"].integer(),
          memory,
          overheads,
          time_if_given("bubble_us"),
          time_if_given("mean_bubble_us"),
          time_if_given("step_floor_us")};
}

AxisSet axes_from(const Field& names, const Mesh& mesh) {
  AxisSet axes = 0;
  for (const std::string& name : names.texts()) {
    const auto axis = std::ranges::find(mesh.axes(), name, &MeshAxis::name);
    if (axis == mesh.axes().end())
      throw Rejection("{}: mesh {} has no axis '{}'{}", names.path(), to_string(mesh), name,
                      did_you_mean(lowercase(name), mesh.names(~AxisSet{0})));
    axes |= axis_bit(static_cast<int>(axis - mesh.axes().begin()));
  }
  return axes;
}

OutsideState outside_state_from(const Field& field, const Mesh& mesh) {
  field.allow_only({"mixed", "split_axes"});
  return {field["mixed"].flag(), axes_from(field["split_axes"], mesh)};
}

Tensor as_listed(const Graph& graph, const GraphInput& input) { return graph.tensors[input.tensor]; }
Tensor as_listed(const Graph& graph, const GraphOutput& output) {
  return {output.name, graph.tensors[output.tensor].type};
}

class PlanReader {
 public:
  explicit PlanReader(const Plan& plan) : graph_(plan.graph()), mesh_(plan.mesh) {}

  /// The placements in a list of {"name", "shape", "dtype", "placement"}, which must describe `tensors`.
  template <class Entries>
  std::vector<Placement> boundary(const Field& list, const Entries& entries) const {
    const std::vector<Field> items = items_for(list, entries.size());
    std::vector<Placement> placements;
    for (size_t index = 0; index < items.size(); ++index) {
      items[index].allow_only({"name", "shape", "dtype", "placement"});
      const Tensor tensor = as_listed(graph_, entries[index]);
      if (items[index]["name"].text() != tensor.name || type_from_json(items[index]) != tensor.type) {
        throw Rejection("{}: the graph has '{}', {}, in this position", items[index].path(), tensor.name,
                        to_string(tensor.type));
      }
      placements.push_back(placement(items[index]["placement"], entries[index].tensor));
    }
    return placements;
  }

  Instruction instruction(const Field& step) const {
    Instruction result{Instruction::Output{}};
    if (step.find("op")) {
      result.action = op(step);
    } else if (step.find("move")) {
      result.action = redistribution(step);
    } else {
      result.action = output(step);
    }
    if (step.find("time_us")) result.time = time_from(step["time_us"]);
    if (step.find("comm_bytes")) result.comm_bytes = step["comm_bytes"].integer();
    if (const std::optional<Field> ring = step.find("ring")) {
      if (ring->integer() < 2) ring->fail("a ring has two or more steps");
      result.ring = static_cast<int>(std::min<int64_t>(ring->integer(), INT32_MAX));
    }
    return result;
  }

 private:
  static std::vector<Field> items_for(const Field& list, size_t wanted) {
    std::vector<Field> items = list.items();
    if (items.size() != wanted)
      throw Rejection("{}: it has {} entries, where the graph has {}", list.path(), items.size(), wanted);
    return items;
  }

  TensorId tensor_named(const Field& field) const {
    const std::string& name = field.text();
    return as_claim(field, [&] { return graph_.find(name); });
  }

  Placement placement(const Field& field, TensorId tensor) const {
    const PlacementText text = field.texts();
    return as_claim(field, [&] { return parse_placement(text, graph_.tensors[tensor].type, mesh_); });
  }

  std::vector<Placement> placements(const Field& list, const std::vector<TensorId>& tensors) const {
    std::vector<Placement> result;
    for (const Field& item : items_for(list, tensors.size()))
      result.push_back(placement(item, tensors[result.size()]));
    return result;
  }

  Instruction::Op op(const Field& step) const {
    step.allow_only({"op", "name", "inputs", "outputs", "view", "time_us", "comm_bytes", "ring"});
    const int producer = graph_.tensors[tensor_named(step["name"])].producer;
    if (producer == kNone || graph_.nodes[producer].operation->name != step["op"].text()) {
      throw Rejection("{}: in the graph, '{}' is not a result of {}", step.path(), step["name"].text(),
                      step["op"].text());
    }
    const Node& node = graph_.nodes[producer];
    return {producer,
            {placements(step["inputs"], node.inputs), placements(step["outputs"], node.outputs)},
            step.flag_or("view", false)};
  }

  Instruction::Redistribution redistribution(const Field& step) const {
    step.allow_only({"move", "name", "axes", "from", "to", "time_us", "comm_bytes", "ring"});
    Move move;
    while (to_string(move.kind) != step["move"].text()) {
      if (move.kind == MoveKind::permute)
        throw Rejection("{}: '{}' is not a kind of move", step.path(), step["move"].text());
      move.kind = static_cast<MoveKind>(static_cast<int>(move.kind) + 1);
    }
    move.axes = axes_from(step["axes"], mesh_);
    const TensorId tensor = tensor_named(step["name"]);
    return {tensor, placement(step["from"], tensor), placement(step["to"], tensor), move};
  }

  Instruction::Output output(const Field& step) const {
    step.allow_only({"output", "name"});
    const int64_t index = step["output"].integer();
    if (index < 0 || index >= count(graph_.outputs) || graph_.outputs[index].name != step["name"].text()) {
      throw Rejection("{}: '{}' is not output {} of the graph", step.path(), step["name"].text(), index);
    }
    return {static_cast<int>(index)};
  }

  const Graph& graph_;
  const Mesh& mesh_;
};

Json instruction_to_json(const Plan& plan, const Instruction& instruction) {
  const Graph& graph = plan.graph();
  const auto texts = [&](const std::vector<TensorId>& tensors, const std::vector<Placement>& placements) {
    Json list = Json::array();
    for (size_t index = 0; index < tensors.size(); ++index)
      list.push_back(plan.text(tensors[index], placements[index]));
    return list;
  };
  Json step = new_object();
  std::visit(Overloaded{
                 [&](const Instruction::Op& op) {
                   const Node& node = graph.nodes[op.node];
                   step["op"] = node.operation->name;
                   step["name"] = graph.tensors[node.outputs[0]].name;
                   step["inputs"] = texts(node.inputs, op.strategy.inputs);
                   step["outputs"] = texts(node.outputs, op.strategy.outputs);
                   if (op.is_view) step["view"] = true;
                 },
                 [&](const Instruction::Redistribution& move) {
                   step["move"] = to_string(move.move.kind);
                   step["name"] = graph.tensors[move.tensor].name;
                   step["axes"] = plan.mesh.names(move.move.axes);
                   step["from"] = plan.text(move.tensor, move.from);
                   step["to"] = plan.text(move.tensor, move.to);
                 },
                 [&](const Instruction::Output& output) {
                   step["output"] = output.index;
                   step["name"] = graph.outputs[output.index].name;
                 },
             },
             instruction.action);
  if (instruction.time != 0) step["time_us"] = to_microseconds(instruction.time);
  if (instruction.comm_bytes != 0) step["comm_bytes"] = instruction.comm_bytes;
  if (instruction.ring != 0) step["ring"] = instruction.ring;
  return step;
}

Json boundary_entry(const Tensor& tensor, const PlacementText& placement) {
  Json entry = to_json(tensor);
  entry["placement"] = placement;
  return entry;
}

}  // namespace

Json to_json(const Summary& summary) {
  Json memory = new_object();
  for (size_t kind = 0; kind < summary.memory.size(); ++kind)
    memory[std::string(kMemoryKindNames[kind])] = summary.memory[kind];
  Json overheads = new_object();
  for (size_t kind = 0; kind < summary.overheads.size(); ++kind)
    overheads[std::string(kOverheadNames[kind])] = summary.overheads[kind];
  return {{"step_time_us", to_microseconds(summary.step_time)},
          {"step_floor_us", to_microseconds(summary.step_floor)},
          {"objective_us", to_microseconds(summary.objective)},
          {"lower_bound_us", to_microseconds(summary.lower_bound)},
          {"compute_us", to_microseconds(summary.compute)},
          {"comm_us", to_microseconds(summary.comm)},
          {"comm_bytes", summary.comm_bytes},
          {"collectives", summary.collectives},
          {"peak_memory_bytes", summary.peak_memory_bytes},
          {"fallback_ops", summary.fallback_ops},
          {"exposed_comm_us", to_microseconds(summary.exposed_comm())},
          {"bubble_us", to_microseconds(summary.bubble)},
          {"mean_bubble_us", to_microseconds(summary.mean_bubble)},
          {"memory_bytes", memory},
          {"device_memory_bytes", summary.device_memory_bytes()},
          {"overhead_bytes", overheads}};
}

Json summary_json(const Plan& plan) { return summary_json(plan.summary, throughput(plan)); }

Json summary_json(const Summary& summary, const Throughput& rates) {
  Json json = to_json(summary);
  json[rates.counts_tokens ? "tokens_per_s_per_gpu" : "samples_per_s_per_gpu"] =
      std::round(1e2 * rates.per_second_per_gpu) / 1e2;
  json["mfu"] = std::round(1e4 * rates.mfu) / 1e4;
  return json;
}

Plan plan_from_json(const Field& document) {
  document.expect_format(kPlanFormat);
  // clang-format off
  document.allow_only({"format", "summary", "mesh", "cluster", "memory_limit_bytes", "strategy", "seed",
                       "narrowed", "explicit", "weights", "inputs", "outputs", "steps", "graph", "recipe",
                       "background_weight", "origin", "adamw_state", "fits_gpu", "cut_short",
                       "pipeline_axis", "bucket_latencies", "holds_weights", "pairs_microbatches"});
  // clang-format on
  Plan plan{{make_step(model_from_json(document["graph"]),
                       document.find("recipe") ? recipe_from_json(document["recipe"]) : Recipe{}),
             mesh_from_json(document["mesh"]), cluster_from_json(document["cluster"])}};
  if (const std::optional<Field> weight = document.find("background_weight")) {
    plan.background_weight = weight->real();
    if (!(weight->real() > 0 && weight->real() <= 1)) weight->fail("it must be above 0, and at most 1");
  }
  if (const std::optional<Field> latencies = document.find("bucket_latencies")) {
    if (latencies->integer() < 1 || latencies->integer() > kMaxBucketLatencies)
      latencies->fail("it must be from 1 to {}", kMaxBucketLatencies);
    plan.bucket_latencies = static_cast<int>(latencies->integer());
  }
  if (plan.model().mesh && plan.model().mesh != plan.mesh)
    throw Rejection("mesh: the plan's graph has another, {}", to_string(*plan.model().mesh));
  if (const std::optional<Field> axis = document.find("pipeline_axis"))
    plan.mesh = as_claim(*axis, [&] { return plan.mesh.with_pipeline(axis->text()); });
  if (document.find("memory_limit_bytes")) plan.memory_limit = document["memory_limit_bytes"].integer();
  plan.strategy = document["strategy"].text();
  if (document.find("seed")) plan.seed = document["seed"].integer();
  plan.holds_weights = document.flag_or("holds_weights", false);
  plan.pairs_microbatches = document.flag_or("pairs_microbatches", false);
  plan.is_explicit = document.flag_or("explicit", false);
  plan.is_narrowed = document.flag_or("narrowed", false);
  plan.fits_gpu = document.flag_or("fits_gpu", false);
  plan.is_cut_short = document.flag_or("cut_short", false);
  if (document.find("adamw_state"))
    plan.outside_state = outside_state_from(document["adamw_state"], plan.mesh);
  plan.summary = summary_from(document["summary"]);
  const Json derived = summary_json(plan);
  for (const char* key : kDerivedSummaryKeys) {
    const std::optional<Field> claim = document["summary"].find(key);
    if (claim && claim->json() != derived.value(key, Json()))
      throw Rejection("{} does not follow from {}; plan again", claim->path(),
                      std::string_view(key) == "device_memory_bytes"
                          ? "summary.peak_memory_bytes and summary.overhead_bytes"
                          : "summary.step_time_us, summary.compute_us, summary.mean_bubble_us and the graph");
  }
  const PlanReader reader(plan);
  plan.inputs = reader.boundary(document["inputs"], plan.graph().inputs);
  plan.outputs = reader.boundary(document["outputs"], plan.graph().outputs);
  for (const Field& step : document["steps"].items()) plan.instructions.push_back(reader.instruction(step));
  return plan;
}

std::string plan_to_json(const Plan& plan, const std::string& weights, int threads, const Json& origin) {
  const Graph& graph = plan.graph();
  LineWriter out;
  out.add("format", kPlanFormat);
  out.add("summary", summary_json(plan));
  if (!origin.is_null()) out.add("origin", origin);
  out.add("mesh", to_json(plan.mesh));
  if (plan.mesh.has_pipeline()) out.add("pipeline_axis", plan.mesh.pipeline_axis().name);
  out.add("cluster", to_json(plan.cluster));
  out.add("memory_limit_bytes", plan.memory_limit ? Json(*plan.memory_limit) : Json());
  if (plan.fits_gpu) out.add("fits_gpu", true);
  if (const std::optional<OutsideState>& state = plan.outside_state)
    out.add("adamw_state",
            Json{{"mixed", state->is_mixed}, {"split_axes", plan.mesh.names(state->split_axes)}});
  out.add("strategy", plan.strategy);
  if (!plan.recipe().is_plain()) out.add("recipe", to_json(plan.recipe()));
  out.add("background_weight", plan.background_weight);
  if (plan.bucket_latencies != kUsualBucketLatencies) out.add("bucket_latencies", plan.bucket_latencies);
  if (plan.holds_weights) out.add("holds_weights", true);
  if (plan.pairs_microbatches) out.add("pairs_microbatches", true);
  if (plan.strategy == "random") out.add("seed", plan.seed);
  if (plan.is_explicit) out.add("explicit", true);
  if (plan.is_narrowed) out.add("narrowed", true);
  if (plan.is_cut_short) out.add("cut_short", true);
  if (!weights.empty()) out.add("weights", weights);
  out.add_list("inputs", count(graph.inputs), threads, [&](int index) {
    return boundary_entry(as_listed(graph, graph.inputs[index]), plan.input_text(index));
  });
  out.add_list("outputs", count(graph.outputs), threads, [&](int index) {
    return boundary_entry(as_listed(graph, graph.outputs[index]), plan.output_text(index));
  });
  out.add_list("steps", count(plan.instructions), threads,
               [&](int index) { return instruction_to_json(plan, plan.instructions[index]); });
  out.add_text("graph", model_to_json(plan.source_model(), 1, threads));
  return out.finish() + "\n";
}

}  // namespace dtplan::io
