#include "planner/ops/aten/families.h"

/// Operators that give Python a number or a bool. Here the answer is a scalar tensor, the same on every rank.
namespace dtplan::aten {

void define_queries(Registry& r) {
  const auto item = [](const Call& c) { return copy(reshape(c["self"], {})); };
  r.define("_local_scalar_dense(Tensor self)", item);
  r.define("item(Tensor self)", item);
  r.define("equal(Tensor self, Tensor other)", [](const Call& c) {
    if (c["self"].shape() != c["other"].shape()) return cast(false, DType::boolean);
    return amin(equal(c["self"], c["other"]), all_dims(c["self"].rank()));
  });
  r.define("is_same_size(Tensor self, Tensor other)",
           [](const Call& c) { return cast(c["self"].shape() == c["other"].shape(), DType::boolean); });
}

}  // namespace dtplan::aten
