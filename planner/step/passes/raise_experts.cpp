#include "planner/step/passes/raise_experts.h"

#include <algorithm>

#include "planner/base/log.h"
#include "planner/ops/graph_builder.h"
#include "planner/sharding/splitter.h"
#include "planner/step/passes/expert_ops.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// A node's arguments by name. A derived backward op has those of its forward op.
class AtenCall {
 public:
  explicit AtenCall(const Node& node) : node_(node), stem_(node.operation->name) {
    stem_.remove_prefix(stem_.find('.') + 1);
    stem_ = stem_.substr(0, stem_.find('.'));
    if (stem_.ends_with('_')) stem_.remove_suffix(1);
  }

  /// Whether it is any overload of one of these operators, in place or not.
  bool is(std::initializer_list<std::string_view> stems, OpForm form = OpForm::forward) const {
    return node_.operation->traits.form == form && std::ranges::count(stems, stem_) > 0;
  }
  /// Null if it is left out or None.
  const Attribute* find(std::string_view name) const {
    const auto found = std::ranges::find(node_.operation->arguments, name, &Argument::name);
    return found == node_.operation->arguments.end() || found->value.is_none() ? nullptr : &found->value;
  }
  /// The first of these arguments that is a tensor or a list of just one; else kNone.
  TensorId tensor(std::initializer_list<std::string_view> names) const {
    const int found = slot(names);
    return found == kNone ? kNone : node_.inputs[found];
  }
  /// NaN if the argument is no number.
  double number(std::string_view name, double otherwise) const {
    const Attribute* given = find(name);
    if (given == nullptr) return otherwise;
    if (const auto* flag = given->as<bool>()) return *flag ? 1 : 0;
    if (const auto* whole = given->as<int64_t>()) return static_cast<double>(*whole);
    return given->as<double>() != nullptr ? *given->as<double>() : std::numeric_limits<double>::quiet_NaN();
  }
  /// Of a derived backward op: the result that is the gradient of that argument, or kNone.
  TensorId gradient_of(std::initializer_list<std::string_view> names) const {
    const Attribute::List& slots = *find("of_inputs")->as<Attribute::List>();
    const auto found =
        std::ranges::find(slots, slot(names), [](const Attribute& one) { return *one.as<int64_t>(); });
    return found == slots.end() ? kNone : node_.outputs[found - slots.begin()];
  }

 private:
  int slot(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) {
      const Attribute* given = find(name);
      if (given == nullptr) continue;
      if (const auto* list = given->as<Attribute::List>(); list != nullptr && list->size() == 1)
        given = list->data();
      if (const auto* own = given->as<Slot>()) return own->index;
    }
    return kNone;
  }

  const Node& node_;
  std::string_view stem_;
};

