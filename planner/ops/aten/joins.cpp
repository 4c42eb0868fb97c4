#include <algorithm>
#include <limits>

#include "planner/ops/aten/families.h"
#include "planner/ops/aten/windows.h"

namespace dtplan::aten {
namespace {

/// The whole dim `times` over, or else each element of it that many times in a row.
Value repeated(Value x, int dim, int64_t times, bool interleaves) {
  if (times == 1) return x;
  const int added = interleaves ? dim + 1 : dim;
  Shape spread = unsqueeze(x, added).shape();
  spread[added] = times;
  Shape shape = x.shape();
  shape[dim] = checked_mul(shape[dim], times);
  return reshape(broadcast_to(unsqueeze(x, added), spread), shape);
}

Value cat(const Call& c) {
  const std::vector<Value> given = c.values("tensors");
  std::vector<Value> parts = given;
  // PyTorch lets a tensor of shape [0] stand among tensors of any shape.
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  if (parts.empty()) return concat(given, 0);
  return cast(concat(parts, c.integer("dim")), result_type(given));
}

Value stack(const Call& c) {
  std::vector<Value> parts = c.values("tensors");
  for (Value& part : parts) part = unsqueeze(part, c.integer("dim"));
  return concat(parts, c.integer("dim"));
}

Value padded(const Call& c, std::string_view mode, std::string_view amounts_name) {
  Value x = c["self"];
  const std::vector<int64_t> amounts = c.integers(amounts_name);
  require(amounts.size() % 2 == 0 && count(amounts) <= 2 * x.rank(),
          "pad {} must hold pairs, for at most {} dims", to_string(amounts), x.rank());
  require(mode == "constant" || mode == "reflect" || mode == "replicate" || mode == "circular",
          "'{}' is not a padding mode", mode);
  for (int at = 0; at < count(amounts); at += 2) {
    const int dim = -1 - at / 2;
    const int64_t size = x.size(dim);
    if (amounts[at] == 0 && amounts[at + 1] == 0) continue;
    if (mode == "constant") {
      x = pad(x, dim, amounts[at], amounts[at + 1], c.optional("value").value_or(0));
      continue;
    }
    Value source = iota(checked_add(size, checked_add(amounts[at], amounts[at + 1]))) - amounts[at];
    if (mode == "reflect") source = reflected(source, 0, size - 1);
    x = take_along(x, dim, mode == "circular" ? source % size : minimum(maximum(source, 0), size - 1));
  }
  return x.equation().as<prim::Input>() != nullptr ? copy(x) : x;
}

/// `base` with `source` in place of the call's slice of it.
Value with_slice_of(const Call& c, Value base, Value source) {
  const int64_t step = c.integer("step");
  const int dim = wrap_dim(c.integer("dim"), base.rank());
  const int64_t start = slice(base, dim, 0, c.integer_or("start", 0)).size(dim);
  const Shape target =
      slice(base, dim, start, c.integer_or("end", std::numeric_limits<int64_t>::max()), step).shape();
  require(source.shape() == target, "src has shape {}, but the slice has {}", to_string(source.shape()),
          to_string(target));
  return with_slice(base, dim, start, step, cast(source, base.dtype()));
}

/// A choice by global position, so that the selected dim may be sharded too.
Value with_selected(const Call& c, Value base, Value source) {
  const int64_t dim = c.integer("dim");
  const int64_t index = c.integer("index");
  const Value part = broadcast_to(cast(source, base.dtype()), select(base, dim, index).shape());
  return where(equal(iota_along(base.shape(), dim), index < 0 ? index + base.size(dim) : index),
               unsqueeze(part, dim), base);
}

Value zeros_for_gradient(const Call& c) {
  return full(c.integers("input_sizes"), 0, c["grad_output"].dtype());
}

Value repeat(Value x, const Shape& times) {
  require(count(times) >= x.rank(), "shape {} needs at least {} repeats", to_string(x.shape()), x.rank());
  x = with_rank(x, count(times));
  for (int dim = 0; dim < count(times); ++dim) x = repeated(x, dim, times[dim], false);
  return copy(x);
}

Value roll(const Call& c) {
  const Shape shifts = c.integers("shifts");
  const bool is_flat = c.integers("dims").empty();
  const Dims dims = is_flat ? Dims{0} : c.integers("dims");
  require(shifts.size() == dims.size(), "shifts and dims must have as many entries");
  Value x = is_flat ? reshape(c["self"], {c["self"].elements()}) : c["self"];
  for (size_t at = 0; at < dims.size() && x.elements() > 0; ++at) {
    const int64_t size = x.size(dims[at]);
    const int64_t cut = size - (shifts[at] % size + size) % size;
    x = concat({slice(x, dims[at], cut, size), slice(x, dims[at], 0, cut)}, dims[at]);
  }
  return copy(reshape(x, c["self"].shape()));
}

Value pixel_shuffle(const Call& c) {
  const int64_t factor = c.integer("upscale_factor");
  Shape shape = c["self"].shape();
  require(shape.size() >= 3 && factor > 0 && factor < INT32_MAX, "shape {} has no channels to shuffle by {}",
          to_string(shape), factor);
  const Value blocks = unflatten(c["self"], -3, {shape.end()[-3] / (factor * factor), factor, factor});
  shape.end()[-3] = blocks.size(-5);
  shape.end()[-2] *= factor;
  shape.back() *= factor;
  return copy(reshape(move_dim(move_dim(blocks, -3, -1), -4, -3), shape));
}

Results meshgrid(const Call& c) {
  std::vector<Value> axes = c.values("tensors");
  const bool swaps = c.has("indexing") && c.text("indexing") == "xy" && axes.size() > 1;
  Shape shape;
  for (const Value& axis : axes) shape.push_back(axis.elements());
  for (int dim = 0; dim < count(axes); ++dim) {
    axes[dim] = broadcast_to(reshape(axes[dim], iota_along(shape, dim).shape()), shape);
    if (swaps) axes[dim] = transpose(axes[dim], 0, 1);
  }
  return axes;
}

Value diff(const Call& c) {
  const int64_t dim = c.integer("dim");
  const int64_t order = c.integer("n");
  require(order >= 0 && order <= 1024, "n must be from 0 to 1024, not {}", order);
  if (order == 0) return copy(c["self"]);
  std::vector<Value> parts;
  for (const char* name : {"prepend", "self", "append"}) {
    if (c.has(name)) parts.push_back(c[name]);
  }
  Value x = concat(parts, dim);
  for (int64_t round = 0; round < order; ++round) {
    const Value later = slice(x, dim, 1, x.size(dim));
    const Value earlier = slice(x, dim, 0, -1);
    x = x.dtype() == DType::boolean ? ~equal(later, earlier) : later - earlier;
  }
  return x;
}

}  // namespace

void define_joins(Registry& registry) {
  registry.define("cat(Tensor[] tensors, int dim=0)", {OpKind::cat}, cat);
  registry.define("stack(Tensor[] tensors, int dim=0)", {OpKind::stack}, stack);
  registry.define("constant_pad_nd(Tensor self, int[] pad, Scalar value=0)",
                  [](const Call& c) { return padded(c, "constant", "pad"); });
  registry.define("concat(Tensor[] tensors, int dim=0)", {OpKind::cat}, cat);
  registry.define("pad(Tensor self, int[] pad, str mode='constant', float? value)",
                  [](const Call& c) { return padded(c, c.text("mode"), "pad"); });
  for (int dims = 1; dims <= 3; ++dims) {
    registry.define(fmt::format("reflection_pad{}d(Tensor self, int[] padding)", dims),
                    [](const Call& c) { return padded(c, "reflect", "padding"); });
    registry.define(fmt::format("replication_pad{}d(Tensor self, int[] padding)", dims),
                    [](const Call& c) { return padded(c, "replicate", "padding"); });
  }
  registry.define(
      "slice_backward(Tensor grad_output, int[] input_sizes, int dim, int start, int end, int step)",
      [](const Call& c) { return with_slice_of(c, zeros_for_gradient(c), c["grad_output"]); });
  registry.define("select_scatter(Tensor self, Tensor src, int dim, int index)",
                  [](const Call& c) { return with_selected(c, c["self"], c["src"]); });
  registry.define("select_backward(Tensor grad_output, int[] input_sizes, int dim, int index)",
                  [](const Call& c) { return with_selected(c, zeros_for_gradient(c), c["grad_output"]); });
  registry.define("repeat(Tensor self, int[] repeats)",
                  [](const Call& c) { return repeat(c["self"], c.integers("repeats")); });
  registry.define("tile(Tensor self, int[] dims)", [](const Call& c) {
    Shape times = c.integers("dims");
    times.insert(times.begin(), std::max(0, c["self"].rank() - count(times)), 1);
    return repeat(c["self"], times);
  });
  registry.define(
      "repeat_interleave.self_int(Tensor self, int repeats, int? dim, int? output_size)", [](const Call& c) {
        const Value x = c.has("dim") ? with_rank(c["self"], 1) : reshape(c["self"], {c["self"].elements()});
        return copy(repeated(x, wrap_dim(c.integer_or("dim", 0), x.rank()), c.integer("repeats"), true));
      });
  registry.define("flip(Tensor self, int[] dims)", [](const Call& c) {
    Value x = c["self"];
    for (const int dim : wrap_dims(c.integers("dims"), x.rank())) x = flip(x, dim);
    return copy(x);
  });
  registry.define("roll(Tensor self, int[] shifts, int[] dims=[])", roll);
  registry.define("pixel_shuffle(Tensor self, int upscale_factor)", pixel_shuffle);
  registry.define("meshgrid.default|indexing(Tensor[] tensors, str? indexing)", meshgrid);
  registry.define("slice_scatter(Tensor self, Tensor src, int dim=0, int? start, int? end, int step=1)",
                  [](const Call& c) { return with_slice_of(c, c["self"], c["src"]); });
  registry.define("diff(Tensor self, int n=1, int dim=-1, Tensor? prepend, Tensor? append)", diff);
}

}  // namespace dtplan::aten
