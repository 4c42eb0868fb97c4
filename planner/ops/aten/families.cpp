#include "planner/ops/aten/families.h"

namespace dtplan::aten {

void define_all(Registry& registry) {
  define_activations(registry);
  define_attention(registry);
  define_contractions(registry);
  define_factories(registry);
  define_indexing(registry);
  define_joins(registry);
  define_normalizations(registry);
  define_pointwise(registry);
  define_random(registry);
  define_reductions(registry);
  define_views(registry);
}

}  // namespace dtplan::aten
