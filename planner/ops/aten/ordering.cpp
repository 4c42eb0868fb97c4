#include "planner/ops/aten/reduction_arguments.h"

namespace dtplan::aten {
namespace {

Results extreme_with_index(const Call& c, Reduction::Kind kind) {
  const Dims dims = reduced_dims(c);
  require(reduced_count(c["self"], dims) > 0, "an empty dim has no greatest or least element");
  const auto [value, index] = first_extreme(c["self"], kind, dims);
  return c.flag("keepdim") ? Results{value, index} : Results{squeeze(value, dims), squeeze(index, dims)};
}

/// Runs `pick` along the last dim, and puts that dim of its two results back in its place.
template <class Pick>
Results along_last(const Call& c, Pick&& pick) {
  const Value x = c["self"];
  const int64_t dim = c.integer_or("dim", -1);
  Results results = pick(move_dim(with_rank(x, 1), dim, -1));
  for (Value& result : results.values) {
    result = move_dim(result, -1, dim);
    if (x.rank() == 0 || (c.has("keepdim") && !c.flag("keepdim"))) result = squeeze(result, {dim});
  }
  return results;
}

Results at(Value x, Value index) { return {pick_along(x, -1, index), index}; }

/// A two-level top-k: within each block, then over those candidates, so a sharded dim sends only them.
Results top(Value x, int64_t k, bool largest) {
  const int64_t size = x.size(-1);
  require(k >= 0 && k <= size, "k is {}, but the dim has {} elements", k, size);
  const int64_t blocks = block_count(size, std::max<int64_t>(2 * k, 2));
  if (blocks == 1 || k == 0) return at(x, slice(argsort(x, -1, largest), -1, 0, k));
  const Value rows = unflatten(x, -1, {blocks, size / blocks});
  const Value local = slice(argsort(rows, -1, largest), -1, 0, k);
  const auto pooled = [&](Value per_block) {
    Shape shape = x.shape();
    shape.back() = blocks * k;
    return reshape(from_all_shards(per_block, -2), shape);
  };
  const Value finalists = pooled(pick_along(rows, -1, local));
  const Value winners = slice(argsort(finalists, -1, largest), -1, 0, k);
  return {pick_along(finalists, -1, winners),
          pick_along(pooled(local + iota_along(rows.shape(), -2) * (size / blocks)), -1, winners)};
}

Results median(Value x, bool skips_nan) {
  require(x.size(-1) > 0, "an empty dim has no median");
  const Value numbers = sum(cast(~is_nan(x), DType::int64), {-1}, KeepDims::yes);  // NaNs sort last.
  const Value middle = maximum(numbers - 1, 0) / 2;
  return at(x, pick_along(argsort(x, -1, false), -1,
                          skips_nan ? middle : where(numbers < x.size(-1), numbers, middle)));
}

Results mode(Value x) {
  const Value order = argsort(x, -1, false);
  const Value sorted = pick_along(x, -1, order);
  const Value position = iota_along(x.shape(), -1);
  const Value starts_run = ~equal(sorted, take_along(sorted, -1, maximum(iota(x.size(-1)) - 1, 0)));
  const Value run_so_far = position - scan(where(starts_run, position, 0), {Reduction::max}, -1);
  return at(x, pick_along(order, -1, first_extreme(run_so_far, Reduction::max, {-1}).second));
}

Value bucketize(const Call& c) {
  const Value x = unsqueeze(c["self"], -1);
  const Value above = c.flag("right") ? c["boundaries"] > x : c["boundaries"] >= x;
  return sum(cast(~above, c.flag("out_int32") ? DType::int32 : DType::int64), {-1});
}

void define_extremes(Registry& r, const std::string& name, Reduction::Kind kind) {
  const auto plain = [kind](const Call& c) {
    return reduce(c["self"], {kind}, reduced_dims(c), keep_dims(c));
  };
  r.define(name + "(Tensor self)", plain);
  r.define("a" + name + "(Tensor self, int[]? dim, bool keepdim=False)", plain);
  r.define(name + ".dim(Tensor self, int dim, bool keepdim=False)",
           [kind](const Call& c) { return extreme_with_index(c, kind); });
  r.define("arg" + name + "(Tensor self, int? dim, bool keepdim=False)",
           [kind](const Call& c) { return extreme_with_index(c, kind).values[1]; });
}

}  // namespace

void define_ordering(Registry& r) {
  define_extremes(r, "max", Reduction::max);
  define_extremes(r, "min", Reduction::min);
  const auto sorted = [](const Call& c) {
    return along_last(c, [&](Value x) { return at(x, argsort(x, -1, c.flag("descending"))); });
  };
  r.define("sort.default|stable(Tensor self, bool? stable, int dim=-1, bool descending=False)", sorted);
  r.define("argsort.default|stable(Tensor self, bool? stable, int dim=-1, bool descending=False)",
           [sorted](const Call& c) { return sorted(c).values[1]; });
  r.define("topk(Tensor self, int k, int dim=-1, bool largest=True, bool sorted=True)", [](const Call& c) {
    return along_last(c, [&](Value x) { return top(x, c.integer("k"), c.flag("largest")); });
  });
  r.define("kthvalue(Tensor self, int k, int dim=-1, bool keepdim=False)", [](const Call& c) {
    require(c.integer("k") >= 1, "k counts from 1, but it is {}", c.integer("k"));
    return along_last(c, [&](Value x) {
      return at(x, unsqueeze(select(argsort(x, -1, false), -1, c.integer("k") - 1), -1));
    });
  });
  r.define("mode(Tensor self, int dim=-1, bool keepdim=False)",
           [](const Call& c) { return along_last(c, mode); });
  for (const bool skips_nan : {false, true}) {
    const std::string name = skips_nan ? "nanmedian" : "median";
    r.define(name + "(Tensor self)", [skips_nan](const Call& c) {
      if (c["self"].elements() == 0)
        return full({}, std::numeric_limits<double>::quiet_NaN(), c["self"].dtype());
      return reshape(median(reshape(c["self"], {-1}), skips_nan).values[0], {});
    });
    r.define(name + ".dim(Tensor self, int dim, bool keepdim=False)", [skips_nan](const Call& c) {
      return along_last(c, [&](Value x) { return median(x, skips_nan); });
    });
  }
  r.define("bucketize.Tensor(Tensor self, Tensor boundaries, bool out_int32=False, bool right=False)",
           bucketize);
  r.define(
      "isin.Tensor_Tensor|Tensor_Scalar(Tensor elements, Tensor test_elements, bool assume_unique=False, "
      "bool invert=False)",
      [](const Call& c) {
        const Value found = amax(
            equal(unsqueeze(c["elements"], -1), reshape(c["test_elements"], {c["test_elements"].elements()})),
            {-1});
        return c.flag("invert") ? ~found : found;
      });
}

}  // namespace dtplan::aten