template <class... Primitives>
bool has_only(const Body& body) {
  return std::ranges::all_of(body.equations, [](const Equation& equation) {
    return equation.as<prim::Input>() != nullptr || (... || (equation.as<Primitives>() != nullptr));
  });
}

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
  /// One topk.
  struct Router {
    TensorId indices;
    int64_t tokens, choices, experts;
    bool has_matmul = false;
    std::string obstacle{};

    int64_t sorted_rows() const { return tokens * choices; }
    bool is_raised() const { return has_matmul && obstacle.empty(); }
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
  };
  struct Fact {
    Role role = none;
    int router = kNone;
    bool is_kept = true;  ///< The raised graph has it too.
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
    router.obstacle = reader;
    if (router.has_matmul) {
      logging::warn(
          "the experts that '{}' chooses cannot be split, since {} depends on the order of their rows in "
          "'{}'",
          graph_.tensors[router.indices].name, reader, graph_.tensors[tensor].name);
    }
  }

  bool is_filled_with(TensorId tensor, double number) const {
    if (graph_.tensors[tensor].producer == kNone) return false;
    const Body& body = graph_.nodes[graph_.tensors[tensor].producer].body();
    return body.first_read_slot() < 0 &&
           has_only<prim::Constant, prim::Broadcast, prim::Cast, prim::Reshape>(body) &&
           std::ranges::all_of(body.equations, [&](const Equation& equation) {
             const auto* constant = equation.as<prim::Constant>();
             return constant == nullptr ||
                    number == (is_floating(equation.type.dtype) ? constant->real
                                                                : static_cast<double>(constant->integer));
           });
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
    rewrites_[at_].emits.emplace_back(
        [=, this] { out_->bind(result, out_->use(source, graph_.nodes[at_].phase)); });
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
      for (TensorId& operand : operands) operand = operand == kNone ? kNone : out_->use(operand, node.phase);
      std::vector<Rewriter::Result> names;
      for (const TensorId result : results) {
        const bool is_itself = role != rows && added == kNone;
        names.push_back(is_itself ? out_->same_as(result)
                                  : Rewriter::Result{graph_.tensors[result].name + "@routed"});
      }
      std::vector<TensorId> made =
          out_->add(operation, operands, names, node.module, node.phase, node.origin);
      if (added != kNone) {
        const TensorType& type = type_of(added);
        made = out_->add(
            retraced({"aten.add.Tensor", {{"self", {Slot{0}}}, {"other", {Slot{1}}}}, {{}}}, {type, type}),
            {out_->use(added, node.phase), made[0]}, {out_->same_as(results[0])}, node.module, node.phase,
            node.origin);
      }
      for (size_t index = 0; index < made.size(); ++index) out_->bind(results[index], made[index]);
    });
    return true;
  }

  /// Equal calls share one operation, so that the search sees like layers as like.
  experts::OperationPtr shared(experts::OperationPtr operation) {
    std::string key = operation->name;
    for (const Argument& argument : operation->arguments) key += to_string(argument.value);
    for (int slot = 0; slot < operation->body.input_count(); ++slot)
      key += to_string(operation->body.equations[slot].type);
    return operations_.try_emplace(key, std::move(operation)).first->second;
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
    if (call.is({"topk"})) add_router(node, call);
    const auto has_fact = [&](TensorId input) { return role_of(input) != none; };
    if (std::ranges::none_of(node.inputs, has_fact) || node.outputs.empty()) return false;
    return follow_indices(node, call) || follow_takes(node, call) || follow_matmuls(node, call) ||
           follow_rows(node, call);
  }

  void add_router(const Node& node, const AtenCall& call) {
    const TensorType& scores = type_of(node.inputs[0]);
    const TensorType& indices = type_of(node.outputs[1]);
    const double dim = call.number("dim", -1);
    if (scores.rank() < 2 || (dim != -1 && dim != scores.rank() - 1) || scores.shape.back() < 2 ||
        indices.bytes() == 0)
      return;
    facts_[node.outputs[1]] = {choices, count(routers_)};
    routers_.push_back({node.outputs[1], element_count(indices.shape) / indices.shape.back(),
                        indices.shape.back(), scores.shape.back()});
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
    if (from.role != sorted_experts) return false;
    if (call.is({"clamp", "clamp_max", "clamp_min"}) && call.number("min", 0) <= 0 &&
        call.number("max", experts) >= experts - 1)
      return note(result, sorted_experts, from);
    return call.is({"ge"}) && call.number("other", 0) >= experts && note(result, never, from);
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
    const TensorId added = !adds || base == kNone || is_filled_with(base, 0) ? kNone : base;
    if (base != kNone && !is_dense(base)) return false;

    if (is_dense(values)) {
      if (added != kNone) return false;
      if (role == choices || role == sorted_experts)
        return length == router.experts && type_of(result).rank() == 1 && is_filled_with(values, 1) &&
               note(result, counts, facts_[index]);
      if (permutes && role == order) return counts_from_zero(values) && note(result, inverse, facts_[index]);
      return permutes &&
             replace({result}, rows, id,
                     shared(experts::dispatch(type_of(values), type_of(router.indices), router.experts)),
                     {values, router.indices});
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
    const auto outer = [&](TensorId result, TensorId a, TensorId b) {
      return replace({result}, none, id,
                     shared(experts::outer(ragged_type(a, id), ragged_type(b, id), routers_[id].experts)),
                     {a, b});
    };
    const auto matmul = [&](TensorId result, TensorId a, bool is_transposed) {
      routers_[id].has_matmul = true;
      return replace({result}, rows, id,
                     shared(experts::matmul(ragged_type(a, id), type_of(right), is_transposed)), {a, right});
    };
    const bool has_weights = has_role(left, rows, id) && type_of(left).rank() == 2 && is_dense(right) &&
                             type_of(right).rank() == 3;
    if (call.is({"_grouped_mm", "grouped_mm_fallback"})) {
      if (has_weights) return matmul(node.outputs[0], left, false);
      return has_role(left, columns, id) && has_role(right, rows, id) && type_of(right).rank() == 2 &&
             outer(node.outputs[0], left, right);
    }
    const TensorId upstream = call.tensor({"grad_outputs"});
    if (!call.is({"_grouped_mm"}, OpForm::derived_backward) || !has_weights || !has_role(upstream, rows, id))
      return false;
    if (const TensorId result = call.gradient_of({"self"}); result != kNone) matmul(result, upstream, true);
    if (const TensorId result = call.gradient_of({"mat2"}); result != kNone) outer(result, left, upstream);
    return true;
  }

  /// Ops on sorted rows.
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
    if (role_of(first) >= rows && swapped != nullptr && swapped->order == std::vector{1, 0} &&
        count(body.equations) == body.input_count() + 1)
      return alias(result, role_of(first) == rows ? columns : rows, first);

    int id = kNone;
    std::vector<Demand> by_rows;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      const TensorId input = node.inputs[slot];
      if (!body.reads[slot] || (is_dense(input) && type_of(input).rank() == 0)) continue;
      if (id == kNone) id = facts_[input].router;
      if (!has_role(input, rows, id)) return false;
      by_rows.push_back({slot, AxisPlacement::sharded(SubDim::whole(type_of(input).shape, 0))});
    }
    if (id == kNone) return false;
    const experts::OperationPtr operation =
        memoized(on_ragged_rows_, {node.operation.get(), routers_[id].tokens * routers_[id].experts},
                 [&] { return treats_rows_apart(body, by_rows) ? on_ragged_rows(node, id) : nullptr; });
    if (operation == nullptr) return false;
    std::vector<TensorId> operands = node.inputs;
    for (int slot = 0; slot < count(operands); ++slot)
      operands[slot] = operation->body.reads[slot] ? operands[slot] : kNone;
    return replace(node.outputs, rows, id, operation, std::move(operands));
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
  std::map<std::pair<const Operation*, int64_t>, experts::OperationPtr> on_ragged_rows_;
  std::optional<Rewriter> out_;
  int at_ = 0;  ///< The node in hand.
};

}  // namespace

std::optional<Model> raise_experts(const Model& model) {
  const auto takes_offsets = [](const Node& node) { return AtenCall(node).find("offs") != nullptr; };
  if (std::ranges::none_of(model.graph.nodes, takes_offsets)) return std::nullopt;
  return ExpertRaising(model).run();
}

}  // namespace dtplan
