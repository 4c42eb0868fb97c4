#include "planner/explain/layout_words.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "planner/base/text.h"
#include "planner/explain/layer_names.h"
#include "planner/ir/graph.h"
#include "planner/step/passes/recipe.h"
#include "planner/step/training_step.h"

namespace dtplan {
namespace {

/// The same weight of every layer.
struct WeightKind {
  std::string name;
  int listed = 0, layers = 0;
};

/// The last `parts` dotted parts of a weight's name, not counting a closing "weight".
std::string tail_of(std::string_view name, int parts) {
  if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
  size_t dot = name.size();
  while (parts-- > 0 && dot != std::string_view::npos)
    dot = dot == 0 ? std::string_view::npos : name.rfind('.', dot - 1);
  return std::string(name.substr(dot + 1));
}

/// The shortest tail that no weight outside `listed` has too.
std::string telling_name(const WeightKind& kind, const std::vector<WeightKind>& kinds) {
  // Longer tails are no longer a few words.
  constexpr int kMaxParts = 3;
  int parts = 1;
  const auto clashes = [&](const WeightKind& other) {
    return other.listed == 0 && tail_of(other.name, parts) == tail_of(kind.name, parts);
  };
  while (parts < kMaxParts && (tail_of(kind.name, parts) == "*" || std::ranges::any_of(kinds, clashes)))
    ++parts;
  return tail_of(kind.name, parts);
}

/// q_proj, k_proj and v_proj become q, k and v.
void drop_shared_ending(std::vector<std::string>& names) {
  const size_t cut = names[0].rfind('_');
  if (names.size() < 2 || cut == std::string::npos) return;
  const std::string ending = names[0].substr(cut);
  const auto has_it = [&](const std::string& name) { return name != ending && name.ends_with(ending); };
  if (!std::ranges::all_of(names, has_it)) return;
  for (std::string& name : names) name.resize(name.size() - ending.size());
}

std::string listed(std::vector<std::string> names) {
  // Enough for the seven projections of a Llama layer.
  constexpr int kMaxNames = 7;
  drop_shared_ending(names);
  const int hidden = count(names) - kMaxNames;
  if (hidden <= 0) return join(names, "/");
  names.resize(kMaxNames);
  return fmt::format("{} and {} more", join(names, "/"), hidden);
}

/// A few words for some of a graph's weights: "q/k/v", or "gate/up (20 of 32 layers)".
/// Both lists hold indices into the graph's inputs, and `some` are among `all`.
std::string weights_label(const Graph& graph, const std::vector<int>& some, const std::vector<int>& all) {
  std::vector<WeightKind> kinds;
  std::map<std::string, int> places;
  const auto kind_of = [&](int input) -> WeightKind& {
    const auto [place, is_new] = places.emplace(fold_layers(graph.label(graph.inputs[input])), count(kinds));
    return is_new ? kinds.emplace_back(WeightKind{place->first}) : kinds[place->second];
  };
  for (const int input : all) ++kind_of(input).layers;
  for (const int input : some) ++kind_of(input).listed;

  // By how many layers, of how many; {0, 0} is all of them.
  std::map<std::pair<int, int>, std::vector<std::string>> names;
  for (const WeightKind& kind : kinds) {
    if (kind.listed == 0) continue;
    auto& alike = names[kind.listed == kind.layers ? std::pair(0, 0) : std::pair(kind.listed, kind.layers)];
    if (std::string name = telling_name(kind, kinds); std::ranges::count(alike, name) == 0)
      alike.push_back(std::move(name));
  }
  std::vector<std::string> parts;
  for (const auto& [share, alike] : names) {
    parts.push_back(listed(alike) +
                    (share.second == 0 ? "" : fmt::format(" ({} of {} layers)", share.first, share.second)));
  }
  return join(parts, ", ");
}

bool is_norm_scale(const Node& node, int slot) {
  const Body& body = node.body();
  const auto scales = [](const Equation& equation) {
    return equation.as<prim::Map>() != nullptr && equation.as<prim::Map>()->function == prim::Function::mul;
  };
  return body.equations[slot].type.rank() == 1 && !body.contains<prim::Contract>() &&
         std::ranges::any_of(body.equations, scales);
}

class LayoutReader {
 public:
  explicit LayoutReader(const AxisRoles& roles)
      : roles_(roles), index_(roles.index()), plan_(index_.plan()), graph_(index_.graph()) {
    for (int axis = 0; axis < plan_.mesh.axis_count(); ++axis) {
      if (plan_.mesh.size(axis) > 1) axes_.push_back(axis);
    }
    for (int input = 0; input < count(graph_.inputs); ++input) {
      const auto [command, slot] = roles.use(input);
      if (command == kNone) continue;
      if (std::ranges::count_if(type_of(input).shape, [](int64_t size) { return size > 1; }) >= 2)
        weights_.push_back(input);
      if (is_norm_scale(*index_.computing_node(command), slot)) norms_.push_back(command);
    }
    for (int command = 0; command < count(index_.program().commands); ++command) {
      const Node* node = index_.computing_node(command);
      if (node != nullptr) ops_.push_back(command);
      if (node != nullptr && node->body().is_attention) attentions_.push_back(command);
    }
    for (const GraphOutput& output : graph_.outputs) {
      is_training_ = is_training_ || output.gradient_of != kNone || replaces_input(graph_, output);
      if (replaces_input(graph_, output)) updates_[output.updates] = graph_.tensors[output.tensor].producer;
    }
  }

