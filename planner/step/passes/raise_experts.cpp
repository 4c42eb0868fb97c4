#include "planner/step/passes/raise_experts.h"

#include <algorithm>
#include <cmath>

#include "planner/base/log.h"
#include "planner/ops/graph_builder.h"
#include "planner/sharding/splitter.h"
#include "planner/step/passes/aten_call.h"
#include "planner/step/passes/expert_ops.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

template <class... Primitives>
bool has_only(const Body& body) {
  return std::ranges::all_of(body.equations, [](const Equation& equation) {
    return equation.as<prim::Input>() != nullptr || (... || (equation.as<Primitives>() != nullptr));
  });
}

bool is_grouped_matmul(const Node& node) { return AtenCall(node).is({"_grouped_mm"}); }

class ExpertRaising {
 public:
  explicit ExpertRaising(const Model& model)
      : model_(model),
        graph_(model.graph),
        scratch_(model.rules.registry),
        facts_(graph_.tensors.size()),
        rewrites_(graph_.nodes.size()) {}

  std::optional<Model> run() {
    const std::vector<bool> live = live_nodes(graph_);
    for (at_ = 0; at_ < count(graph_.nodes); ++at_) {
      if (!live[at_] || interpret(graph_.nodes[at_])) continue;
      for_each_read(graph_.nodes[at_], [&](TensorId input) { keep_as_written(input, graph_.describe(at_)); });
    }
    for (const GraphOutput& output : graph_.outputs) keep_as_written(output.tensor, "an output");
    for (const auto& [tensor, pin] : model_.tensor_pins) keep_as_written(tensor, "a pin");
    const auto is_held_up = [](const Router& router) { return router.has_weights && !router.is_raised(); };
    if (const auto held = std::ranges::find_if(routers_, is_held_up); held != routers_.end()) {
      logging::warn("the experts that '{}' chooses are planned as they are written, and cannot be split: {}",
                    graph_.tensors[held->indices].name, held->obstacle);
    }
    if (const auto grouped = std::ranges::find_if(graph_.nodes, is_grouped_matmul);
        grouped != graph_.nodes.end() && !grouped->module.empty() &&
        std::ranges::none_of(routers_, &Router::has_weights)) {
      logging::warn(
          "the experts of {} are planned as they are written, and cannot be split: no topk chooses them",
          grouped->module);
    }
    if (std::ranges::none_of(routers_, &Router::is_raised)) return std::nullopt;

    out_.emplace(model_);
    for (at_ = 0; at_ < count(graph_.nodes); ++at_) {
      const Rewrite& rewrite = rewrites_[at_];
      if (rewrite.router != kNone && routers_[rewrite.router].is_raised()) {
        for (const std::function<void()>& emit : rewrite.emits) emit();
      } else if (live[at_]) {
        out_->copy(graph_.nodes[at_]);
      }
    }
    out_->copy_outputs();
    return out_->finish();
  }

 private:
  using Fills = std::map<int, double>;  ///< By slot.

  /// One topk.
  struct Router {
    TensorId indices;
    int64_t tokens, choices, experts;
    bool has_weights = false;
    std::string obstacle{};

    int64_t sorted_rows() const { return tokens * choices; }
    bool is_raised() const { return has_weights && obstacle.empty(); }
  };

  enum Role : uint8_t {
    none,
    choices,         ///< The topk's indices, in any shape.
    counts,          ///< How many rows each expert has.
    offsets,         ///< Their running sum.
    sorted_experts,  ///< By sorted row: its expert.
    order,           ///< By sorted row: its place among the choices.
    tokens,          ///< By sorted row: its token.
    inverse,         ///< By choice: its sorted row.
    never,           ///< A mask of sorted rows that is false everywhere.
    rows,            ///< Values, by sorted row.
    columns,         ///< The transpose of those.
    // These are by choice, in the tokens' own order.
    unsorted,  ///< Values that have a ragged twin.
    matrices,  ///< Each choice's matrix out of the weights `first`.
    products,  ///< The outer products of the vectors `first` and `second`.
  };
  struct Fact {
    Role role = none;
    int router = kNone;
    bool is_kept = true;  ///< The raised graph has it too.
    TensorId first = kNone, second = kNone;
    bool is_transposed = false;  ///< Of matrices.
  };
  /// What takes a node's place if its router is raised.
  struct Rewrite {
    int router = kNone;
    std::vector<std::function<void()>> emits;
  };

