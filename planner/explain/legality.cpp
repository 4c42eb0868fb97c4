#include "planner/explain/legality.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "planner/base/overloaded.h"
#include "planner/base/text.h"
#include "planner/problem/split_catalog.h"

namespace dtplan {
namespace {

/// Beyond this many operands, as in a long concatenation, the others follow the same rules.
constexpr int kMaxOperands = 12;

std::vector<int> first_few(std::vector<int> items) {
  items.resize(std::min(count(items), kMaxOperands));
  return items;
}

/// `line` is a mesh of one axis.
std::string split_text(const Body& body, const Split& split, const Mesh& line) {
  const auto text = [&](int value) {
    const Placement held = {split.values[value].held()};
    return format_placement(canonical(held, line).value_or(held), body.equations[value].type.shape, line)[0];
  };
  std::vector<std::string> inputs;
  for (int slot = 0; slot < body.input_count(); ++slot) {
    if (body.reads[slot]) inputs.push_back(text(slot));
  }
  std::vector<std::string> results(body.results.size());
  std::ranges::transform(body.results, results.begin(), text);
  return fmt::format("{}{}-> {}{}", join(inputs, ", "), inputs.empty() ? "" : " ", join(results, ", "),
                     split.communicates() ? ", with a collective inside" : "");
}

std::string objection_of(const Equation& equation) {
  return std::visit(
      Overloaded{
          [](const prim::Scan&) { return "each element along that dim depends on all those before it"; },
          [](const prim::Sort&) { return "it sorts along that dim"; },
          [](const prim::Linalg&) { return "it factors or solves whole matrices"; },
          [](const prim::Reshape&) {
            return "it regroups that dim, and these shards would cut across the groups";
          },
          [](const prim::Slice&) {
            return "it slices that dim, so the shards of the two sides would not line up";
          },
          [](const prim::Concat&) {
            return "it joins or pads along that dim, so the shards would not line up";
          },
          [](const prim::Scatter&) { return "writes to one place from several ranks would have no order"; },
          [](const prim::Route&) { return "routing needs that dim whole"; },
          [](const prim::Custom&) { return "its custom rule keeps that dim whole"; },
          [](const auto&) {
            return "that dim is tied to two dims of one tensor, and an axis splits only one";
          },
      },
      equation.primitive);
}

/// Blames the first equation of the body that cannot follow a shard which those before it can.
std::string why_not_split(const Body& body, int value, const SubDim& cut) {
  const auto is_legal_until = [&](int equations) {
    const Body start{{body.equations.begin(), body.equations.begin() + equations}, {}, body.reads, {}, {}};
    return Splitter(start).split({{value, AxisPlacement::sharded(cut)}}).has_value();
  };
  if (is_legal_until(count(body.equations))) return "its fused kernel needs that dim whole";
  std::vector<int> ends(body.equations.size() - std::max(value, body.input_count() - 1));
  std::iota(ends.begin(), ends.end(), std::max(value + 1, body.input_count()));
  return objection_of(body.equations[*std::ranges::partition_point(ends, is_legal_until) - 1]);
}

void ban(Legality& legality, const std::string& what, const std::string& why) {
  const auto same = std::ranges::find(legality.illegal, why, &Legality::Ban::why);
  if (same == legality.illegal.end()) {
    legality.illegal.push_back({what, why});
  } else {
    same->what += ", " + what;
  }
}

/// What holds for some axes, in the order in which it was first found.
class Findings {
 public:
  struct Finding {
    Legality::Ban words;
    AxisSet axes;
  };

  void add(const Legality::Ban& words, int axis) {
    const auto same = std::ranges::find_if(
        all_, [&](const Finding& one) { return one.words.what == words.what && one.words.why == words.why; });
    (same != all_.end() ? *same : all_.emplace_back(Finding{words, 0})).axes |= axis_bit(axis);
  }
  const std::vector<Finding>& all() const { return all_; }

