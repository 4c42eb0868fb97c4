#include "planner/step/passes/optimizer.h"

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "planner/base/hash.h"
#include "planner/ir/graph.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Has the op that makes each 16-bit gradient give it in float32, so that no rank can reduce it in less.
/// `outputs` are the gradients, as indices into the graph's outputs.
void widen_gradients(Graph& graph, const std::vector<int>& outputs) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<int> readers(graph.tensors.size());
  for (int index = 0; index < count(graph.nodes); ++index) {
    if (live[index]) for_each_read(graph.nodes[index], [&](TensorId input) { ++readers[input]; });
  }
  for (const GraphOutput& output : graph.outputs) ++readers[output.tensor];

  std::map<std::pair<std::shared_ptr<const Operation>, int>, std::shared_ptr<const Operation>> widened;
  for (const int output : outputs) {
    std::vector<TensorId> chain;  // The gradient, back through its views to what owns the storage.
    bool has_owner = false;
    for (TensorId tensor = graph.outputs[output].tensor; !has_owner;) {
      if (readers[tensor] != 1 || graph.tensors[tensor].producer == kNone) break;
      const Node& node = graph.nodes[graph.tensors[tensor].producer];
      chain.push_back(tensor);
      has_owner = !node.body().is_view();
      if (!has_owner && node.outputs.size() > 1) break;
      if (!has_owner) tensor = node.viewed();
    }
    if (!has_owner || !is_half(graph.tensors[chain[0]].type.dtype)) continue;
    for (const TensorId tensor : chain) {
      Node& node = graph.nodes[graph.tensors[tensor].producer];
      const auto result = static_cast<int>(std::ranges::find(node.outputs, tensor) - node.outputs.begin());
      graph.tensors[tensor].type.dtype = DType::float32;
      node.operation = memoized(widened, {node.operation, result}, [&] {
        Body body = node.body();
        if (body.is_view()) {
          for (Equation& equation : body.equations) equation.type.dtype = DType::float32;
        } else {
          body.equations.push_back({prim::Cast{}, {body.results[result]}, graph.tensors[tensor].type});
          body.results[result] = count(body.equations) - 1;
        }
        return with_body(*node.operation, std::move(body));
      });
    }
  }
}

// PyTorch's defaults. No cost depends on them.
constexpr double kLearningRate = 1e-3, kBeta1 = 0.9, kBeta2 = 0.999, kEpsilon = 1e-8, kWeightDecay = 1e-2;

constexpr std::array<std::string_view, 3> kStateSuffixes = {"@master", "@exp_avg", "@exp_avg_sq"};

/// Its slots are the gradient, the parameter, its `states`, and for AdamW the step count. Its results are the
/// new parameter and states.
Body update_body(const TensorType& parameter, DType gradient_dtype, DType state_dtype,
                 const std::vector<OptimizerState::Kind>& states) {
  const bool has_master = !states.empty() && states.front() == OptimizerState::master_weights;
  const bool has_moments = !states.empty() && states.back() == OptimizerState::second_moment;
  std::vector<TensorType> types(2 + states.size(), {parameter.shape, state_dtype});
  types[0].dtype = gradient_dtype;
  types[1] = parameter;
  if (has_moments) types.push_back({{}, DType::float32});
  Trace trace(types);
  const std::vector<Value>& slots = trace.inputs();
  const Value gradient = widen(slots[0]);
  Value weights = widen(slots[has_master ? 2 : 1]);
  std::vector<Value> moments;
  if (has_moments) {
    const Value first = widen(slots.end()[-3]) * kBeta1 + gradient * (1 - kBeta1);
    const Value second = widen(slots.end()[-2]) * kBeta2 + gradient * gradient * (1 - kBeta2);
    const auto correction = [&](double beta) { return 1 - pow(beta, cast(slots.back(), weights.dtype())); };
    weights = weights * (1 - kLearningRate * kWeightDecay) -
              first * (kLearningRate / correction(kBeta1)) / (sqrt(second / correction(kBeta2)) + kEpsilon);
    moments = {cast(first, state_dtype), cast(second, state_dtype)};
  } else {
    weights = weights - gradient * kLearningRate;
  }
  std::vector<Value> results = {cast(weights, parameter.dtype)};
  if (has_master) results.push_back(weights);
  results.insert(results.end(), moments.begin(), moments.end());
  return trace.finish(results);
}