  const TensorType& type_of(TensorId tensor) const { return graph_.tensors[tensor].type; }
  Role role_of(TensorId tensor) const { return tensor == kNone ? none : facts_[tensor].role; }
  bool is_dense(TensorId tensor) const { return tensor != kNone && facts_[tensor].is_kept; }
  bool has_role(TensorId tensor, Role role, int router) const {
    return role_of(tensor) == role && facts_[tensor].router == router;
  }

  void keep_as_written(TensorId tensor, const std::string& reader) {
    if (facts_[tensor].is_kept || !routers_[facts_[tensor].router].obstacle.empty()) return;
    Router& router = routers_[facts_[tensor].router];
    router.obstacle = fmt::format("{} needs '{}' as it is", reader, graph_.tensors[tensor].name);
  }

  /// The constant that every element of the tensor is, if its op says so.
  std::optional<double> fill_of(TensorId tensor) const {
    if (graph_.tensors[tensor].producer == kNone) return std::nullopt;
    const Body& body = graph_.nodes[graph_.tensors[tensor].producer].body();
    if (body.first_read_slot() >= 0 || body.results.size() != 1 ||
        !has_only<prim::Constant, prim::Broadcast, prim::Cast, prim::Reshape>(body))
      return std::nullopt;
    const Equation& source = body.equations[body.input_count()];
    const prim::Constant& constant = *source.as<prim::Constant>();
    return is_floating(source.type.dtype) ? constant.real : static_cast<double>(constant.integer);
  }

  bool counts_from_zero(TensorId tensor) const {
    if (graph_.tensors[tensor].producer == kNone) return false;
    const AtenCall call(graph_.nodes[graph_.tensors[tensor].producer]);
    return call.is({"arange"}) && call.number("start", 0) == 0 && call.number("step", 1) == 1;
  }

  /// The type that stands for one of `rows`.
  TensorType ragged_type(TensorId tensor, int router) const {
    TensorType type = type_of(tensor);
    if (role_of(tensor) == columns) std::ranges::reverse(type.shape);
    type.shape[0] = routers_[router].tokens * routers_[router].experts;
    return type;
  }

  /// Gives `result` a role. It has no counterpart, unless it and all that it comes of are in the tokens' own
  /// order.
  bool note(TensorId result, Role role, const Fact& from) {
    facts_[result] = {role, from.router, from.is_kept && role <= offsets};
    if (!facts_[result].is_kept) rewrites_[at_].router = from.router;
    return true;
  }

  /// `result` is the ragged `source` again.
  bool alias(TensorId result, Role role, TensorId source) {
    rewrites_[at_].emits.emplace_back([=, this] { out_->bind(result, use(source)); });
    return note(result, role, facts_[source]);
  }

  /// `results` come of `operation`, whose unread operands are kNone. With `added`, that is added to the one
  /// result.
  bool replace(const std::vector<TensorId>& results, Role role, int router, experts::OperationPtr operation,
               std::vector<TensorId> operands, TensorId added = kNone) {
    rewrites_[at_].router = router;
    for (const TensorId result : results) facts_[result] = role == rows ? Fact{rows, router, false} : Fact{};
    rewrites_[at_].emits.emplace_back([=, this, operation = std::move(operation),
                                       operands = std::move(operands)]() mutable {
      const Node& node = graph_.nodes[at_];
      for (TensorId& operand : operands) operand = operand == kNone ? kNone : use(operand);
      std::vector<Rewriter::Result> names;
      for (const TensorId result : results) {
        const bool is_itself = role != rows && added == kNone;
        names.push_back(is_itself ? out_->same_as(result) : routed_name(result));
      }
      std::vector<TensorId> made =
          out_->add(operation, operands, names, node.module, node.phase, node.origin);
      if (added != kNone) {
        const TensorType& type = type_of(added);
        made = out_->add(
            retraced({"aten.add.Tensor", {{"self", {Slot{0}}}, {"other", {Slot{1}}}}, {{}}}, {type, type}),
            {use(added), made[0]}, {out_->same_as(results[0])}, node.module, node.phase, node.origin);
      }
      for (size_t index = 0; index < made.size(); ++index) out_->bind(results[index], made[index]);
    });
    return true;
  }