 private:
  std::vector<Finding> all_;
};

/// An axis that divides a dim cuts only its outermost part, so what is legal depends on the axis's size.
void try_shards(const Operation& operation, const std::vector<int>& slots, const Mesh& mesh,
                OperationSplits& splits, Legality& legality) {
  const Body& body = operation.body;
  std::vector<std::pair<int, std::string>> operands;
  operands.reserve(slots.size() + body.results.size());
  for (const int slot : slots) operands.emplace_back(slot, slot_name(operation, slot));
  for (int result = 0; result < std::min(count(body.results), kMaxOperands); ++result)
    operands.emplace_back(body.results[result], result_name(operation, result));
  Findings findings;
  AxisSet tried = 0;
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    if (mesh.size(axis) == 1) continue;
    tried |= axis_bit(axis);
    const Mesh line({mesh.axes()[axis]});
    for (const auto& [value, name] : operands) {
      const TensorType& type = body.equations[value].type;
      for (int dim = 0; dim < type.rank(); ++dim) {
        if (type.shape[dim] < 2) continue;
        const SubDim cut = parse_placement({fmt::format("S({})", dim)}, type, line)[0].sub_dim;
        if (const int id = splits.sharding(value, cut); id != OperationSplits::kIllegal) {
          findings.add({split_text(body, splits[id], line), ""}, axis);
        } else {
          findings.add({fmt::format("{} in S({})", name, dim), why_not_split(body, value, cut)}, axis);
        }
      }
    }
  }
  for (const auto& [words, axes] : findings.all()) {
    const std::string what = words.what + (axes == tried ? "" : " over " + join(mesh.names(axes), " or "));
    if (words.why.empty()) {
      legality.legal.push_back(what);
    } else {
      ban(legality, what, words.why);
    }
  }
}

}  // namespace

Legality legality_of(const Operation& operation, const Mesh& mesh) {
  const Body& body = operation.body;
  const Mesh pair({{"axis", 2}});
  OperationSplits splits(body);
  Legality legality{{split_text(body, splits[OperationSplits::kReplicated], pair)}, {}};
  if (operation.is_fallback()) {
    ban(legality, "any split", "it has no rule: " + operation.fallback_reason);
    return legality;
  }
  std::vector<int> slots;
  for (int slot = 0; slot < body.input_count(); ++slot) {
    if (body.reads[slot]) slots.push_back(slot);
  }
  try_shards(operation, first_few(slots), mesh, splits, legality);
  const bool has_several = slots.size() > 1;

  std::erase_if(slots, [&](int slot) { return !is_floating(body.equations[slot].type.dtype); });
  const std::vector<int>& carrying = splits.carrying_some_of(slots, Reduction{});
  for (const int id : first_few(carrying)) legality.legal.push_back(split_text(body, splits[id], pair));
  for (const int slot : first_few(slots)) {
    if (std::ranges::none_of(carrying, [&](int id) { return splits[id].values[slot].made.is_partial(); }))
      ban(legality, slot_name(operation, slot) + " in P(sum)",
          "the op is not linear there, so the sum must come first");
  }
  if (has_several) ban(legality, "any other mix", "operands must be split alike along a dim that they share");
  return legality;
}

Legality legality_of_input(const Plan& plan, int input) {
  const GraphInput& own = plan.graph().inputs[input];
  if (plan.model().tensor_pins.contains(own.tensor))
    return {{}, {{"anything else", "it is pinned to " + to_string(plan.input_text(input))}}};
  const Shape& shape = plan.graph().tensors[own.tensor].type.shape;
  const Mesh pair({{"axis", 2}});
  Legality legality{{"R"}, {}};
  for (int dim = 0; dim < count(shape); ++dim) {
    const std::string text = fmt::format("S({})", dim);
    if (shape[dim] < 2) {
      ban(legality, text, "there is nothing to split along that dim");
    } else if (may_arrive_in(parse_placement({text}, {shape}, pair), own.kind, shape, pair)) {
      legality.legal.push_back(text);
    } else {
      ban(legality, text,
          own.kind == InputKind::input ? "a data loader hands out whole samples; a pin can say otherwise"
                                       : "a buffer or a constant is on every rank; a pin can say otherwise");
    }
  }
  ban(legality, "P(sum)", "an input arrives with its values complete; a pin can say otherwise");
  return legality;
}

std::string slot_name(const Operation& operation, int slot) {
  const auto holds = [&](const Attribute& value) {
    return value.as<Slot>() != nullptr && value.as<Slot>()->index == slot;
  };
  for (const Argument& argument : operation.arguments) {
    if (holds(argument.value)) return argument.name;
    const auto* list = argument.value.as<Attribute::List>();
    if (list == nullptr) continue;
    if (const auto item = std::ranges::find_if(*list, holds); item != list->end())
      return fmt::format("{}[{}]", argument.name, item - list->begin());
  }
  return fmt::format("input {}", slot);
}

std::string result_name(const Operation& operation, int result) {
  return operation.body.results.size() == 1 ? "result" : fmt::format("result {}", result);
}

}  // namespace dtplan
