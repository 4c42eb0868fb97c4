#include <algorithm>
#include <limits>

#include "planner/base/limits.h"
#include "planner/ops/aten/families.h"
#include "planner/ops/tracing/gradient.h"
#include "planner/ops/tracing/strided.h"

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
  require(part_size > 0, "a dim of {} cannot be split into parts of {}", size, part_size);
  require((size - 1) / part_size < limits::kOpResults,
          "a dim of {} has more than {} parts of {}, the limit; split it in two steps", size,
          limits::kOpResults, part_size);
  std::vector<int64_t> sizes(size / part_size, part_size);
  if (size % part_size != 0) sizes.push_back(size % part_size);
  return split_into(x, dim, sizes);
}

/// The input counts as contiguous, which point_at_storage() sees to. A plain view keeps its shardings;
/// anything else looks elements up.
Results as_strided(const Call& c) {
  const Shape sizes = c.integers("size");
  const Strided layout{c.integers("stride"), c.integer_or("storage_offset", 0)};
  const auto& [strides, offset] = layout;
  check_shape(sizes);
  const int64_t last = last_position(sizes, layout);
  const int64_t elements = element_count(sizes);
  require(elements == 0 || last < c["self"].elements(), "it reaches past the {} elements of its input",
          c["self"].elements());
  const Dims by_stride = storage_order(strides);
  Shape dense;
  for (const int64_t dim : by_stride) dense.push_back(sizes[dim]);
  const Value flat = reshape(c["self"], {c["self"].elements()});
  if (is_dense(sizes, strides)) {
    const Value block = elements == flat.elements() ? c["self"] : slice(flat, 0, offset, offset + elements);
    return permute(reshape(block, dense), inverse_order({by_stride.begin(), by_stride.end()}));
  }
  Value position = offset;
  for (int dim = 0; dim < count(sizes); ++dim) position = position + iota_along(sizes, dim) * strides[dim];
  return aliasing(take_along(flat, 0, position));
}

Results unfold(const Call& c) {
  const Value x = with_rank(c["self"], 1);
  const int dim = wrap_dim(c.integer("dimension"), x.rank());
  const int64_t size = c.integer("size");
  require(c.integer("step") > 0 && size >= 0 && size <= x.size(dim), "windows of {} do not fit a dim of {}",
          size, x.size(dim));
  const Value positions =
      unsqueeze(iota((x.size(dim) - size) / c.integer("step") + 1), 1) * c["step"] + iota(size);
  return aliasing(move_dim(take_along(x, dim, positions), dim + 1, -1));
}