  /// Has `emit` run in the node's place.
  bool defer(int router, std::function<void()> emit) {
    rewrites_[at_].router = router;
    rewrites_[at_].emits.push_back(std::move(emit));
    return true;
  }

  /// `emit` adds the ragged twins of `results`. Each result is then a combine of its twin, which is dead code
  /// unless something reads it in the tokens' order.
  bool with_twins(const std::vector<TensorId>& results, int id, std::function<std::vector<TensorId>()> emit) {
    for (const TensorId result : results) facts_[result] = {unsorted, id};
    return defer(id, [=, this, emit = std::move(emit)] {
      const Router& router = routers_[id];
      const Node& node = graph_.nodes[at_];
      const std::vector<TensorId> made = emit();
      for (size_t index = 0; index < made.size(); ++index) {
        twins_[results[index]] = made[index];
        const auto combine =
            shared(experts::combine(made_type(made[index]), type_of(router.indices), router.experts, false));
        out_->bind(results[index], out_->add(combine, {made[index], use(router.indices)},
                                             {out_->same_as(results[index])}, node.module, node.phase)[0]);
      }
    });
  }

  /// The next six are for what is deferred, and give tensors of the new graph.
  TensorId use(TensorId old) { return out_->use(old, graph_.nodes[at_].phase); }
  TensorType made_type(TensorId made) const { return out_->graph().tensors[made].type; }
  Rewriter::Result routed_name(TensorId old) const { return {graph_.tensors[old].name + "@routed"}; }
  TensorId add(experts::OperationPtr operation, std::vector<TensorId> operands, TensorId named_after) {
    return out_->add(std::move(operation), std::move(operands), {routed_name(named_after)},
                     graph_.nodes[at_].module, graph_.nodes[at_].phase)[0];
  }
  TensorId reshaped(TensorId made, const Shape& shape, TensorId named_after) {
    Attribute::List sizes;
    for (const int64_t size : shape) sizes.push_back({size});
    return add(retraced({"aten.reshape.default", {{"self", {Slot{0}}}, {"shape", {sizes}}}, {{}}},
                        {made_type(made)}),
               {made}, named_after);
  }
  /// A vector for each choice, as a ragged matrix.
  TensorId vectors(TensorId old, int id) {
    const Router& router = routers_[id];
    const TensorId twin = memoized(twins_, old, [&] {
      return add(shared(experts::dispatch(type_of(old), type_of(router.indices), router.experts)),
                 {use(old), use(router.indices)}, old);
    });
    const Shape shape = made_type(twin).shape;
    return reshaped(twin, {shape[0], element_count(shape) / shape[0]}, old);
  }

  /// Equal calls share one operation, so that the search sees like layers as like.
  experts::OperationPtr shared(const experts::OperationPtr& operation) {
    std::string key = operation->name;
    for (const Argument& argument : operation->arguments) key += to_string(argument.value);
    for (int slot = 0; slot < operation->body.input_count(); ++slot)
      key += to_string(operation->body.equations[slot].type);
    return operations_.try_emplace(key, operation).first->second;
  }

  /// The slots of `spec` index `types`.
  experts::OperationPtr retraced(NodeSpec spec, const std::vector<TensorType>& types) {
    for (Argument& argument : spec.arguments) {
      for_each_slot(argument.value, [&](int& slot) {
        slot = scratch_.add_input(scratch_.fresh_name("input"), types[slot], InputKind::input);
      });
    }
    for (ResultSpec& result : spec.results) result.name = scratch_.fresh_name("result");
    spec.is_pure = true;
    scratch_.add_node(spec);
    return scratch_.graph().nodes.back().operation;
  }

  /// Returns whether the node is understood. If so, what it reads need not stay as written.
  bool interpret(const Node& node) {
    const AtenCall call(node);
    if (call.is({"topk"})) add_router(node.outputs[1], node);
    if (call.is({"cat", "concat"}) && joins_maxima(node, call))
      add_router(node.outputs[0], *maximum_behind(node.inputs[0]));
    const auto has_fact = [&](TensorId input) { return role_of(input) != none; };
    if (std::ranges::none_of(node.inputs, has_fact) || node.outputs.empty()) return false;
    return follow_indices(node, call) || follow_takes(node, call) || follow_matmuls(node, call) ||
           follow_batched(node, call) || follow_rows(node, call);
  }

