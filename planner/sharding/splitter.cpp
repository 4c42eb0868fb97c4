#include "planner/sharding/splitter.h"

#include <algorithm>

#include "planner/sharding/linearity.h"

namespace dtplan {

bool Split::communicates() const {
  return std::ranges::any_of(
      values, [](const Entry& entry) { return entry.reduced_at_once || entry.routed_blocks > 0; });
}

/// Spreads shards from value to value, in both directions, until every equation agrees with its operands.
class Splitter::Flood {
 public:
  Flood(const Splitter& splitter, Split& split)
      : splitter_(splitter),
        equations_(splitter.body().equations),
        split_(split),
        parts_(equations_.size(), {DimLink::kWhole}) {}

  void shard(int value, const SubDim& sub_dim) {
    split_.values[value].made = AxisPlacement::sharded(sub_dim);
    pending_.push_back(value);
  }

  bool spread() {
    while (!pending_.empty()) {
      const int value = pending_.back();
      pending_.pop_back();
      for (const Touch& touch : splitter_.touches_[value]) {
        if (!enter(touch, split_.values[value].made.sub_dim)) return false;
      }
    }
    return true;
  }

  /// By equation: the factor that is split, or DimLink::kWhole.
  std::vector<int> split_factors() const {
    std::vector<int> factors;
    factors.reserve(parts_.size());
    for (const SubDim& part : parts_) factors.push_back(part.dim);
    return factors;
  }

 private:
  bool enter(const Touch& touch, const SubDim& sub_dim) {
    const FactorRule& rule = splitter_.rules_[touch.equation];
    const DimLink& link = rule.dims[touch.operand][sub_dim.dim];
    if (link.factor == DimLink::kWhole) return false;
    const SubDim part{link.factor, sub_dim.period * link.scale, sub_dim.unit * link.scale};
    if (parts_[touch.equation].dim != DimLink::kWhole) return parts_[touch.equation] == part;
    if (rule.factors[link.factor].alignment % part.period != 0) return false;
    parts_[touch.equation] = part;
    const std::vector<int>& operands = equations_[touch.equation].operands;
    for (int operand = 0; operand <= count(operands); ++operand) {
      if (!follow(operand < count(operands) ? operands[operand] : touch.equation, rule.dims[operand], part))
        return false;
    }
    return true;
  }

  /// Shards `value` on whichever of its dims holds `part` of a factor. False if the part straddles dims.
  bool follow(int value, const std::vector<DimLink>& links, const SubDim& part) {
    if (split_.values[value].made.is_shard()) return true;  // Its own turn in spread() checks that it agrees.
    const Shape& shape = equations_[value].type.shape;
    bool linked = false;
    for (int dim = 0; dim < count(links); ++dim) {
      if (links[dim].factor != part.dim) continue;
      linked = true;
      const int64_t scale = links[dim].scale;
      const bool holds = shape[dim] > 0 && part.unit % scale == 0 && shape[dim] * scale % part.period == 0;
      // A part of size 1 lies between two dims of a reshape; only a dim of size 1 is surely meant.
      if (holds && (part.size() > 1 || shape[dim] == 1 ||
                    std::ranges::count(links, part.dim, &DimLink::factor) == 1)) {
        shard(value, {dim, part.period / scale, part.unit / scale});
        return true;
      }
    }
    return !linked;
  }

  const Splitter& splitter_;
  const std::vector<Equation>& equations_;
  Split& split_;
  std::vector<SubDim> parts_;  ///< By equation: the split part of a factor, whose index is in `dim`.
  std::vector<int> pending_;
};

Splitter::Splitter(const Body& body) : body_(&body), touches_(body.equations.size()) {
  for (int index = 0; index < count(body.equations); ++index) {
    const Equation& equation = body.equations[index];
    rules_.push_back(factor_rule(body, equation));
    for (int operand = 0; operand < count(equation.operands); ++operand) {
      touches_[equation.operands[operand]].push_back({index, operand});
    }
    touches_[index].push_back({index, count(equation.operands)});
  }
}

std::optional<Split> Splitter::split(const std::vector<Demand>& demands) const {
  Split split{std::vector<Split::Entry>(body_->equations.size())};
  for (const Demand& demand : demands) {
    if (!demand.placement.is_single()) continue;
    for (int value = 0; value < count(split.values); ++value) {
      if (value >= body_->input_count() || body_->reads[value]) split.values[value].made = demand.placement;
    }
    return split;
  }
  Flood flood(*this, split);
  for (const Demand& demand : demands) {
    if (demand.placement.is_shard()) flood.shard(demand.value, demand.placement.sub_dim);
  }
  if (!flood.spread()) return std::nullopt;
  for (const ValueDim& whole : body_->whole_dims) {
    const AxisPlacement& made = split.values[whole.value].made;
    if (made.is_shard() && made.sub_dim.dim == whole.dim) return std::nullopt;
  }
  for (const Demand& demand : demands) {
    if (!demand.placement.is_partial()) continue;
    if (split.values[demand.value].made.is_shard()) return std::nullopt;
    split.values[demand.value].made = demand.placement;
  }
  if (!carry_partials(flood.split_factors(), split)) return std::nullopt;
  return split;
}

bool Splitter::carry_partials(const std::vector<int>& split_factors, Split& split) const {
  const std::vector<Equation>& equations = body_->equations;
  std::vector<bool> partial;
  for (int index = body_->input_count(); index < count(equations); ++index) {
    const Equation& equation = equations[index];
    Split::Entry& entry = split.values[index];
    const bool is_split = split_factors[index] != DimLink::kWhole;

    partial.clear();
    std::optional<Reduction> pending;
    bool mixed = false;
    for (const int operand : equation.operands) {
      const AxisPlacement held = split.values[operand].held();
      partial.push_back(held.is_partial());
      if (!held.is_partial()) continue;
      mixed = mixed || (pending && *pending != held.reduction);
      pending = held.reduction;
    }
    const Carry carry =
        pending && !is_split && !mixed ? carry_partial(*body_, equation, *pending, partial) : Carry::no;
    if (pending && carry == Carry::no) {
      // Reduce the operands where they are made. Earlier readers then see them whole, so go back.
      for (int operand = 0; operand < count(partial); ++operand) {
        if (!partial[operand]) continue;
        const int value = equation.operands[operand];
        if (value < body_->input_count()) return false;
        split.values[value].reduced_at_once = true;
        index = std::min(index, value);
      }
      continue;
    }
    if (is_split) {
      const Factor& factor = rules_[index].factors[split_factors[index]];
      pending = factor.reduction;
      entry.routed_blocks = factor.routes ? factor.alignment : 0;
    }
    if (!entry.made.is_shard()) entry.made = pending ? AxisPlacement::pending(*pending) : AxisPlacement{};
    entry.reduced_at_once = entry.reduced_at_once && entry.made.is_partial();
    entry.fills_operands = carry == Carry::with_identity;
  }
  return true;
}

}  // namespace dtplan
