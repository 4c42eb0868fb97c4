#pragma once

#include "planner/ops/einsum.h"
#include "planner/ops/elementwise.h"
#include "planner/ops/reducing.h"
#include "planner/ops/registry.h"

/// PyTorch's operators, one file a family.
namespace dtplan::aten {

void define_all(Registry& registry);

void define_activations(Registry& registry);
void define_attention(Registry& registry);
void define_contractions(Registry& registry);
void define_factories(Registry& registry);
void define_indexing(Registry& registry);
void define_joins(Registry& registry);
void define_normalizations(Registry& registry);
void define_pointwise(Registry& registry);
void define_random(Registry& registry);
void define_reductions(Registry& registry);
void define_views(Registry& registry);

}  // namespace dtplan::aten