  /// The op that found these places of maxima, through any views; else null.
  const Node* maximum_behind(TensorId tensor) const {
    if (graph_.tensors[tensor].producer == kNone) return nullptr;
    const Node& node = graph_.nodes[graph_.tensors[tensor].producer];
    if (node.body().is_view()) return maximum_behind(node.viewed());
    return AtenCall(node).is({"max", "argmax"}) ? &node : nullptr;
  }

  /// Whether it puts the places of several maxima side by side, which is topk spelled out.
  bool joins_maxima(const Node& node, const AtenCall& call) const {
    const TensorType& joined = type_of(node.outputs[0]);
    const double dim = call.number("dim", 0);
    return joined.dtype == DType::int64 && joined.rank() > 1 && joined.shape.back() == count(node.inputs) &&
           (dim == -1 || dim == joined.rank() - 1) &&
           std::ranges::all_of(node.inputs, [&](TensorId input) { return maximum_behind(input) != nullptr; });
  }

  /// `chooser` reads the scores.
  void add_router(TensorId chosen, const Node& chooser) {
    const TensorType& scores = type_of(chooser.inputs[0]);
    const TensorType& indices = type_of(chosen);
    const double dim = AtenCall(chooser).number("dim", -1);
    if (scores.rank() < 2 || (dim != -1 && dim != scores.rank() - 1) || scores.shape.back() < 2 ||
        indices.bytes() == 0)
      return;
    facts_[chosen] = {choices, count(routers_)};
    routers_.push_back({chosen, element_count(indices.shape) / indices.shape.back(), indices.shape.back(),
                        scores.shape.back()});
  }

  /// Integer arithmetic on the choices.
  bool follow_indices(const Node& node, const AtenCall& call) {
    const Body& body = node.body();
    if (std::ranges::count(body.reads, true) != 1 || node.operation->traits.form != OpForm::forward)
      return false;
    const TensorId input = node.inputs[body.first_read_slot()], result = node.outputs.back();
    const Fact from = facts_[input];
    if (from.role == none || from.role >= rows) return false;
    const Router& router = routers_[from.router];
    const auto experts = static_cast<double>(router.experts);
    const TensorType &before = type_of(input), &after = type_of(result);
    const bool names_experts = from.role == choices || from.role == sorted_experts;

    const bool is_exact = after.dtype == before.dtype || size_of(after.dtype) >= 4;
    const bool keeps_rows =
        after.rank() >= before.rank() && after.rank() > 0 && after.shape[0] == before.shape[0];
    if (is_exact && has_only<prim::Reshape, prim::Cast>(body) && (from.role == choices || keeps_rows))
      return note(result, from.role, from);
    if (from.role > offsets && keeps_rows && after.rank() == before.rank() && is_exact &&
        has_only<prim::Broadcast, prim::Cast>(body))
      return note(result, from.role, from);
    if (call.is({"histc"})) {
      const double most = call.number("max", 0);
      return names_experts && element_count(before.shape) == router.sorted_rows() &&
             call.number("bins", 100) == experts && call.number("min", 0) == 0 &&
             (most == experts || most == experts - 1) && note(result, counts, from);
    }
    if (before.rank() != 1) return false;
    if (call.is({"sort", "argsort"}) && call.number("descending", 0) == 0) {
      if (from.role == choices && node.outputs.size() == 2) note(node.outputs[0], sorted_experts, from);
      if (from.role == order && node.outputs.size() == 2)
        facts_[node.outputs[0]] = {none, from.router, false};
      return (from.role == choices || from.role == order) &&
             note(result, from.role == choices ? order : inverse, from);
    }
    const bool divides =
        call.is({"floor_divide"}) || (call.is({"div"}) && call.find("rounding_mode") != nullptr);
    if (divides && from.role == order && call.number("other", 0) == static_cast<double>(router.choices))
      return note(result, tokens, from);
    if (call.is({"cumsum"}) && from.role == counts) return note(result, offsets, from);
    if (names_experts && call.is({"clamp", "clamp_max", "clamp_min"}) && call.number("min", 0) <= 0 &&
        call.number("max", experts) >= experts - 1)
      return note(result, from.role, from);
    return from.role == sorted_experts && call.is({"ge"}) && call.number("other", 0) >= experts &&
           note(result, never, from);
  }