class UpdatePass {
 public:
  UpdatePass(const MicrobatchModel& step, const Recipe& recipe, const std::vector<int>& applied)
      : model_(step.model),
        graph_(model_.graph),
        recipe_(recipe),
        out_(model_),
        is_applied_(graph_.outputs.size()),
        is_summed_(step.is_summed),
        sums_(graph_.outputs.size(), kNone) {
    for (const int output : applied) is_applied_[output] = true;
  }

  Model run() {
    const std::vector<TensorId> roots = storage_roots(graph_);
    std::multimap<int, int> outputs_by_producer;
    for (int output = 0; output < count(graph_.outputs); ++output) {
      if (is_applied_[output] || is_summed_[output])
        outputs_by_producer.emplace(graph_.tensors[roots[graph_.outputs[output].tensor]].producer, output);
    }
    const std::vector<bool> live = live_nodes(graph_);
    auto next = outputs_by_producer.begin();
    for (int index = kNone; index < count(graph_.nodes); ++index) {
      if (index != kNone && live[index] && !graph_.nodes[index].body().is_view())
        out_.copy(graph_.nodes[index]);
      for (; next != outputs_by_producer.end() && next->first == index; ++next) add_sum(next->second);
    }
    for (int index = 0; index < count(graph_.outputs); ++index) {
      if (is_applied_[index]) continue;
      GraphOutput output = graph_.outputs[index];
      output.tensor = sums_[index] != kNone ? sums_[index] : out_.use(output.tensor, out_.last_phase());
      out_.add_output(std::move(output), model_.output_pin(index));
    }
    // The inputs and outputs are in one order under any recipe. The updates follow the gradients.
    std::map<int, Update> updates;
    for (int output = 0; output < count(graph_.outputs); ++output) {
      if (is_applied_[output]) updates[output] = add_states(graph_.outputs[output].gradient_of);
    }
    for (const auto& [producer, output] : outputs_by_producer) {
      if (is_applied_[output]) add_update(output, updates[output]);
    }
    for (const auto& [output, update] : updates) {
      for (size_t at = 0; at < update.results.size(); ++at)
        out_.add_output(
            {update.results[at], kNone, update.inputs[at], out_.graph().tensors[update.results[at]].name},
            nullptr);
    }
    return out_.finish();
  }

 private:
  struct Update {
    std::vector<OptimizerState::Kind> states;
    std::vector<int> inputs;  ///< The parameter, then its states.
    std::vector<TensorId> results;
  };

  bool is_adam() const { return recipe_.optimizer == Optimizer::adamw; }
  DType state_dtype(DType parameter) const { return recipe_.is_mixed ? compute_type(parameter) : parameter; }

  DType sum_dtype(DType parameter) const { return recipe_.sums_in_half ? parameter : state_dtype(parameter); }

  std::string module_of(const GraphOutput& output) const {
    if (output.gradient_of == kNone) return "";
    const std::string& path = graph_.inputs[output.gradient_of].path;
    return path.find('.') == std::string::npos ? "" : path.substr(0, path.rfind('.'));
  }

  /// Adds the op that accumulates an output. A gradient gets one even with a single micro-batch, since that
  /// op's result is the buffer in which it waits for the update.
  void add_sum(int index) {
    const GraphOutput& output = graph_.outputs[index];
    const TensorType& type = graph_.tensors[output.tensor].type;
    const DType dtype = is_applied_[index] ? sum_dtype(type.dtype) : type.dtype;
    const bool adds_up = is_summed_[index] || graph_.microbatches == 1;
    const std::vector<uint64_t> key = {Hash{}(type.shape), static_cast<uint64_t>(type.dtype),
                                       static_cast<uint64_t>(dtype), adds_up ? 1U : 0U};
    const std::shared_ptr<const Operation> operation = memoized(sum_operations_, key, [&] {
      Trace trace({type});
      const Value part = cast(trace.inputs()[0], dtype);
      auto made = std::make_shared<Operation>(Operation{
          "dtplan.accumulate", {}, trace.finish({adds_up ? copy(part) : part / graph_.microbatches}), ""});
      made->accumulates = true;
      return made;
    });
    const std::string& name =
        is_applied_[index] ? graph_.tensors[graph_.inputs[output.gradient_of].tensor].name : output.name;
    const Phase phase = std::min(out_.last_phase(), Phase::backward);
    sums_[index] =
        out_.add(operation, {out_.use(output.tensor, phase)},
                 {{name + (is_applied_[index] ? "@gradient" : "@sum")}}, module_of(output), phase)[0];
    if (is_applied_[index] && model_.output_pin(index) != nullptr)
      out_.pin(sums_[index], *model_.output_pin(index));
  }

