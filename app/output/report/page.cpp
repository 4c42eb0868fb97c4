#include "app/output/report/page.h"

#include <algorithm>

#include "app/output/explain_results.h"
#include "planner/explain/layer_names.h"
#include "planner/explain/stage_summary.h"
#include "planner/explain/subjects.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/plans/plan_json.h"
#include "planner/plan/throughput.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {
namespace {

/// The tensors that the page lists, in groups of like ones and numbered in that order.
struct Listing {
  std::vector<std::vector<TensorId>> groups;
  std::vector<int> numbers;  ///< By tensor. An op's later results have the number of its first.
};

Listing listing_of(const PlanIndex& index) {
  const Graph& graph = index.graph();
  std::vector<TensorId> tensors;
  for (const GraphInput& input : graph.inputs) tensors.push_back(input.tensor);
  for (const Node& node : graph.nodes) {
    if (!node.outputs.empty()) tensors.push_back(node.outputs[0]);
  }
  Listing listing{group_alike(index, tensors), std::vector<int>(graph.tensors.size())};
  int next = 0;
  for (const std::vector<TensorId>& group : listing.groups) {
    for (const TensorId tensor : group) listing.numbers[tensor] = next++;
  }
  for (const Node& node : graph.nodes) {
    for (const TensorId output : node.outputs) listing.numbers[output] = listing.numbers[node.outputs[0]];
  }
  return listing;
}

/// Holds each distinct value once.
class Pool {
 public:
  int add(const io::Json& value) {
    return memoized(places_, io::compact(value), [&] {
      values_.push_back(value);
      return static_cast<int>(values_.size()) - 1;
    });
  }
  const io::Json& values() const { return values_; }