  /// Reads and writes of whole rows, at an index that comes of the choices.
  bool follow_takes(const Node& node, const AtenCall& call) {
    const TensorId index = call.tensor({"index", "indices"}), self = call.tensor({"self"});
    if (role_of(index) == none || self == kNone || call.number("dim", 0) != 0) return false;
    const TensorId values = call.tensor({"values", "source", "src"}),
                   upstream = call.tensor({"grad_outputs"});
    const TensorId result = node.outputs[0];
    for (const OpForm form : {OpForm::forward, OpForm::derived_backward}) {
      const bool is_by_element = call.is({"gather", "scatter", "scatter_add"}, form);
      const bool takes = call.is({"index", "_unsafe_index", "index_select", "gather"}, form);
      const bool adds = call.is({"index_add", "scatter_add"}, form) || call.number("accumulate", 0) == 1;
      const bool puts =
          call.is({"index_put", "_index_put_impl", "index_copy", "index_add", "scatter", "scatter_add"},
                  form) &&
          values != kNone && call.number("alpha", 1) == 1 && (adds || call.find("reduce") == nullptr);
      if (!takes && !puts) continue;
      const TensorId taken = puts ? values : form == OpForm::forward ? result : upstream;
      Shape expected = type_of(self).shape;
      if (expected.empty() || taken == kNone) return false;
      expected[0] = routers_[facts_[index].router].sorted_rows();
      if (type_of(taken) != TensorType{expected, type_of(self).dtype} ||
          type_of(index).shape != (is_by_element ? expected : Shape{expected[0]}))
        return false;
      if (form == OpForm::forward)
        return takes ? take(result, self, index) : put(result, self, index, values, adds);
      if (node.outputs.size() != 1) return false;
      return takes ? put(result, kNone, index, upstream, true)
                   : call.gradient_of({"values", "source", "src"}) == result && take(result, upstream, index);
    }
    return false;
  }

  /// result = table[index]
  bool take(TensorId result, TensorId table, TensorId index) {
    const int id = facts_[index].router;
    const Router& router = routers_[id];
    const TensorType& indices = type_of(router.indices);
    const Role role = role_of(index);
    if (role == inverse) {
      return has_role(table, rows, id) &&
             replace({result}, none, id,
                     shared(experts::combine(ragged_type(table, id), indices, router.experts, false)),
                     {table, router.indices});
    }
    const int64_t length = type_of(table).shape[0];
    if (role == order && has_role(table, choices, id) && type_of(table).rank() == 1)
      return note(result, sorted_experts, facts_[index]);
    if (!is_dense(table)) return false;
    if (role == choices && length == router.experts && type_of(table).rank() == 3) {
      facts_[result] = {matrices, id, false, table};
      rewrites_[at_].router = id;
      return true;
    }
    if (role == choices && length == router.experts && type_of(table).rank() == 2) {
      return with_twins({result}, id, [=, this] {
        return std::vector{add(shared(experts::lookup(type_of(table), indices)),
                               {use(table), use(routers_[id].indices)}, result)};
      });
    }
    if (role == sorted_experts && length == router.experts)
      return replace({result}, rows, id, shared(experts::lookup(type_of(table), indices)),
                     {table, router.indices});
    return ((role == order && length == router.sorted_rows()) ||
            (role == tokens && length == router.tokens)) &&
           replace({result}, rows, id, shared(experts::dispatch(type_of(table), indices, router.experts)),
                   {table, router.indices});
  }