void define_reshapes(Registry& r) {
  const auto same = [](const Call& c) { return c["self"]; };
  const auto viewed = [](const Call& c) { return reshape(c["self"], c.integers("size")); };
  r.define("alias(Tensor self)", same);
  r.define("detach(Tensor self)", {OpKind::detach}, [](const Call& c) { return detached(c["self"]); });
  for (const char* name : {"_conj", "lift_fresh"}) r.define(fmt::format("{}(Tensor self)", name), same);
  for (const char* name : {"positive", "resolve_conj", "resolve_neg"})
    r.define(fmt::format("{}(Tensor self)", name), {.may_return_self = true}, same);
  r.define("view.dtype(Tensor self, ScalarType dtype)",
           [](const Call& c) { return aliasing(bitcast(c["self"], c.dtype_or(DType::float32))); });
  r.define("view_copy(Tensor self, int[] size)", [viewed](const Call& c) { return copy(viewed(c)); });
  r.define("view_as(Tensor self, Tensor other)",
           [](const Call& c) { return reshape(c["self"], c["other"].shape()); });
  r.define("reshape_as(Tensor self, Tensor other)",
           [](const Call& c) { return reshape(c["self"], c["other"].shape()); });
  r.define("unflatten.int(Tensor self, int dim, int[] sizes)",
           [](const Call& c) { return unflatten(c["self"], c.integer("dim"), c.integers("sizes")); });
  r.define("expand_as(Tensor self, Tensor other)", {OpKind::expand},
           [](const Call& c) { return broadcast_to(c["self"], c["other"].shape()); });
  r.define("expand_copy(Tensor self, int[] size)", {OpKind::expand},
           [](const Call& c) { return copy(expand(c["self"], c.integers("size"))); });
  r.define("broadcast_to(Tensor self, int[] size)",
           [](const Call& c) { return expand(c["self"], c.integers("size")); });
  r.define("movedim.int(Tensor self, int source, int destination)",
           [](const Call& c) { return move_dim(c["self"], c.integer("source"), c.integer("destination")); });
  r.define("swapaxes(Tensor self, int axis0, int axis1)",
           [](const Call& c) { return transpose(c["self"], c.integer("axis0"), c.integer("axis1")); });
  r.define("mT(Tensor self)", [](const Call& c) { return transpose(c["self"], -1, -2); });
  r.define("numpy_T(Tensor self)", [](const Call& c) {
    const Dims dims = all_dims(c["self"].rank());
    return permute(c["self"], {dims.rbegin(), dims.rend()});
  });
  r.define("as_strided(Tensor self, int[] size, int[] stride, int? storage_offset)", {OpKind::as_strided},
           as_strided);
  r.define("contiguous(Tensor self)", {.kind = OpKind::contiguous, .may_return_self = true}, same);
  r.define("view(Tensor self, int[] size)", viewed);
  r.define("_unsafe_view(Tensor self, int[] size)", viewed);
  r.define("reshape(Tensor self, int[] shape)",
           [](const Call& c) { return reshape(c["self"], c.integers("shape")); });
  r.define("flatten.using_ints(Tensor self, int start_dim=0, int end_dim=-1)", {.may_return_self = true},
           flatten);
  r.define("unsqueeze(Tensor self, int dim)",
           [](const Call& c) { return unsqueeze(c["self"], c.integer("dim")); });
  r.define("squeeze.default|dim|dims(Tensor self, int[]? dim)", [](const Call& c) {
    return squeeze(c["self"], c.has("dim") ? c.integers("dim") : all_dims(c["self"].rank()));
  });
  r.define("expand(Tensor self, int[] size)", {OpKind::expand},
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
  r.define("split.Tensor(Tensor self, int split_size, int dim=0)", {OpKind::split},
           [](const Call& c) { return split_evenly(c["self"], c.integer("dim"), c.integer("split_size")); });
  r.define("split_with_sizes(Tensor self, int[] split_sizes, int dim=0)", {OpKind::split},
           [](const Call& c) { return split_into(c["self"], c.integer("dim"), c.integers("split_sizes")); });
  r.define("split_with_sizes_copy(Tensor self, int[] split_sizes, int dim=0)", {OpKind::split},
           [](const Call& c) {
             std::vector<Value> parts = split_into(c["self"], c.integer("dim"), c.integers("split_sizes"));
             std::ranges::transform(parts, parts.begin(), copy);
             return parts;
           });
  r.define("narrow(Tensor self, int dim, int start, int length)", [](const Call& c) {
    const Value rest =
        slice(c["self"], c.integer("dim"), c.integer("start"), std::numeric_limits<int64_t>::max());
    require(c.integer("length") >= 0 && c.integer("length") <= rest.size(c.integer("dim")),
            "length {} reaches past the dim's end", c.integer("length"));
    return slice(rest, c.integer("dim"), 0, c.integer("length"));
  });
  r.define("unbind.int(Tensor self, int dim=0)", {OpKind::unbind}, [](const Call& c) {
    if (c["self"].size(c.integer("dim")) == 0) return std::vector<Value>{};
    std::vector<Value> parts = split_evenly(c["self"], c.integer("dim"), 1);
    for (Value& part : parts) part = squeeze(part, {c.integer("dim")});
    return parts;
  });
  r.define("unfold(Tensor self, int dimension, int size, int step)", unfold);
  r.define("chunk(Tensor self, int chunks, int dim=0)", {OpKind::split}, [](const Call& c) {
    const int64_t chunks = c.integer("chunks");
    const int64_t size = c["self"].size(c.integer("dim"));
    require(chunks > 0 && (size > 0 || chunks <= limits::kOpResults), "a tensor cannot be cut into {} chunks",
            chunks);
    if (size == 0) return std::vector<Value>(chunks, c["self"]);
    return split_evenly(c["self"], c.integer("dim"), (size - 1) / chunks + 1);
  });
}

}  // namespace

void define_views(Registry& registry) {
  define_reshapes(registry);
  define_slices(registry);
}

}  // namespace dtplan::aten
