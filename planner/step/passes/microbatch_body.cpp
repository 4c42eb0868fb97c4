#include "planner/step/passes/microbatch_body.h"

#include <algorithm>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/shaping.h"
#include "planner/sharding/linearity.h"

namespace dtplan {
namespace {

TensorType shard_type(TensorType type, const AxisPlacement& placement) {
  if (placement.is_shard()) type.shape[placement.sub_dim.dim] /= placement.sub_dim.size();
  return type;
}

class Localiser {
 public:
  Localiser(const Body& body, const Split& split, const std::vector<Sources>& sources, int microbatches)
      : body_(body), split_(split), sources_(sources), microbatches_(microbatches) {}

  std::optional<MicrobatchBody> run(const std::vector<int>& results) {
    std::vector<bool> is_needed(body_.equations.size());
    std::vector<bool> is_operand(body_.equations.size());
    for (const int result : results) is_needed[result] = true;
    for (int value = count(body_.equations) - 1; value >= 0; --value) {
      is_operand[value] = value < body_.input_count() || (is_needed[value] && needs_all_samples(value));
      if (!is_needed[value]) continue;
      if (!is_possible(value, is_operand[value])) return std::nullopt;
      for (const int operand : body_.equations[value].operands)
        is_needed[operand] = is_needed[operand] || !is_operand[value];
    }

    ids_.assign(body_.equations.size(), kNone);
    for (int value = 0; value < count(body_.equations); ++value) {
      if (!is_operand[value]) continue;
      ids_[value] = append({prim::Input{count(made_.operands)}, {}, type_of(value)});
      made_.operands.push_back({value, held(value)});
    }
    for (int value = 0; value < count(body_.equations); ++value) {
      if (is_needed[value] && !is_operand[value]) ids_[value] = append(local_equation(value));
    }
    Body& local = made_.body;
    for (const int result : results) local.results.push_back(ids_[result]);
    for (const ValueDim& whole : body_.whole_dims) {
      if (ids_[whole.value] != kNone) local.whole_dims.push_back({ids_[whole.value], whole.dim});
    }
    if (body_.causal_rows && ids_[body_.causal_rows->value] != kNone)
      local.causal_rows = {ids_[body_.causal_rows->value], body_.causal_rows->dim};
    local.window = body_.window;
    local.chunk = body_.chunk;
    local.dense_share = body_.dense_share;
    local.is_attention = body_.is_attention;
    local.prune(count(made_.operands));
    return std::move(made_);
  }

 private:
  AxisPlacement held(int value) const { return split_.values[value].held(); }
  TensorType type_of(int value) const { return shard_type(body_.equations[value].type, held(value)); }

  int append(Equation equation) {
    made_.body.equations.push_back(std::move(equation));
    return count(made_.body.equations) - 1;
  }

  /// Whether it adds samples up before it is read, or goes by their positions in the whole batch.
  bool needs_all_samples(int value) const {
    const Equation& equation = body_.equations[value];
    const Split::Entry& entry = split_.values[value];
    const auto is_indexed = [](const std::vector<int>& addressing, const AxisPlacement& table) {
      return table.is_shard() && addressing[table.sub_dim.dim] == prim::kIndexed;
    };
    if (entry.reduced_at_once || entry.routed_blocks > 0) return true;
    if (const auto* gather = equation.as<prim::Gather>())
      return is_indexed(gather->addressing, held(equation.operands[0]));
    if (const auto* scatter = equation.as<prim::Scatter>())
      return is_indexed(scatter->addressing, entry.made);
    return equation.as<prim::Iota>() != nullptr && entry.made.is_shard();
  }

  bool is_possible(int value, bool is_operand) const {
    const AxisPlacement placement = held(value);
    if (is_operand && value >= body_.input_count())
      return sources_[value] != kActivation && !placement.is_partial();
    return !placement.is_partial() ||
           (placement.reduction == Reduction{} && is_floating(body_.equations[value].type.dtype));
  }