  /// result = base, and then result[index] = values, or += if it `adds`. With kNone, the base is zeros.
  bool put(TensorId result, TensorId base, TensorId index, TensorId values, bool adds) {
    const int id = facts_[index].router;
    const Router& router = routers_[id];
    const Role role = role_of(index);
    const int64_t length = type_of(result).shape[0];
    const bool permutes = (role == order || role == inverse) && length == router.sorted_rows();
    if (!adds && !permutes) return false;
    const TensorId added = !adds || base == kNone || fill_of(base) == 0 ? kNone : base;
    if (base != kNone && !is_dense(base)) return false;

    if (is_dense(values)) {
      if (added != kNone) return false;
      if (role == choices || role == sorted_experts)
        return length == router.experts && type_of(result).rank() == 1 && fill_of(values) == 1 &&
               note(result, counts, facts_[index]);
      if (permutes && role == order) return counts_from_zero(values) && note(result, inverse, facts_[index]);
      return permutes &&
             replace({result}, rows, id,
                     shared(experts::dispatch(type_of(values), type_of(router.indices), router.experts)),
                     {values, router.indices});
    }
    if (has_role(values, products, id) && role == choices && length == router.experts && added == kNone) {
      return defer(id, [=, this, fact = facts_[values]] {
        const TensorId left = vectors(fact.first, id), right = vectors(fact.second, id);
        const Node& node = graph_.nodes[at_];
        out_->bind(result, out_->add(shared(experts::outer(made_type(left), made_type(right), length)),
                                     {left, right}, {out_->same_as(result)}, node.module, node.phase)[0]);
      });
    }
    if (!has_role(values, rows, id)) return false;
    const TensorType type = ragged_type(values, id);
    if (role == sorted_experts && length == router.experts)
      return replace({result}, none, id, shared(experts::sum_by_expert(type, router.experts)), {values},
                     added);
    return ((role == order && permutes) || (role == tokens && length == router.tokens)) &&
           replace({result}, none, id,
                   shared(experts::combine(type, type_of(router.indices), router.experts, role == tokens)),
                   {values, router.indices}, added);
  }

  bool follow_matmuls(const Node& node, const AtenCall& call) {
    const TensorId left = call.tensor({"self", "input"}), right = call.tensor({"mat2", "weight"}),
                   ends = call.tensor({"offs"});
    if (role_of(ends) != offsets || left == kNone || right == kNone || call.find("bias") != nullptr ||
        type_of(node.outputs[0]).dtype != type_of(left).dtype || type_of(right).dtype != type_of(left).dtype)
      return false;
    const int id = facts_[ends].router;
    routers_[id].has_weights = true;
    const auto outer = [&](TensorId result, TensorId a, TensorId b) {
      return replace({result}, none, id,
                     shared(experts::outer(ragged_type(a, id), ragged_type(b, id), routers_[id].experts)),
                     {a, b});
    };
    const auto matmul = [&](TensorId result, TensorId a, bool is_transposed) {
      return replace({result}, rows, id,
                     shared(experts::matmul(ragged_type(a, id), type_of(right), is_transposed)), {a, right});
    };
    const bool takes_weights = has_role(left, rows, id) && type_of(left).rank() == 2 && is_dense(right) &&
                               type_of(right).rank() == 3;
    if (call.is({"_grouped_mm", "grouped_mm_fallback"})) {
      if (takes_weights) return matmul(node.outputs[0], left, false);
      return has_role(left, columns, id) && has_role(right, rows, id) && type_of(right).rank() == 2 &&
             outer(node.outputs[0], left, right);
    }
    const TensorId upstream = call.tensor({"grad_outputs"});
    if (!call.is({"_grouped_mm"}, OpForm::derived_backward) || !takes_weights ||
        !has_role(upstream, rows, id))
      return false;
    if (const TensorId result = call.gradient_of({"self"}); result != kNone) matmul(result, upstream, true);
    if (const TensorId result = call.gradient_of({"mat2"}); result != kNone) outer(result, left, upstream);
    return true;
  }

