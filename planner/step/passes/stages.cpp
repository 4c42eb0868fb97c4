#include "planner/step/passes/stages.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "planner/base/hash.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Chooses the stage of each op that is not repeated.
class StageChooser {
 public:
  StageChooser(const Graph& graph, const Pipeline& pipeline)
      : graph_(graph),
        pipeline_(pipeline),
        live_(live_nodes(graph)),
        sources_(tensor_sources(graph)),
        is_repeated_(graph.nodes.size()),
        stages_(graph.nodes.size(), kNone),
        anchors_(graph.tensors.size(), kNone),
        at_hand_(graph.tensors.size()) {
    find_anchors();
    place_forward();
    place_backward();
  }

  bool is_live(int node) const { return live_[node]; }
  bool is_repeated(int node) const { return is_repeated_[node]; }
  int stage(int node) const { return stages_[node]; }

 private:
  template <class Visit>
  void for_each_anchor(const Node& node, const Visit& visit) const {
    for_each_read(node, [&](TensorId input) {
      if (anchors_[input] != kNone) visit(anchors_[input]);
    });
  }
  int made_in(TensorId tensor) const {
    return graph_.tensors[tensor].producer == kNone ? kNone : stages_[graph_.tensors[tensor].producer];
  }
  bool is_gradient(TensorId tensor) const {
    const int producer = graph_.tensors[tensor].producer;
    return producer != kNone && graph_.nodes[producer].phase == Phase::backward;
  }
  void have_at_hand(TensorId tensor, int stage) {
    std::vector<int>& list = at_hand_[tensor];
    if (std::ranges::count(list, stage) == 0) list.insert(std::ranges::lower_bound(list, stage), stage);
  }
  /// `most` if the tensor is in no stage up to that.
  int latest_with(TensorId tensor, int most) const {
    const auto after = std::ranges::upper_bound(at_hand_[tensor], most);
    return after == at_hand_[tensor].begin() ? most : after[-1];
  }

  /// A reduction of a weight is not cheap: its result would be repeated by copying the whole weight.
  bool is_cheap(const Node& node, const std::vector<bool>& is_free) const {
    bool cheap = !node.operation->accumulates && node.phase != Phase::update;
    Sources all = 0;
    for_each_read(node, [&](TensorId input) {
      const bool shrinks =
          element_count(graph_.tensors[input].type.shape) > element_count(node.body().result_type(0).shape);
      cheap = cheap && is_free[input] && (sources_[input] != kFromWeights || !shrinks);
      all |= sources_[input];
    });
    return cheap && all != kActivation && (all == 0 || !is_heavy(node.body()));
  }

