#include <limits>
#include <numeric>

#include "planner/base/limits.h"
#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

Value expand(Value x, Shape sizes) {
  const int added = count(sizes) - x.rank();
  require(added >= 0, "shape {} cannot expand to the fewer dims of {}", to_string(x.shape()),
          to_string(sizes));
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (sizes[added + dim] == -1) sizes[added + dim] = x.size(dim);
  }
  return broadcast_to(x, sizes);
}

Value flatten(const Call& c) {
  const Value x = c["self"];
  if (x.rank() == 0) return unsqueeze(x, 0);
  const int first = wrap_dim(c.integer("start_dim"), x.rank());
  const int last = wrap_dim(c.integer("end_dim"), x.rank());
  require(first <= last, "start_dim {} comes after end_dim {}", first, last);
  Shape shape = x.shape();
  for (int dim = first + 1; dim <= last; ++dim) shape[first] *= shape[dim];
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return reshape(x, shape);
}

std::vector<Value> split_into(Value x, int64_t dim, const std::vector<int64_t>& sizes) {
  std::vector<Value> parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    require(size >= 0, "a part cannot have size {}", size);
    parts.push_back(slice(x, dim, start, checked_add(start, size)));
    start += size;
  }
  require(start == x.size(dim), "sizes {} do not add up to the dim's {}", to_string(sizes), x.size(dim));
  return parts;
}

std::vector<Value> split_evenly(Value x, int64_t dim, int64_t part_size) {
  const int64_t size = x.size(dim);
  if (size == 0) return {x};
  require(part_size > 0 && size / part_size < limits::kOpResults,
          "a dim of {} cannot be split into parts of {}", size, part_size);
  std::vector<int64_t> sizes(size / part_size, part_size);
  if (size % part_size != 0) sizes.push_back(size % part_size);
  return split_into(x, dim, sizes);
}

void define_reshapes(Registry& r) {
  const auto same = [](const Call& c) { return c["self"]; };
  const auto viewed = [](const Call& c) { return reshape(c["self"], c.integers("size")); };
  r.define("alias(Tensor self)", same);
  r.define("detach(Tensor self)", same);
  r.define("contiguous(Tensor self)", same);
  r.define("view(Tensor self, int[] size)", viewed);
  r.define("_unsafe_view(Tensor self, int[] size)", viewed);
  r.define("reshape(Tensor self, int[] shape)",
           [](const Call& c) { return reshape(c["self"], c.integers("shape")); });
  r.define("flatten.using_ints(Tensor self, int start_dim=0, int end_dim=-1)", flatten);
  r.define("unsqueeze(Tensor self, int dim)",
           [](const Call& c) { return unsqueeze(c["self"], c.integer("dim")); });
  r.define("squeeze.default|dim|dims(Tensor self, int[]? dim)", [](const Call& c) {
    return squeeze(c["self"], c.has("dim") ? c.integers("dim") : all_dims(c["self"].rank()));
  });
  r.define("expand(Tensor self, int[] size)",
           [](const Call& c) { return expand(c["self"], c.integers("size")); });
  r.define("permute(Tensor self, int[] dims)",
           [](const Call& c) { return permute(c["self"], c.integers("dims")); });
  r.define("transpose.int(Tensor self, int dim0, int dim1)",
           [](const Call& c) { return transpose(c["self"], c.integer("dim0"), c.integer("dim1")); });
  r.define("t(Tensor self)", [](const Call& c) {
    require(c["self"].rank() <= 2, "t() takes at most 2 dims, not shape {}", to_string(c["self"].shape()));
    return transpose(c["self"], 0, -1);
  });
}

void define_slices(Registry& r) {
  r.define("slice.Tensor(Tensor self, int dim=0, int? start, int? end, int step=1)", [](const Call& c) {
    return slice(c["self"], c.integer("dim"), c.integer_or("start", 0),
                 c.integer_or("end", std::numeric_limits<int64_t>::max()), c.integer("step"));
  });
  r.define("select.int(Tensor self, int dim, int index)",
           [](const Call& c) { return select(c["self"], c.integer("dim"), c.integer("index")); });
  r.define("split.Tensor(Tensor self, int split_size, int dim=0)",
           [](const Call& c) { return split_evenly(c["self"], c.integer("dim"), c.integer("split_size")); });
  r.define("split_with_sizes(Tensor self, int[] split_sizes, int dim=0)",
           [](const Call& c) { return split_into(c["self"], c.integer("dim"), c.integers("split_sizes")); });
  r.define("chunk(Tensor self, int chunks, int dim=0)", [](const Call& c) {
    const int64_t chunks = c.integer("chunks");
    require(chunks > 0 && chunks < limits::kOpResults, "a tensor cannot be cut into {} chunks", chunks);
    const int64_t size = c["self"].size(c.integer("dim"));
    if (size == 0) return std::vector<Value>(chunks, c["self"]);
    return split_evenly(c["self"], c.integer("dim"), ceil_div(size, chunks));
  });
}

}  // namespace

void define_views(Registry& registry) {
  define_reshapes(registry);
  define_slices(registry);
}

}  // namespace dtplan::aten