  std::vector<LayoutPhrase> read() {
    say_data_parallelism();
    const AxisSet context_axes = say_where(ops_, AxisRole::sequence, "context-parallel", ~AxisSet{0});
    const AxisSet model_axes = say_model_parallelism() & ~context_axes;
    say_where(attentions_, AxisRole::features, "attention by heads", ~AxisSet{0});
    say_where(norms_, AxisRole::sequence, "sequence-parallel norms", model_axes);
    say_where(norms_, AxisRole::batch, "batch-parallel norms", model_axes);
    say_where(ops_, AxisRole::batch, "data-parallel", ~spoken_);
    say_where(ops_, AxisRole::features, "split by features", ~spoken_);
    say_where(ops_, AxisRole::partial, "partial sums", ~spoken_);
    say_where(ops_, AxisRole::submesh, "on submeshes", ~AxisSet{0});
    say_where(ops_, AxisRole::replicated, "replicated compute", ~spoken_);
    if (const AxisSet rest = axes_where([&](int axis) { return !has_axis(spoken_, axis); }); rest != 0)
      phrases_.push_back({"mixed placements " + over(rest)});
    if (axes_.empty()) phrases_.push_back({"one rank, so nothing is split"});
    say_recipe();
    return std::move(phrases_);
  }

 private:
  const TensorType& type_of(int input) const { return graph_.tensors[graph_.inputs[input].tensor].type; }
  std::string over(AxisSet axes) const { return "over " + join(plan_.mesh.names(axes), ","); }

  template <class Holds>
  AxisSet axes_where(Holds&& holds) const {
    AxisSet axes = 0;
    for (const int axis : axes_) axes |= holds(axis) ? axis_bit(axis) : 0;
    return axes;
  }

  /// Says `words` of those of `axes` that give `role` to most of the ops' time, and returns them.
  AxisSet say_where(const std::vector<int>& ops, AxisRole role, std::string_view words, AxisSet axes) {
    axes &= axes_where([&](int axis) {
      Nanoseconds lead = 0;
      for (const int op : ops)
        lead += index_.program().commands[op].compute * (roles_.of_op(op, axis) == role ? 1 : -1);
      return lead > 0;
    });
    if (axes != 0) phrases_.push_back({fmt::format("{} {}", words, over(axes)), role});
    spoken_ |= axes;
    return axes;
  }

  /// The axes along which the optimizer works on shards of a weight that is stored whole.
  AxisSet zero_axes(int input) const {
    if (!updates_.contains(input)) return 0;
    const int command = index_.command_of(graph_.nodes[updates_.at(input)].outputs[0]);
    const Placement& updated = index_.program().commands[command].as<Instruction::Op>()->strategy.outputs[0];
    return axes_of_kind(updated, AxisPlacement::shard) &
           ~axes_of_kind(plan_.inputs[input], AxisPlacement::shard);
  }

  /// ZeRO stage 2 also has the gradient in shards while it waits for the update.
  int zero_stage(int input, AxisSet axes) const {
    const int sum = index_.command_of(graph_.nodes[updates_.at(input)].inputs[0]);
    const Placement& kept = index_.program().commands[sum].as<Instruction::Op>()->strategy.outputs[0];
    return (axes_of_kind(kept, AxisPlacement::shard) & axes) != 0 ? 2 : 1;
  }

