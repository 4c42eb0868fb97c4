#include "planner/ops/aten/families.h"
#include "planner/ops/autograd/derivation.h"
#include "planner/ops/exchanges/families.h"
#include "planner/ops/stablehlo/families.h"

namespace dtplan {

const std::shared_ptr<const Registry>& Registry::built_in() {
  static const std::shared_ptr<const Registry> registry = [] {
    auto all = std::make_shared<Registry>();
    aten::define_all(*all);
    define_exchanges(*all);
    stablehlo::define_all(*all);
    define_derivatives(*all);
    return all;
  }();
  return registry;
}

}  // namespace dtplan
