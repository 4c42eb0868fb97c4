#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

Results dropout(Value x, double rate) {
  require(rate >= 0 && rate <= 1, "a dropout probability must be from 0 to 1, not {}", rate);
  const Value kept = uniform(x.shape()) >= rate;
  const Value scale = cast(kept, compute_type(x.dtype())) * (rate < 1 ? 1 / (1 - rate) : 0.0);
  return {cast(widen(x) * scale, x.dtype()), kept};
}

}  // namespace

void define_random(Registry& registry) {
  registry.define("native_dropout(Tensor input, float p, bool? train)", [](const Call& c) {
    return dropout(c["input"], c.has("train") && !c.flag("train") ? 0 : c.real("p"));
  });
  registry.define("dropout(Tensor input, float p, bool train)", [](const Call& c) {
    return c.flag("train") && c.real("p") != 0 ? dropout(c["input"], c.real("p")).values[0] : c["input"];
  });
}

}  // namespace dtplan::aten