  /// How one weight is kept among the ranks that share out the data. Empty if no axis does that.
  LayoutPhrase data_phrase(int input) {
    const AxisSet gathered =
        axes_where([&](int axis) { return roles_.of_input(input, axis) == AxisRole::gathered; });
    AxisSet copied = axes_where([&](int axis) {
      const AxisRole work = roles_.of_activations(roles_.use(input).command, axis);
      return roles_.of_input(input, axis) == AxisRole::replicated &&
             (work == AxisRole::batch || (work == AxisRole::sequence && is_training_) ||
              work == AxisRole::features);
    });
    spoken_ |= gathered | copied;
    const AxisSet zero = zero_axes(input) & copied;
    std::string zero_words = zero == 0 ? "" : fmt::format("ZeRO-{} {}", zero_stage(input, zero), over(zero));
    copied &= ~zero;
    if (gathered != 0) {
      const std::string words =
          copied == 0 ? "FSDP " + over(gathered)
                      : fmt::format("HSDP (sharded {}, replicated {})", over(gathered), over(copied));
      return {zero == 0 ? words : words + " and " + zero_words, AxisRole::gathered};
    }
    if (copied == 0) return {zero_words, AxisRole::batch};
    const std::string words = (is_training_ ? "DDP " : "data-parallel ") + over(copied);
    return {zero == 0 ? words : zero_words + " and " + words, AxisRole::batch};
  }

  void say_data_parallelism() {
    struct Group {
      LayoutPhrase phrase;
      std::vector<int> inputs{};
      double bytes = 0;
    };
    std::map<std::string, Group> by_text;
    for (const int input : weights_) {
      const LayoutPhrase phrase = data_phrase(input);
      if (phrase.text.empty()) continue;
      Group& group = by_text.emplace(phrase.text, Group{phrase}).first->second;
      group.inputs.push_back(input);
      group.bytes += static_cast<double>(type_of(input).bytes());
    }
    std::vector<Group> groups;
    groups.reserve(by_text.size());
    for (auto& [text, group] : by_text) groups.push_back(std::move(group));
    std::ranges::stable_sort(groups, std::greater(), &Group::bytes);
    // The largest group is the rule. The others name their weights, unless those are too small to matter.
    constexpr double kMinShare = 0.005;
    for (size_t place = 0; place < groups.size() && groups[place].bytes >= kMinShare * groups[0].bytes;
         ++place) {
      phrases_.push_back(groups[place].phrase);
      if (place > 0) phrases_.back().text += " for " + weights_label(graph_, groups[place].inputs, weights_);
    }
  }

  AxisSet say_model_parallelism() {
    AxisSet model_axes = 0;
    for (const AxisRole role :
         {AxisRole::column, AxisRole::row, AxisRole::expert, AxisRole::vocabulary, AxisRole::features}) {
      std::map<AxisSet, std::vector<int>> inputs;
      for (const int input : weights_)
        inputs[axes_where([&](int axis) { return roles_.of_input(input, axis) == role; })].push_back(input);
      for (const auto& [axes, some] : inputs) {
        if (axes == 0) continue;
        phrases_.push_back(
            {fmt::format("{}-parallel {} {}", role == AxisRole::features ? "feature" : to_string(role),
                         weights_label(graph_, some, weights_), over(axes)),
             role});
        spoken_ |= axes;
        if (2 * some.size() > weights_.size() / 2) model_axes |= axes;
      }
    }
    return model_axes;
  }

  void say_recipe() {
    if (const std::optional<Pipeline>& pipeline = plan_.recipe().pipeline) {
      phrases_.push_back({fmt::format("pipeline over {}: {} stages, {}, with a bubble of {}",
                                      plan_.mesh.pipeline_axis().name, pipeline->stages(),
                                      to_string(pipeline->kind), format_time(plan_.summary.bubble))});
    }
    if (plan_.recipe().recomputes())
      phrases_.push_back({"recomputation: " + describe_recomputation(plan_.recipe())});
    if (graph_.microbatches > 1) phrases_.push_back({fmt::format("{} micro-batches", graph_.microbatches)});
    if (plan_.holds_weights) phrases_.push_back({"weights held from the first micro-batch, as in ZeRO-1"});
    if (plan_.pairs_microbatches) phrases_.push_back({"micro-batches paired round the experts' all-to-alls"});
  }

  const AxisRoles& roles_;
  const PlanIndex& index_;
  const Plan& plan_;
  const Graph& graph_;
  std::vector<int> axes_;                      ///< Those of more than one rank.
  std::vector<int> weights_;                   ///< Inputs: the matrices that are used.
  std::vector<int> ops_, norms_, attentions_;  ///< Commands.
  std::map<int, int> updates_;                 ///< By input: the optimizer's node.
  bool is_training_ = false;
  AxisSet spoken_ = 0;
  std::vector<LayoutPhrase> phrases_;
};

}  // namespace

std::vector<LayoutPhrase> layout_words(const AxisRoles& roles) { return LayoutReader(roles).read(); }

}  // namespace dtplan
