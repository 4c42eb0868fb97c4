#include "runtime/host/scatter.h"

#include <algorithm>

#include "runtime/host/combining.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime {
namespace {

/// Part `turn` of `parts` that reduce to `value`. The factors are powers of two, so that nothing is rounded.
double part_of(double value, int turn, int parts, const Reduction& reduction, DType dtype) {
  const bool can_grow = std::abs(value) < (dtype == DType::float16 ? 1e3 : 1e30) && !is_float8(dtype);
  const double step = value == 0 ? 1 : value;
  switch (reduction.kind) {
    case Reduction::sum: {
      const int last = std::min(parts - 1, 4);
      if (!can_grow || turn > last) return turn == 0 ? value : 0;
      return turn == 0 ? value + step : -std::ldexp(step, turn == last ? 1 - turn : -turn);
    }
    case Reduction::avg:
      return !can_grow || turn > 1 ? value : value + (turn == 0 ? 3 : -3) * step;
    case Reduction::max:
      return turn == 0 || !can_grow ? value : value - turn * (std::abs(value) + 1);
    case Reduction::min:
      return turn == 0 || !can_grow ? value : value + turn * (std::abs(value) + 1);
    case Reduction::product:
      if (turn == 0) return can_grow ? -2 * value : value;
      return turn == 1 && can_grow ? -0.5 : 1;
    default:
      return value * std::pow(2.0 * (turn + 1) / parts / (parts + 1), 1 / reduction.order);
  }
}

int64_t part_of(int64_t value, int turn, int parts, const Reduction& reduction, DType dtype) {
  const int64_t neutral = Combiner<int64_t>(reduction, dtype).identity();
  if (dtype == DType::boolean) return turn == 0 ? value : neutral;
  switch (reduction.kind) {
    case Reduction::sum:
      return turn == 0 ? kernels::add(value, int64_t{parts} * (parts - 1) / 2) : -turn;
    case Reduction::max:
      return value < neutral + turn ? value : value - turn;
    case Reduction::min:
      return value > neutral - turn ? value : value + turn;
    default:
      if (turn == 0) return kernels::negate(value);
      return turn == 1 ? -1 : 1;
  }
}

/// The shard of the group that starts at `rank`, reduced over the partial axes from `axis` on.
Array reduced_shard(const std::vector<Array>& shards, const Placement& placement, const Mesh& mesh, int rank,
                    int axis) {
  while (axis < count(placement) && !placement[axis].is_partial()) ++axis;
  if (axis == count(placement)) return shards[rank];
  std::vector<Array> parts;
  for (const int member : mesh.group(rank, axis_bit(axis)))
    parts.push_back(reduced_shard(shards, placement, mesh, member, axis + 1));
  return combine(parts, placement[axis].reduction);
}

}  // namespace

Array scatter_shard(const Array& whole, const Placement& placement, const Mesh& mesh, int rank) {
  if (!takes_part(placement, mesh, rank)) return {};
  const Selection selection = global_selection({whole.shape(), placement, mesh, rank});
  Array shard = take(whole, selection);
  for (int axis = 0; axis < count(placement); ++axis) {
    if (!placement[axis].is_partial()) continue;
    const Indices positions = flat_offsets(selection, strides_of(whole.shape()));
    shard = with_number_type(shard.type.dtype, [&]<class Number>(Number) {
      std::vector<Number> numbers = numbers_of<Number>(shard);
      const int parts = mesh.size(axis);
      for (size_t i = 0; i < numbers.size(); ++i) {
        const int turn =
            static_cast<int>((mix(axis, positions[i]) % parts + mesh.coordinate(rank, axis)) % parts);
        numbers[i] = part_of(numbers[i], turn, parts, placement[axis].reduction, shard.type.dtype);
      }
      return array_of(shard.type, numbers);
    });
  }
  return shard;
}

std::vector<Array> assemble(const std::vector<Array>& shards, const Shape& shape, const Placement& placement,
                            const Mesh& mesh) {
  std::vector<Array> replicas;
  for (const int first : mesh.group(0, axes_of_kind(placement, AxisPlacement::replicate) |
                                           axes_of_kind(placement, AxisPlacement::single))) {
    if (!takes_part(placement, mesh, first)) continue;
    const Array& whole = replicas.emplace_back(Array::allocate({shape, shards[first].type.dtype}));
    for (const int rank : mesh.group(first, axes_of_kind(placement, AxisPlacement::shard))) {
      put(whole, global_selection({shape, placement, mesh, rank}),
          reduced_shard(shards, placement, mesh, rank, 0));
    }
  }
  return replicas;
}

}  // namespace dtplan::runtime
