#include "planner/ops/aten/families.h"

namespace dtplan::aten {

void define_all(Registry& registry) {
  define_activations(registry);
  define_attention(registry);
  define_contractions(registry);
  define_convolution(registry);
  define_diagonals(registry);
  define_factories(registry);
  define_functions(registry);
  define_grid_sampling(registry);
  define_indexing(registry);
  define_joins(registry);
  define_linalg(registry);
  define_losses(registry);
  define_normalizations(registry);
  define_optimizers(registry);
  define_ordering(registry);
  define_pointwise(registry);
  define_pooling(registry);
  define_queries(registry);
  define_random(registry);
  define_reductions(registry);
  define_scans(registry);
  define_upsampling(registry);
  define_varlen_attention(registry);
  define_views(registry);
}

Value absent(DType dtype) { return full({0}, 0, dtype); }

Results masked(const Call& call, std::vector<Value> results) {
  const std::vector<int64_t> mask = call.integers("output_mask");
  require(mask.size() == results.size(), "output_mask must have {} entries", results.size());
  for (size_t index = 0; index < mask.size(); ++index)
    results[index] = mask[index] != 0 ? results[index] : absent(results[index].dtype());
  return results;
}

Results aliasing(Value view) {
  Results results = view;
  results.aliases_input = true;
  return results;
}

}  // namespace dtplan::aten
