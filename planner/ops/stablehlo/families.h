#pragma once

#include "planner/ops/registry/registry.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

/// StableHLO's and CHLO's operators, with the arguments that their specification names. A region is named by
/// what it computes, and a number may stand for a tensor that is full of it.
namespace dtplan::stablehlo {

void define_all(Registry& registry);

void define_arithmetic(Registry& registry);
void define_contractions(Registry& registry);
void define_indexing(Registry& registry);
void define_reductions(Registry& registry);
void define_shaping(Registry& registry);

/// The list of that name, which must have `length` entries. An empty one stands for so many of `otherwise`.
Dims list_of(const Call& call, std::string_view name, int length, std::optional<int64_t> otherwise = {});
/// The list of that name, whose entries must be different dims of a tensor of this rank.
Dims dims_of(const Call& call, std::string_view name, int rank);
/// The dims under `rank` that are in neither list.
Dims other_dims(int rank, const Dims& first, const Dims& second = {});

/// StableHLO's padding along one dim. `low` and `high` may be negative.
Value padded(Value x, int dim, int64_t low, int64_t high, int64_t interior, Value fill);

/// A region that is one associative op.
struct Combiner {
  /// "add", "multiply", "maximum" or "minimum"; for bools also "and" and "or".
  Combiner(const std::string& name, DType dtype);

  Value identity() const;
  /// With `start`, unless that is the identity.
  Value joined(Value start, Value x) const;

  Reduction reduction;
  DType dtype;
};

}  // namespace dtplan::stablehlo