 private:
  HashMap<std::string, int> places_;
  io::Json values_ = io::Json::array();
};

void add_subjects(const AxisRoles& roles, const Listing& listing, const ExplainOptions& options,
                  io::Json& data) {
  const PlanIndex& index = roles.index();
  Pool pool;
  io::Json subjects = io::Json::array();
  for (const Explanation& explanation : explain(roles, listing.groups, options)) {
    io::Json subject = explanation_json(index, explanation);
    for (const char* key : {"grid", "legal", "illegal"}) {
      if (subject.contains(key)) subject[key] = pool.add(subject[key]);
    }
    SubjectTime sum;
    io::Json modules = io::Json::array();
    for (const TensorId tensor : explanation.alike) {
      const SubjectTime time = time_of(index, tensor);
      sum = {sum.compute + time.compute, sum.comm + time.comm, sum.exposed + time.exposed};
      modules.push_back(pool.add(index.module(tensor)));
    }
    const TensorId first = explanation.subject();
    subject["modules"] = std::move(modules);
    subject["folded_module"] = fold_layers(index.module(first));
    subject["totals_us"] = {to_microseconds(sum.compute), to_microseconds(sum.comm),
                            to_microseconds(sum.exposed)};
    const int reader =
        index.readers_of(first).empty() ? count(index.program().commands) : index.readers_of(first)[0];
    subject["order"] = index.command_of(first) != kNone ? index.command_of(first) : reader;
    if (explanation.kind == Explanation::Kind::input)
      subject["bytes"] =
          local_bytes(index.graph().tensors[first].type, explanation.placement(), index.plan().mesh);
    subjects.push_back(std::move(subject));
  }
  data["subjects"] = std::move(subjects);
  data["pool"] = pool.values();
}

/// The names that are not a listed tensor's label: an op's later results, and inputs that go by their paths.
io::Json aliases_json(const PlanIndex& index, const Listing& listing) {
  io::Json aliases = io::Json::array();
  for (TensorId id = 0; id < count(listing.numbers); ++id) {
    const Tensor& tensor = index.graph().tensors[id];
    const bool is_listed = tensor.producer == kNone ? tensor.name == index.label(id)
                                                    : index.graph().nodes[tensor.producer].outputs[0] == id;
    if (!is_listed) aliases.push_back({tensor.name, listing.numbers[id]});
  }
  return aliases;
}

/// For each lane, flat rows of {the gap before it, its length, its tensor's number, its kind}, in
/// nanoseconds.
io::Json timeline_json(const PlanIndex& index, const Listing& listing) {
  std::array<std::vector<int64_t>, kLanes> lanes;
  std::array<Nanoseconds, kLanes> ends{};
  Pool kinds;
  HashMap<int, int> collectives_seen;
  for (const Timeline::Span& span : index.timeline().spans) {
    const TensorId tensor = index.root(index.tensor_of(span.command));
    io::Json kind = {"local", io::Json::array()};
    if (span.lane != Lane::compute) {
      const Move& move =
          index.program().commands[span.command].collectives[collectives_seen[span.command]++].move;
      kind = io::Json::array({to_string(move.kind), index.plan().mesh.names(move.axes)});
    } else if (index.computing_node(span.command) != nullptr) {
      kind[0] = phase_name(index.phase(index.graph().tensors[tensor].producer));
    }
    const auto lane = static_cast<size_t>(span.lane);
    lanes[lane].insert(lanes[lane].end(), {span.start - ends[lane], span.end - span.start,
                                           listing.numbers[tensor], kinds.add(kind)});
    ends[lane] = span.end;
  }
  return {{"lanes", lanes},
          {"kinds", kinds.values()},
          {"microbatches", index.graph().microbatches},
          {"earlier_microbatch_us", to_microseconds(index.timeline().earlier_microbatch)}};
}

/// For each span of the compute lane, the peak of memory before the next span: each kind's change in bytes.
io::Json memory_json(const PlanIndex& index) {
  const std::vector<MemoryParts>& in_use = index.memory().in_use;
  std::vector<int> kernels;
  for (const Timeline::Span& span : index.timeline().spans) {
    if (span.lane == Lane::compute) kernels.push_back(span.command);
  }
  if (kernels.empty() && !in_use.empty()) kernels.push_back(0);
  // Paired micro-batches do not run in the commands' order.
  std::vector<int> in_order = kernels;
  std::ranges::sort(in_order);
  in_order.push_back(count(in_use));
  std::vector<int64_t> changes;
  MemoryParts before{};
  for (const int kernel : kernels) {
    const MemoryParts& fullest =
        *std::ranges::max_element(in_use.begin() + (kernel == in_order.front() ? 0 : kernel),
                                  in_use.begin() + *std::ranges::upper_bound(in_order, kernel), {}, total);
    for (size_t kind = 0; kind < before.size(); ++kind) changes.push_back(fullest[kind] - before[kind]);
    before = fullest;
  }
  return {{"kinds", kMemoryKindNames}, {"changes", changes}};
}

/// By rank, five numbers a task: the gap before it and its length, in nanoseconds, its stage, pass and
/// micro-batch.
io::Json schedule_json(const PlanIndex& index) {
  const Timetable& table = index.plan().step->stages->timetable;
  std::vector<std::vector<int64_t>> ranks(table.ranks);
  std::vector<Nanoseconds> ends(table.ranks);
  for (size_t at = 0; at < table.order.size(); ++at) {
    const auto [stage, pass, microbatch] = table.order[at];
    const auto [start, end] = index.timeline().tasks.spans[at];
    const int rank = table.rank_of[stage];
    ranks[rank].insert(ranks[rank].end(), {start - std::exchange(ends[rank], end), end - start, stage,
                                           static_cast<int>(pass), microbatch});
  }
  std::vector<std::string> stages;
  for (const StageSummary& stage : summarise_stages(index.program())) stages.push_back(stage.modules);
  return {{"ranks", ranks}, {"stages", stages}};
}

io::Json setting_json(const Plan& plan) {
  const Throughput rates = throughput(plan);
  io::Json axes = io::Json::array();
  for (const MeshAxis& axis : plan.mesh.axes()) axes.push_back({{"name", axis.name}, {"size", axis.size}});
  return {{"axes", axes},
          {"mesh", io::to_json(plan.mesh).at("axes")},
          {"ranks", plan.mesh.gpu_count()},
          {"gpu", plan.cluster.gpu.name},
          {"strategy", plan.strategy},
          {"ops", plan.source_model().graph.nodes.size()},
          {"recipe", plan.recipe().is_plain() ? "" : describe(plan.recipe())},
          {"mfu", rates.mfu},
          {"per_second_per_gpu", rates.per_second_per_gpu},
          {"counts", rates.counts_tokens ? "tokens" : "samples"},
          {"memory_limit_bytes", plan.memory_limit ? io::Json(*plan.memory_limit) : io::Json()}};
}

/// With no '<' in it, nothing in the data can end its script element or open a comment.
std::string script_safe(std::string_view json) {
  std::string text;
  text.reserve(json.size());
  for (const char letter : json)
    text += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  return text;
}

}  // namespace

std::string report_page(const PlannedProgram& planned, const std::string& title,
                        const std::vector<Rival>& rivals, const ExplainOptions& options) {
  const PlanIndex index(planned);
  const AxisRoles roles(index);
  const Listing listing = listing_of(index);
  io::Json data = overview_json(index, overview_of(roles));
  data["title"] = title;
  data["setting"] = setting_json(planned.plan);
  data["rivals"] = io::Json::array();
  for (const Rival& rival : rivals) {
    data["rivals"].push_back({{"strategies", rival.strategies},
                              {"summary", rival.summary ? io::to_json(*rival.summary) : io::Json()},
                              {"recipe", rival.recipe.is_plain() ? "" : describe(rival.recipe)},
                              {"refusal", rival.refusal}});
  }
  data["timeline"] = timeline_json(index, listing);
  if (planned.plan.mesh.has_pipeline()) data["schedule"] = schedule_json(index);
  data["memory"] = memory_json(index);
  data["aliases"] = aliases_json(index, listing);
  add_subjects(roles, listing, options, data);

  constexpr std::string_view kMark = "{{data}}";
  std::string page(page_template());
  return page.replace(page.find(kMark), kMark.size(), script_safe(io::compact(data)));
}

}  // namespace dtplan::app