  /// A tensor's anchor is what ties its readers to a stage: the weight or activation that it is, looks at or
  /// is cheaply made of.
  void find_anchors() {
    std::vector<bool> is_free(graph_.tensors.size());  // Any stage can make it from the inputs.
    for (const GraphInput& input : graph_.inputs) {
      is_free[input.tensor] = true;
      if ((sources_[input.tensor] & kFromWeights) != 0) anchors_[input.tensor] = input.tensor;
    }
    for (int index = 0; index < count(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      const bool is_view = node.body().is_view();
      const bool passes_on = is_view || is_cheap(node, is_free);
      is_repeated_[index] = passes_on || node.phase == Phase::recomputation;
      for (const TensorId output : node.outputs) {
        is_free[output] = is_view ? is_free[node.viewed()] : passes_on;
        anchors_[output] = passes_on ? kNone : output;
        if (passes_on) for_each_anchor(node, [&](TensorId anchor) { anchors_[output] = anchor; });
        if (!passes_on && is_repeated_[index] && node.origin != kNone)
          have_at_hand(output, pipeline_.stage_of_origin(node.origin));
      }
    }
  }

  bool is_placed_in(int node, Phase phase) const {
    return live_[node] && !is_repeated_[node] && graph_.nodes[node].phase == phase;
  }

  void place_forward() {
    for (int index = 0, current = 0; index < count(graph_.nodes); ++index) {
      if (!is_placed_in(index, Phase::forward)) continue;
      const Node& node = graph_.nodes[index];
      if (node.origin != kNone) current = pipeline_.stage_of_origin(node.origin);
      int stage = current;
      // A penalty on a weight is worked out where the weight is.
      for_each_anchor(node, [&](TensorId anchor) {
        if (sources_[node.outputs[0]] == kFromWeights) stage = latest_with(anchor, stage);
      });
      for_each_anchor(node, [&](TensorId anchor) { stage = std::max(stage, made_in(anchor)); });
      stages_[index] = stage;
      for_each_anchor(node, [&](TensorId anchor) { have_at_hand(anchor, stage); });
      for (const TensorId output : node.outputs) have_at_hand(output, stage);
    }
  }

  /// What follows from a tensor in the backward pass.
  struct Onward {
    static constexpr TensorId kSeveral = -2;
    int floor = 0;               ///< The earliest stage from which all that can still be done.
    TensorId parameter = kNone;  ///< Whose gradient it leads to.
    bool reads_saved = false;    ///< Whether it needs more of the forward pass's tensors.

    void include(const Onward& other) {
      floor = std::max(floor, other.floor);
      reads_saved = reads_saved || other.reads_saved;
      if (other.parameter != kNone)
        parameter = parameter == kNone || parameter == other.parameter ? other.parameter : kSeveral;
    }
  };

  /// By node.
  std::vector<Onward> look_onward() const {
    std::vector<Onward> of_tensor(graph_.tensors.size()), of_node(graph_.nodes.size());
    const auto first_with = [&](TensorId tensor) {
      return at_hand_[tensor].empty() ? 0 : at_hand_[tensor][0];
    };
    const auto end_in = [&](TensorId gradient, TensorId parameter) {
      of_tensor[gradient].include({first_with(parameter), parameter});
    };
    for (const GraphOutput& output : graph_.outputs) {
      if (output.gradient_of != kNone) end_in(output.tensor, graph_.inputs[output.gradient_of].tensor);
    }
    for (int index = count(graph_.nodes) - 1; index >= 0; --index) {
      const Node& node = graph_.nodes[index];
      if (node.phase == Phase::update) end_in(node.inputs[0], node.inputs[1]);
      if (!live_[index] || node.phase != Phase::backward) continue;
      Onward& own = of_node[index];
      for (const TensorId output : node.outputs) own.include(of_tensor[output]);
      Onward before = own;
      for_each_anchor(node, [&](TensorId anchor) {
        if (!is_repeated_[index] && !is_gradient(anchor)) before.include({first_with(anchor), kNone, true});
      });
      for_each_read(node, [&](TensorId input) { of_tensor[input].include(before); });
      // A matmul may be a weight's gradient itself.
      own = {before.floor, own.parameter, is_heavy(node.body()) ? own.reads_saved : before.reads_saved};
    }
    return of_node;
  }

  void place_backward() {
    const std::vector<Onward> onward = look_onward();
    for (int index = 0; index < count(graph_.nodes); ++index) {
      if (!is_placed_in(index, Phase::backward)) continue;
      const Node& node = graph_.nodes[index];
      int ceiling = pipeline_.stages() - 1;
      for_each_anchor(node, [&](TensorId anchor) {
        if (is_gradient(anchor)) ceiling = std::min(ceiling, made_in(anchor));
      });
      int stage = ceiling;
      for_each_anchor(node, [&](TensorId anchor) { stage = std::min(stage, latest_with(anchor, ceiling)); });
      if (onward[index].parameter >= 0 && !onward[index].reads_saved)
        stage = latest_with(onward[index].parameter, stage);
      stages_[index] = std::max(stage, std::min(onward[index].floor, ceiling));
    }
  }

  const Graph& graph_;
  const Pipeline& pipeline_;
  std::vector<bool> live_;
  std::vector<Sources> sources_;
  std::vector<bool> is_repeated_;
  std::vector<int> stages_;
  std::vector<TensorId> anchors_;
  std::vector<std::vector<int>>
      at_hand_;  ///< By anchor: the stages that have it in the forward pass, ascending.
};

/// Whether the body only adds its two operands, or with `additions` 0, passes its one on; casts aside.
bool only_adds(const Body& body, int additions) {
  for (const Equation& equation : body.equations) {
    const auto* map = equation.as<prim::Map>();
    if (equation.type.shape != body.result_type(0).shape) return false;
    if (map != nullptr && map->function == prim::Function::add &&
        equation.operands[0] != equation.operands[1]) {
      --additions;
    } else if (equation.as<prim::Input>() == nullptr && equation.as<prim::Cast>() == nullptr) {
      return false;
    }
  }
  return additions == 0 && body.results.size() == 1;
}

class StageWriter {
 public:
  StageWriter(const Model& model, const Pipeline& pipeline, Stages& stages)
      : model_(model),
        graph_(model.graph),
        chooser_(graph_, pipeline),
        stages_(stages),
        out_(model),
        versions_(graph_.tensors.size()) {
    for (int input = 0; input < count(graph_.inputs); ++input) {
      input_of_[graph_.inputs[input].tensor] = input;
      stages.original_input.push_back(input);
    }
    stages.stage_of_tensor.resize(graph_.inputs.size());
  }