  Update add_states(int parameter) {
    const Tensor& weights = graph_.tensors[graph_.inputs[parameter].tensor];
    const DType dtype = state_dtype(weights.type.dtype);
    Update update{{}, {parameter}, {}};
    if (dtype != weights.type.dtype) update.states.push_back(OptimizerState::master_weights);
    if (is_adam())
      update.states.insert(update.states.end(),
                           {OptimizerState::first_moment, OptimizerState::second_moment});
    for (const OptimizerState::Kind state : update.states) {
      update.inputs.push_back(out_.add_input(weights.name + std::string(kStateSuffixes[state]),
                                             {weights.type.shape, dtype}, InputKind::optimizer_state));
    }
    if (is_adam() && step_count_ == kNone)
      step_count_ = out_.add_input("optimizer@step", {{}, DType::float32}, InputKind::optimizer_state);
    return update;
  }

  void add_update(int output, Update& update) {
    std::vector<TensorId> inputs = {sums_[output]};
    std::vector<Rewriter::Result> results;
    for (const int input : update.inputs) {
      inputs.push_back(out_.graph().inputs[input].tensor);
      results.push_back({out_.graph().tensors[inputs.back()].name + "@updated"});
    }
    if (is_adam()) inputs.push_back(out_.graph().inputs[step_count_].tensor);
    const TensorType& type = graph_.tensors[graph_.inputs[update.inputs[0]].tensor].type;
    const std::vector<uint64_t> key = {Hash{}(type.shape), static_cast<uint64_t>(type.dtype)};
    const std::shared_ptr<const Operation> operation = memoized(update_operations_, key, [&] {
      return derived_operation(
          is_adam() ? "dtplan.adamw" : "dtplan.sgd",
          update_body(type, sum_dtype(type.dtype), state_dtype(type.dtype), update.states));
    });
    update.results =
        out_.add(operation, std::move(inputs), results, module_of(graph_.outputs[output]), Phase::update);
  }

  const Model& model_;
  const Graph& graph_;
  const Recipe& recipe_;
  Rewriter out_;
  std::vector<bool> is_applied_, is_summed_;  ///< By output.
  std::vector<TensorId> sums_;
  int step_count_ = kNone;
  HashMap<std::vector<uint64_t>, std::shared_ptr<const Operation>> sum_operations_, update_operations_;
};

}  // namespace

Model with_sums_and_updates(MicrobatchModel step, const Recipe& recipe) {
  Graph& graph = step.model.graph;
  std::vector<int> applied;
  for (int index = 0; index < count(graph.outputs) && recipe.optimizer != Optimizer::none; ++index) {
    const int input = graph.outputs[index].gradient_of;
    if (input != kNone && graph.inputs[input].kind == InputKind::parameter) applied.push_back(index);
  }
  if (recipe.optimizer != Optimizer::none && applied.empty()) {
    throw InputError(
        "an optimizer needs gradients of parameters, and the graph gives none; add --train, or export the "
        "training step");
  }
  for (const GraphOutput& written : graph.outputs) {
    const auto is_its_gradient = [&](int index) {
      return graph.outputs[index].gradient_of == written.updates;
    };
    if (written.updates == kNone || std::ranges::none_of(applied, is_its_gradient)) continue;
    throw InputError(
        "the model writes to its parameter '{}', which the optimizer's update would undo; leave out "
        "--optimizer",
        graph.label(graph.inputs[written.updates]));
  }
  if (recipe.is_mixed && !recipe.sums_in_half) widen_gradients(graph, applied);
  return UpdatePass(step, recipe, applied).run();
}

OptimizerState optimizer_state(const Graph& graph, int input) {
  // Of a graph's own state, all that is known is that a root may be taken of it.
  if (graph.holds_update) {
    const bool counts = !is_floating(graph.tensors[graph.inputs[input].tensor].type.dtype);
    return {counts ? OptimizerState::step_count : OptimizerState::second_moment, kNone};
  }
  const auto output = std::ranges::find(graph.outputs, input, &GraphOutput::updates);
  if (output == graph.outputs.end()) return {OptimizerState::step_count, kNone};
  const Node& update = graph.nodes[graph.tensors[output->tensor].producer];
  const auto result = std::ranges::find(update.outputs, output->tensor) - update.outputs.begin();
  const auto later = count(update.outputs) - 1 - result;
  const bool has_moments = update.outputs.size() > 2;
  const OptimizerState::Kind kind = !has_moments || later == 2 ? OptimizerState::master_weights
                                    : later == 1               ? OptimizerState::first_moment
                                                               : OptimizerState::second_moment;
  return {kind, output[-result].updates};
}

}  // namespace dtplan
