#include "planner/plan/xla_limits.h"

#include <algorithm>

namespace dtplan {
namespace {

/// XLA leaves a sum unreduced through these, whatever is annotated on others.
bool keeps_unreduced(const Equation& equation) {
  if (const auto* map = equation.as<prim::Map>())
    return map->function == prim::Function::add || map->function == prim::Function::sub;
  return equation.as<prim::Input>() != nullptr || equation.as<prim::Transpose>() != nullptr ||
         equation.as<prim::Reshape>() != nullptr;
}

/// The dim along which it moves elements, which XLA would pass between neighbours.
int shifted_dim(const Equation& equation) {
  if (const auto* slice = equation.as<prim::Slice>()) return slice->dim;
  if (const auto* scan = equation.as<prim::Scan>()) return scan->dim;
  return equation.as<prim::Concat>() != nullptr ? equation.as<prim::Concat>()->dim : kNone;
}

}  // namespace

bool xla_can_split(const Body& body, const Split& split) {
  bool takes_partial = false;
  for (int value = 0; value < count(body.equations); ++value) {
    const Equation& equation = body.equations[value];
    const AxisPlacement& made = split.values[value].made;
    const bool is_seen = value < body.input_count() || std::ranges::count(body.results, value) > 0;
    if (made.is_single() || split.values[value].fills_operands) return false;
    // A part of a dim has a name only if it is the outermost.
    if (made.is_shard() && ((is_seen && made.sub_dim.period != equation.type.shape[made.sub_dim.dim]) ||
                            made.sub_dim.dim == shifted_dim(equation)))
      return false;
    if (made.is_partial() && value < body.input_count()) {
      if (made.reduction != Reduction{}) return false;
      takes_partial = true;
    }
  }
  return !takes_partial || std::ranges::all_of(body.equations, keeps_unreduced);
}

bool has_even_shards(const Placement& placement, const Mesh& mesh) {
  for (int axis = 0; axis < count(placement); ++axis) {
    if (placement[axis].is_shard() && placement[axis].sub_dim.size() != mesh.size(axis)) return false;
  }
  return true;
}

void check_xla_can_run(const Program& program) {
  const Recipe& recipe = program.recipe();
  const auto refuse_if = [](bool holds, const char* what, const char* remedy) {
    if (holds) throw Rejection("XLA runs a program as it is written, so it takes no {}; {}", what, remedy);
  };
  refuse_if(recipe.pipeline.has_value(), "pipeline", "give --pipeline none");
  refuse_if(recipe.microbatches > 1, "micro-batches", "sum the gradients in a lax.scan");
  refuse_if(recipe.recomputes(), "recomputation", "use jax.checkpoint");
  refuse_if(recipe.optimizer != Optimizer::none || recipe.loss_chunks > 1 || recipe.fp8 != Fp8::none ||
                recipe.key_head_copies > 1,
            "optimizer, fp8 or chunks of a loss", "write them in the function");
  refuse_if(
      std::ranges::any_of(program.commands, [](const Program::Command& one) { return one.ring != nullptr; }),
      "rings", "leave --overlap out");
}

}  // namespace dtplan
