#pragma once

#include "planner/ops/registry/registry.h"
#include "planner/ops/tracing/einsum.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

/// PyTorch's operators, one file a family.
namespace dtplan::aten {

void define_all(Registry& registry);

void define_activations(Registry& registry);
void define_attention(Registry& registry);
void define_contractions(Registry& registry);
void define_convolution(Registry& registry);
void define_diagonals(Registry& registry);
void define_factories(Registry& registry);
void define_functions(Registry& registry);
void define_grid_sampling(Registry& registry);
void define_indexing(Registry& registry);
void define_joins(Registry& registry);
void define_linalg(Registry& registry);
void define_losses(Registry& registry);
void define_normalizations(Registry& registry);
void define_optimizers(Registry& registry);
void define_ordering(Registry& registry);
void define_pointwise(Registry& registry);
void define_pooling(Registry& registry);
void define_queries(Registry& registry);
void define_random(Registry& registry);
void define_reductions(Registry& registry);
void define_scans(Registry& registry);
void define_upsampling(Registry& registry);
void define_varlen_attention(Registry& registry);
void define_views(Registry& registry);

/// What stands for a result that was not asked for.
Value absent(DType dtype);
/// The results, with those absent that the call's `output_mask` turns off.
Results masked(const Call& call, std::vector<Value> results);
/// A result that PyTorch gives as a view, though its body looks elements up.
Results aliasing(Value view);

}  // namespace dtplan::aten