  /// The form with no sort, in which each choice looks its expert's matrix up for a batched matmul.
  bool follow_batched(const Node& node, const AtenCall& call) {
    const Body& body = node.body();
    const TensorId left = call.tensor({"self"}), right = call.tensor({"mat2"}), result = node.outputs[0];
    if (const auto* swapped = body.equations[body.results[0]].as<prim::Transpose>();
        swapped != nullptr && swapped->order == std::vector{0, 2, 1} &&
        count(body.equations) == body.input_count() + 1) {
      Fact fact = facts_[node.viewed()];
      if (fact.role != matrices && fact.role != products) return false;
      if (fact.role == products) std::swap(fact.first, fact.second);
      fact.is_transposed = !fact.is_transposed;
      facts_[result] = fact;
      return defer(fact.router, [] {});
    }
    const bool is_derived = call.is({"bmm"}, OpForm::derived_backward);
    if (!is_derived && !call.is({"bmm"})) return false;
    const bool is_on_left = role_of(left) == matrices;
    const TensorId weights = is_on_left ? left : right, x = is_on_left ? right : left;
    if (role_of(weights) != matrices) {
      const int id = facts_[role_of(left) == unsorted ? left : right].router;
      if (is_derived || (role_of(left) != unsorted && role_of(right) != unsorted) || !is_dense(left) ||
          !is_dense(right) || type_of(left).shape[2] != 1)
        return false;
      facts_[result] = {products, id, false, left, right};
      return defer(id, [] {});
    }
    const Fact fact = facts_[weights];
    if (!is_dense(x) || type_of(x).shape[is_on_left ? 2 : 1] != 1) return false;
    routers_[fact.router].has_weights = true;
    const auto multiply = [&](TensorId product, TensorId vector, bool is_transposed) {
      return with_twins({product}, fact.router, [=, this] {
        const TensorId flat = vectors(vector, fact.router);
        const TensorId made =
            add(shared(experts::matmul(made_type(flat), type_of(fact.first), is_transposed)),
                {flat, use(fact.first)}, product);
        return std::vector{reshaped(made, ragged_type(product, fact.router).shape, product)};
      });
    };
    if (!is_derived) return multiply(result, x, is_on_left != fact.is_transposed);
    const TensorId upstream = call.tensor({"grad_outputs"});
    if (!is_dense(upstream)) return false;
    if (const TensorId of_x = call.gradient_of({is_on_left ? "mat2" : "self"}); of_x != kNone)
      multiply(of_x, upstream, is_on_left == fact.is_transposed);
    if (const TensorId of_weights = call.gradient_of({is_on_left ? "self" : "mat2"}); of_weights != kNone)
      facts_[of_weights] = {products, fact.router, false, is_on_left ? upstream : x,
                            is_on_left ? x : upstream};
    return defer(fact.router, [] {});
  }

