#include "planner/ops/aten/reduction_arguments.h"

namespace dtplan::aten {
namespace {

Value combined(Value a, Value b, Reduction::Kind kind) {
  if (kind == Reduction::sum) return a + b;
  if (kind == Reduction::product) return a * b;
  return kind == Reduction::max ? maximum(a, b) : minimum(a, b);
}

/// A two-level scan: within blocks, then across the blocks' totals, so a sharded dim exchanges only those.
Value scan_by_blocks(Value x, Reduction::Kind kind, int64_t dim) {
  const int64_t blocks = block_count(x.size(dim), 2);
  if (blocks == 1) return scan(x, {kind}, dim);
  const int outer = wrap_dim(dim, x.rank());
  const Value within = scan(unflatten(widen(x), outer, {blocks, x.size(dim) / blocks}), {kind}, outer + 1);
  const Value totals = scan(from_all_shards(slice(within, outer + 1, -1, x.size(dim)), outer), {kind}, outer);
  const Value carried = combined(take_along(totals, outer, maximum(iota(blocks) - 1, 0)), within, kind);
  return cast(reshape(where(iota_along(within.shape(), outer) > 0, carried, within), x.shape()), x.dtype());
}

Results running_extreme(const Call& c, Reduction::Kind kind) {
  const Value x = c["self"];
  const int64_t dim = c.integer("dim");
  const Value best = scan_by_blocks(x, kind, dim);
  return {best, scan_by_blocks(where(equal(x, best) | is_nan(x), iota_along(x.shape(), dim), 0),
                               Reduction::max, dim)};
}

/// A Hillis-Steele scan, in log2(n) rounds. Each round is shifted by its own maximum, and so cannot
/// underflow.
Value log_cumsum_exp(const Call& c) {
  const int64_t dim = c.integer("dim");
  Value x = copy(widen(c["self"]));
  for (int64_t distance = 1; distance < x.size(dim); distance *= 2) {
    x = squeeze(
        logsumexp(concat({unsqueeze(x, 0), unsqueeze(pad(x, dim, distance, -distance, -kInfinity), 0)}, 0),
                  {0}),
        {0});
  }
  return cast(x, c["self"].dtype());
}

}  // namespace

void define_scans(Registry& r) {
  r.define("cumsum(Tensor self, int dim, ScalarType? dtype)",
           [](const Call& c) { return scan_by_blocks(accumulated(c), Reduction::sum, c.integer("dim")); });
  r.define("cumprod(Tensor self, int dim, ScalarType? dtype)", [](const Call& c) {
    return scan_by_blocks(accumulated(c), Reduction::product, c.integer("dim"));
  });
  r.define("cummax(Tensor self, int dim)", [](const Call& c) { return running_extreme(c, Reduction::max); });
  r.define("cummin(Tensor self, int dim)", [](const Call& c) { return running_extreme(c, Reduction::min); });
  r.define("logcumsumexp(Tensor self, int dim)", log_cumsum_exp);
}

}  // namespace dtplan::aten