  /// Each micro-batch adds its share of an operand that the whole step adds once.
  int share_of(int local) {
    const TensorType type = made_.body.equations[local].type;
    const int factor = append({prim::Constant{1.0 / microbatches_, 0}, {}, {{}, type.dtype}});
    return append({prim::Map{prim::Function::mul}, {local, factor}, type});
  }

  Equation local_equation(int value) {
    const Equation& whole = body_.equations[value];
    Equation equation{whole.primitive, {}, type_of(value)};
    for (int operand = 0; operand < count(whole.operands); ++operand) {
      const int source = whole.operands[operand];
      const bool is_shared = split_.values[value].fills_operands && is_data_operand(whole, operand) &&
                             held(source).is_replicate();
      equation.operands.push_back(is_shared ? share_of(ids_[source]) : ids_[source]);
    }
    if (auto* slice = std::get_if<prim::Slice>(&equation.primitive);
        slice != nullptr && held(value).is_shard() && held(value).sub_dim.dim == slice->dim)
      slice->start /= microbatches_;
    if (auto* custom = std::get_if<prim::Custom>(&equation.primitive)) {
      auto kernel = std::make_shared<prim::CustomKernel>(*custom->kernel);
      for (int operand = 0; operand < count(whole.operands); ++operand) {
        const AxisPlacement placement = held(whole.operands[operand]);
        if (!placement.is_shard()) continue;
        const int label = kernel->inputs[operand][placement.sub_dim.dim];
        kernel->sizes[label] = custom->kernel->sizes.at(label) / microbatches_;
      }
      custom->kernel = std::move(kernel);
    }
    return equation;
  }

  const Body& body_;
  const Split& split_;
  const std::vector<Sources>& sources_;
  int microbatches_;
  std::vector<int> ids_;
  MicrobatchBody made_;
};

/// A tensor's shape with the cut as a dim of its own, and how to address one place along that.
struct Unfolded {
  Unfolded(const Shape& whole, const SubDim& cut) : shape(whole), dim(cut.dim + 1) {
    shape[cut.dim] /= cut.period;
    shape.insert(shape.begin() + dim, cut.size());
    if (cut.unit > 1) shape.insert(shape.begin() + dim + 1, cut.unit);
    one_place = shape;
    one_place.erase(one_place.begin() + dim);
    for (int other = 0; other < count(shape); ++other)
      addressing.push_back(other == dim ? prim::kIndexed : other - (other > dim ? 1 : 0));
  }
  Shape shape, one_place;
  int dim;
  std::vector<int> addressing;
};

}  // namespace

std::optional<MicrobatchBody> microbatch_body(const Body& body, const Split& split,
                                              const std::vector<Sources>& sources,
                                              const std::vector<int>& results, int microbatches) {
  return Localiser(body, split, sources, microbatches).run(results);
}

Body taking_body(const TensorType& whole, const SubDim& cut) {
  const Unfolded unfolded(whole.shape, cut);
  Trace trace({whole, {{}, DType::int64}});
  const Value table = reshape(trace.inputs()[0], unfolded.shape);
  Trace::keep_whole(table, unfolded.dim);
  const Value taken = gather(table, unfolded.addressing, {trace.inputs()[1]}, unfolded.one_place);
  return trace.finish({reshape(taken, shard_type(whole, AxisPlacement::sharded(cut)).shape)});
}

Body placing_body(const TensorType& whole, const SubDim& cut) {
  const Unfolded unfolded(whole.shape, cut);
  Trace trace({shard_type(whole, AxisPlacement::sharded(cut)), {{}, DType::int64}});
  const Value table = scatter_combined(unfolded.shape, unfolded.addressing, {trace.inputs()[1]},
                                       reshape(trace.inputs()[0], unfolded.one_place), {});
  Trace::keep_whole(table, unfolded.dim);
  return trace.finish({reshape(table, whole.shape)});
}

}  // namespace dtplan