  /// Ops on sorted rows, or on the twins of unsorted ones.
  bool follow_rows(const Node& node, const AtenCall& call) {
    const Body& body = node.body();
    const TensorId result = node.outputs[0];
    if (const TensorId mask = call.tensor({"mask"}); role_of(mask) == never) {
      const TensorId source = call.tensor({"grad_outputs", "self"});
      const bool passes_on =
          call.is({"masked_fill"}) ||
          (call.is({"masked_fill"}, OpForm::derived_backward) && call.gradient_of({"self"}) == result);
      return passes_on && node.outputs.size() == 1 && has_role(source, rows, facts_[mask].router) &&
             type_of(source) == type_of(result) && alias(result, rows, source);
    }
    if (body.first_read_slot() < 0) return false;
    const TensorId first = node.inputs[body.first_read_slot()];
    const auto* swapped = body.equations[body.results[0]].as<prim::Transpose>();
    if ((role_of(first) == rows || role_of(first) == columns) && swapped != nullptr &&
        swapped->order == std::vector{1, 0} && count(body.equations) == body.input_count() + 1)
      return alias(result, role_of(first) == rows ? columns : rows, first);

    Fact from;
    std::vector<Demand> by_rows;
    Fills fills;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      const TensorId input = node.inputs[slot];
      if (!body.reads[slot] || (is_dense(input) && type_of(input).rank() == 0)) continue;
      by_rows.push_back({slot, AxisPlacement::sharded(SubDim::whole(type_of(input).shape, 0))});
      if (const std::optional<double> fill = fill_of(input);
          fill && is_floating(type_of(input).dtype) && !std::isnan(*fill)) {
        fills[slot] = *fill;
        continue;
      }
      if (from.role == none) from = facts_[input];
      if ((from.role != rows && from.role != unsorted) || !has_role(input, from.role, from.router))
        return false;
    }
    if (from.role == none) return false;
    const int id = from.router;
    const experts::OperationPtr operation = memoized(
        on_ragged_rows_, {node.operation.get(), routers_[id].tokens * routers_[id].experts, fills}, [&] {
          return treats_rows_apart(body, by_rows) ? with_fills_inside(on_ragged_rows(node, id), fills)
                                                  : nullptr;
        });
    if (operation == nullptr) return false;
    std::vector<TensorId> operands = node.inputs;
    for (int slot = 0; slot < count(operands); ++slot)
      operands[slot] = operation->body.reads[slot] ? operands[slot] : kNone;
    if (from.role == rows) return replace(node.outputs, rows, id, operation, std::move(operands));
    return with_twins(node.outputs, id, [=, this]() mutable {
      for (TensorId& operand : operands)
        operand = operand == kNone ? kNone : role_of(operand) == unsorted ? twins_.at(operand) : use(operand);
      std::vector<Rewriter::Result> names;
      for (const TensorId output : graph_.nodes[at_].outputs) names.push_back(routed_name(output));
      return out_->add(operation, operands, names, graph_.nodes[at_].module, graph_.nodes[at_].phase);
    });
  }

  /// The same op, making the constant tensors that it took, since an op of their own could not know which
  /// rows are routed.
  static experts::OperationPtr with_fills_inside(experts::OperationPtr operation, const Fills& fills) {
    if (operation == nullptr || fills.empty()) return operation;
    const Body& old = operation->body;
    Body body;
    std::vector<int> ids;
    for (int value = 0; value < count(old.equations); ++value) {
      Equation equation = old.equations[value];
      for (int& operand : equation.operands) {
        operand = ids[operand];
        if (!fills.contains(operand)) continue;
        const TensorType type = body.equations[operand].type;
        body.equations.push_back({prim::Constant{fills.at(operand), 0}, {}, {{}, type.dtype}});
        body.equations.push_back({prim::Broadcast{}, {count(body.equations) - 1}, type});
        operand = count(body.equations) - 1;
      }
      ids.push_back(count(body.equations));
      body.equations.push_back(std::move(equation));
    }
    for (const int value : old.results) body.results.push_back(ids[value]);
    body.prune(old.input_count());
    return derived_operation("dtplan.part_of." + operation->name, std::move(body));
  }

  /// It can be split between any two rows with no communication, and does not ask where a row is.
  static bool treats_rows_apart(const Body& body, const std::vector<Demand>& by_rows) {
    if (body.contains<prim::Random>() || !body.can_run()) return false;
    const std::optional<Split> split = Splitter(body).split(by_rows);
    if (!split || split->communicates()) return false;
    for (int value = 0; value < count(body.equations); ++value) {
      if (body.equations[value].as<prim::Iota>() != nullptr && split->values[value].made.is_shard())
        return false;
    }
    return std::ranges::all_of(body.results,
                               [&](int value) { return split->values[value].made == by_rows[0].placement; });
  }

  /// The same op with more rows, also in any shape among its arguments. Null if it does not take them.
  experts::OperationPtr on_ragged_rows(const Node& node, int router) {
    const int64_t before = routers_[router].sorted_rows(),
                  after = routers_[router].tokens * routers_[router].experts;
    NodeSpec spec{node.operation->name, node.operation->arguments, {}};
    for (Argument& argument : spec.arguments) {
      auto* sizes = std::get_if<Attribute::List>(&argument.value.value);
      const bool is_shape =
          argument.name == "size" || argument.name == "shape" || argument.name == "input_sizes";
      if (is_shape && sizes != nullptr && !sizes->empty() && sizes->front().as<int64_t>() != nullptr &&
          *sizes->front().as<int64_t>() == before)
        sizes->front() = {after};
    }
    std::vector<TensorType> types;
    for (const TensorId input : node.inputs) {
      const Shape& shape = type_of(input).shape;
      types.push_back(!shape.empty() && shape[0] == before ? ragged_type(input, router) : type_of(input));
    }
    for (const TensorId output : node.outputs) spec.results.push_back({"", ragged_type(output, router)});
    try {
      return retraced(std::move(spec), types);
    } catch (const InputError&) {
      return nullptr;
    }
  }

  const Model& model_;
  const Graph& graph_;
  GraphBuilder scratch_;
  std::vector<Fact> facts_;        ///< By tensor.
  std::vector<Rewrite> rewrites_;  ///< By node.
  std::vector<Router> routers_;
  std::map<std::string, experts::OperationPtr> operations_;
  std::map<std::tuple<const Operation*, int64_t, Fills>, experts::OperationPtr> on_ragged_rows_;
  std::map<TensorId, TensorId> twins_;  ///< From a tensor by choice to its ragged rows in the new graph.
  std::optional<Rewriter> out_;
  int at_ = 0;  ///< The node in hand.
};

}  // namespace

std::optional<Model> raise_experts(const Model& model) {
  if (std::ranges::none_of(model.graph.nodes, [](const Node& node) {
        return AtenCall(node).is({"topk", "_grouped_mm"});
      }))
    return std::nullopt;
  return ExpertRaising(model).run();
}

}  // namespace dtplan
