#include <algorithm>
#include <limits>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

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

Value constant_pad(const Call& c) {
  Value x = c["self"];
  const std::vector<int64_t> amounts = c.integers("pad");
  require(amounts.size() % 2 == 0 && count(amounts) <= 2 * x.rank(),
          "pad {} must hold pairs, for at most {} dims", to_string(amounts), x.rank());
  if (amounts.empty()) return copy(x);
  for (int at = 0; at < count(amounts); at += 2)
    x = pad(x, -1 - at / 2, amounts[at], amounts[at + 1], c["value"]);
  return x;
}

Value slice_scatter(const Call& c) {
  const Value base = c["self"];
  const int64_t step = c.integer("step");
  const int dim = wrap_dim(c.integer("dim"), base.rank());
  const int64_t start = slice(base, dim, 0, c.integer_or("start", 0)).size(dim);
  const Shape target =
      slice(base, dim, start, c.integer_or("end", std::numeric_limits<int64_t>::max()), step).shape();
  const Value source = cast(c["src"], base.dtype());
  require(source.shape() == target, "src has shape {}, but the slice has {}", to_string(source.shape()),
          to_string(target));
  if (step > 1)
    return scatter(base, addressing_along(base.rank(), dim), {iota_along(target, dim) * step + start},
                   source);
  return concat({slice(base, dim, 0, start), source, slice(base, dim, start + target[dim], base.size(dim))},
                dim);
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
  registry.define("cat(Tensor[] tensors, int dim=0)", cat);
  registry.define("stack(Tensor[] tensors, int dim=0)", stack);
  registry.define("constant_pad_nd(Tensor self, int[] pad, Scalar value=0)", constant_pad);
  registry.define("slice_scatter(Tensor self, Tensor src, int dim=0, int? start, int? end, int step=1)",
                  slice_scatter);
  registry.define("diff(Tensor self, int n=1, int dim=-1, Tensor? prepend, Tensor? append)", diff);
}

}  // namespace dtplan::aten