  Model run() {
    for (int index = 0; index < count(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      if (!chooser_.is_live(index) || chooser_.is_repeated(index)) continue;
      if (node.phase == Phase::update) {
        for (const int stage : holders(node.inputs[1])) emit(node, segment_of(stage, Pass::update));
      } else if (!sums_by_stage(node)) {
        emit(node, segment_of(chooser_.stage(index),
                              node.phase == Phase::forward ? Pass::forward : Pass::backward));
      }
    }
    add_outputs();
    Model model = out_.finish();
    for (size_t input = graph_.inputs.size(); input < model.graph.inputs.size(); ++input) {
      const GraphInput& original = graph_.inputs[stages_.original_input[input]];
      model.graph.inputs[input].path = graph_.label(original);
      model.graph.inputs[input].requires_grad = original.requires_grad;
    }
    if (stages_.timetable.splits_backward) split_backward(model.graph);
    sort_nodes(model.graph);
    return model;
  }

 private:
  struct Version {
    int stage;
    TensorId tensor;
  };
  using OperationPtr = std::shared_ptr<const Operation>;

  /// The stages that have an input, the original's first.
  std::vector<int> holders(TensorId input) {
    if (versions_[input].empty()) use(input, segment_of(0, Pass::forward));
    std::vector<int> list;
    for (const Version& version : versions_[input]) list.push_back(version.stage);
    return list;
  }

  int segment_that_makes(TensorId made) const {
    const int producer = out_.graph().tensors[made].producer;
    return producer == kNone ? segment_of(stages_.stage_of_tensor[made], Pass::forward)
                             : stages_.segment_of_node[producer];
  }

  /// `like` gives the new node its module, phase and origin.
  std::vector<TensorId> add(OperationPtr operation, std::vector<TensorId> inputs,
                            const std::vector<Rewriter::Result>& results, const Node& like, int segment) {
    for (const TensorId input : inputs) {
      if (input != kNone && stage_of(segment_that_makes(input)) == stage_of(segment))
        segment = std::max(segment, segment_that_makes(input));
    }
    const Phase phase = pass_of(segment) == Pass::update ? Phase::update : like.phase;
    std::vector<TensorId> made =
        out_.add(std::move(operation), std::move(inputs), results, like.module, phase, like.origin);
    stages_.segment_of_node.push_back(segment);
    stages_.stage_of_tensor.resize(out_.graph().tensors.size(), stage_of(segment));
    return made;
  }

  void emit(const Node& node, int segment) {
    std::vector<TensorId> inputs;
    // An update names its parameter, though it reads only the master weights.
    for (int slot = 0; slot < count(node.inputs); ++slot)
      inputs.push_back(
          node.body().reads[slot] || node.phase == Phase::update ? use(node.inputs[slot], segment) : kNone);
    std::vector<Rewriter::Result> results;
    for (const TensorId output : node.outputs) results.push_back(out_.same_as(output));
    const std::vector<TensorId> made = add(node.operation, std::move(inputs), results, node, segment);
    for (size_t result = 0; result < made.size(); ++result)
      versions_[node.outputs[result]].push_back({stage_of(segment), made[result]});
  }

  /// An op on `operands` tensors of one type, which adds them up and casts the sum to `dtype`.
  OperationPtr summing(const std::string& name, const TensorType& type, int operands, DType dtype) {
    const std::vector<uint64_t> key = {std::hash<std::string>()(name), Hash{}(type.shape),
                                       static_cast<uint64_t>(type.dtype), static_cast<uint64_t>(dtype)};
    return memoized(operations_, key, [&] {
      Trace trace(std::vector(operands, type));
      const Value sum = operands == 1 ? trace.inputs()[0] : trace.inputs()[0] + trace.inputs()[1];
      Body body = trace.finish({operands == 1 ? copy(cast(sum, dtype)) : sum});
      auto made = std::make_shared<Operation>(
          *derived_operation(name, std::move(body), name == kSend ? OpKind::send : OpKind::other));
      made->accumulates = name == kAccumulate;
      return made;
    });
  }

  /// A tensor of the new graph, as the stage of `segment` has it.
  TensorId sent(TensorId made, int segment) {
    if (stages_.stage_of_tensor[made] == stage_of(segment)) return made;
    const Tensor tensor = out_.graph().tensors[made];
    const Node& producer = out_.graph().nodes[tensor.producer];
    const Node like{
        nullptr, {}, {}, producer.module, pass_of(segment) == Pass::update ? Phase::update : producer.phase};
    const TensorId copy = add(summing(kSend, tensor.type, 1, tensor.type.dtype), {made},
                              {{name_in(tensor.name, stage_of(segment))}}, like, segment_that_makes(made))[0];
    stages_.stage_of_tensor[copy] = stage_of(segment);
    return copy;
  }

  static std::string name_in(const std::string& name, int stage) {
    return fmt::format("{}@stage{}", name, stage);
  }

  TensorId input_in(TensorId old, int stage) {
    const int original = input_of_.at(old);
    int input = original;
    if (!versions_[old].empty()) {
      const Tensor& tensor = graph_.tensors[old];
      input = out_.add_input(name_in(tensor.name, stage), tensor.type, graph_.inputs[original].kind);
      stages_.original_input.push_back(original);
      stages_.stage_of_tensor.emplace_back();
    }
    const TensorId made = out_.graph().inputs[input].tensor;
    if (const auto pin = model_.tensor_pins.find(old); pin != model_.tensor_pins.end())
      out_.pin(made, pin->second);
    stages_.stage_of_tensor[made] = stage;
    input_index_[made] = input;
    return made;
  }

  TensorId use(TensorId old, int segment) {
    const int stage = stage_of(segment);
    const auto known = std::ranges::find(versions_[old], stage, &Version::stage);
    if (known != versions_[old].end()) return known->tensor;
    const int producer = graph_.tensors[old].producer;
    if (producer != kNone && chooser_.is_repeated(producer)) {
      emit(graph_.nodes[producer], segment);
      return versions_[old].back().tensor;
    }
    TensorId made = kNone;
    if (producer == kNone) {
      made = input_in(old, stage);
    } else if (const auto sums = stage_sums_.find(old); sums != stage_sums_.end()) {
      made = total(sums->second, old, segment_of(stage, Pass::update));
    } else {
      made = sent(versions_[old][0].tensor, segment);
    }
    versions_[old].push_back({stage, made});
    return made;
  }

  /// Every stage adds them in the same order, so that the copies of a tied weight keep the same bits.
  TensorId total(const std::vector<TensorId>& sums, TensorId old, int segment) {
    const Tensor& tensor = graph_.tensors[old];
    TensorId made = sent(sums[0], segment);
    for (size_t next = 1; next < sums.size(); ++next) {
      made = add(summing("dtplan.add_stages", tensor.type, 2, tensor.type.dtype),
                 {made, sent(sums[next], segment)}, {{name_in(tensor.name + "@total", stage_of(segment))}},
                 graph_.nodes[tensor.producer], segment)[0];
    }
    return made;
  }

  /// The stage that makes a tensor, or what it looks at; kNone if any can.
  int maker_of(TensorId old) const {
    int producer = graph_.tensors[old].producer;
    while (producer != kNone && graph_.nodes[producer].body().is_view())
      producer = graph_.tensors[graph_.nodes[producer].viewed()].producer;
    return producer == kNone ? kNone : chooser_.stage(producer);
  }

  /// Takes a sum of tensors from several stages apart. Returns it whole if it is no such sum.
  std::vector<TensorId> summands(TensorId old) const {
    const int producer = graph_.tensors[old].producer;
    if (producer == kNone) return {old};
    const Node& node = graph_.nodes[producer];
    if (node.phase != Phase::backward || node.inputs.size() != 2 || !only_adds(node.body(), 1)) return {old};
    std::vector<TensorId> parts = summands(node.inputs[0]);
    std::ranges::copy(summands(node.inputs[1]), std::back_inserter(parts));
    const auto is_elsewhere = [&](TensorId part) { return maker_of(part) != maker_of(parts[0]); };
    const auto is_anywhere = [&](TensorId part) { return maker_of(part) == kNone; };
    return std::ranges::any_of(parts, is_elsewhere) && std::ranges::none_of(parts, is_anywhere)
               ? parts
               : std::vector{old};
  }

  /// Accumulates each stage's part of a gradient there, if it has parts.
  bool sums_by_stage(const Node& node) {
    if (!node.operation->accumulates || !only_adds(node.body(), 0) ||
        model_.tensor_pins.contains(node.outputs[0]))
      return false;
    const std::vector<TensorId> parts = summands(node.inputs[0]);
    if (parts.size() == 1) return false;
    const Tensor& sum = graph_.tensors[node.outputs[0]];
    for (const TensorId part : parts) {
      const int segment = segment_of(maker_of(part), Pass::backward);
      stage_sums_[node.outputs[0]].push_back(
          add(summing(kAccumulate, graph_.tensors[part].type, 1, sum.type.dtype), {use(part, segment)},
              {{name_in(sum.name, stage_of(segment))}}, node, segment)[0]);
    }
    return true;
  }

  bool is_received(TensorId made) const {
    const int producer = out_.graph().tensors[made].producer;
    if (producer == kNone) return false;
    const Node& node = out_.graph().nodes[producer];
    return node.body().is_view() ? is_received(node.viewed()) : node.is(OpKind::send);
  }

  void add_output(int index, int stage, bool is_copy) {
    GraphOutput output = graph_.outputs[index];
    const bool is_gradient = output.gradient_of != kNone;
    // A gradient that is made elsewhere is sent once, when it is complete.
    const bool is_late =
        is_gradient && (maker_of(output.tensor) != stage || stage_sums_.contains(output.tensor));
    output.tensor = use(output.tensor, segment_of(stage, is_late ? Pass::update : Pass::forward));
    if (const TensorId made = output.tensor; is_late && is_received(made)) {
      // An output is handed over as soon as it is made, and this stage has its backward pass still to run.
      const Tensor tensor = out_.graph().tensors[made];
      output.tensor = add(summing("dtplan.receive", tensor.type, 1, tensor.type.dtype), {made},
                          {{tensor.name + "@received"}}, {}, segment_of(stage, Pass::update))[0];
    }
    if (is_copy) {
      int& input = is_gradient ? output.gradient_of : output.updates;
      input = input_index_.at(use(graph_.inputs[input].tensor, segment_of(stage, Pass::forward)));
      output.name = name_in(output.name, stage);
    }
    out_.add_output(std::move(output), model_.output_pin(index));
    stages_.original_output.push_back(index);
  }

  void add_outputs() {
    std::vector<std::pair<int, int>> copies;  // Outputs and stages.
    for (int index = 0; index < count(graph_.outputs); ++index) {
      const GraphOutput& output = graph_.outputs[index];
      const int producer = graph_.tensors[output.tensor].producer;
      const bool is_update = producer != kNone && graph_.nodes[producer].phase == Phase::update;
      const bool is_parameter =
          output.gradient_of != kNone && graph_.inputs[output.gradient_of].kind == InputKind::parameter;
      std::vector<int> stages = {maker_of(output.tensor)};
      if (output.placed_like() != kNone && (is_update || is_parameter || stages[0] == kNone))
        stages = holders(graph_.inputs[output.placed_like()].tensor);
      add_output(index, stages[0] == kNone ? stages_.timetable.stages() - 1 : stages[0], false);
      for (size_t other = 1; other < stages.size() && (is_update || is_parameter); ++other)
        copies.emplace_back(index, stages[other]);
    }
    for (const auto& [index, stage] : copies) add_output(index, stage, true);
  }

  void split_backward(const Graph& graph) {
    const std::vector<bool> live = live_nodes(graph);
    std::vector<bool> is_awaited(graph.tensors.size());
    for (int index = count(graph.nodes) - 1; index >= 0; --index) {
      const Node& node = graph.nodes[index];
      int& segment = stages_.segment_of_node[index];
      if (pass_of(segment) != Pass::backward) continue;
      if ((live[index] && node.is(OpKind::send) && node.phase != Phase::update) ||
          std::ranges::any_of(node.outputs, [&](TensorId output) -> bool { return is_awaited[output]; })) {
        for_each_read(node, [&](TensorId input) { is_awaited[input] = true; });
      } else {
        segment = segment_of(stage_of(segment), Pass::weight_gradient);
      }
    }
  }

  /// The dead nodes go last.
  void sort_nodes(Graph& graph) {
    std::vector<int> order(graph.nodes.size());
    std::iota(order.begin(), order.end(), 0);
    const std::vector<int> segments = std::move(stages_.segment_of_node);
    const std::vector<bool> live = live_nodes(graph);
    std::ranges::stable_sort(order, {}, [&](int node) {
      return live[node] ? flow_order(segments[node]) : std::array{INT32_MAX, 0, 0};
    });
    std::vector<Node> nodes = std::move(graph.nodes);
    graph.nodes.clear();
    stages_.segment_of_node.clear();
    for (const int node : order) {
      for (const TensorId output : nodes[node].outputs) graph.tensors[output].producer = count(graph.nodes);
      graph.nodes.push_back(std::move(nodes[node]));
      stages_.segment_of_node.push_back(segments[node]);
    }
  }

  static constexpr const char* kSend = "dtplan.send";
  static constexpr const char* kAccumulate = "dtplan.accumulate";

  const Model& model_;
  const Graph& graph_;
  StageChooser chooser_;
  Stages& stages_;
  Rewriter out_;
  std::vector<std::vector<Version>> versions_;            ///< By old tensor, the first made first.
  std::map<TensorId, int> input_of_, input_index_;        ///< By old tensor, and by new.
  std::map<TensorId, std::vector<TensorId>> stage_sums_;  ///< What an old sum is the total of.
  HashMap<std::vector<uint64_t>, OperationPtr> operations_;
};

}  // namespace

Model with_stages(const Model& model, const Pipeline& pipeline, Stages& stages) {
  return StageWriter(model, pipeline, stages).run();
}

}  // namespace dtplan
