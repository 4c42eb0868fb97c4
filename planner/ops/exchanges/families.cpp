#include "planner/ops/exchanges/families.h"

namespace dtplan {

void define_exchanges(Registry& registry) {
  define_experts(registry);
  define_symmetric(registry);
  define_variable_exchanges(registry);
  // The graph's reader pins the result.
  registry.define("dtplan::redistribute(Tensor self, str[] placement)", {OpKind::redistribute},
                  [](const Call& c) { return copy(c["self"]); });
}

int64_t team_size(Value x) {
  require(x.rank() >= 1 && x.size(0) >= 1,
          "shape {} needs a first dim, with an entry for each member of the team", to_string(x.shape()));
  return x.size(0);
}

Value checked_below(Value index, int64_t size) { return take_along(iota(size), 0, index); }

}  // namespace dtplan
