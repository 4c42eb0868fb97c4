#include "planner/ops/exchanges/families.h"
#include "planner/ops/exchanges/routing.h"

namespace dtplan {
namespace {

enum class Form : uint8_t { flat, dispatch, combine };

/// For each of `rows` rows, how many of each member's chunks end at or before it.
Value chunk_of_row(Value ends, int64_t rows) {
  return sum(cast(unsqueeze(iota(rows), 1) >= unsqueeze(ends, 1), DType::int64), {2});
}

/// Reads [member][a][b] as [member][b][a].
Value swapped(Value table, int64_t a, int64_t b) {
  return reshape(transpose(unflatten(table, 1, {a, b}), 1, 2), table.shape());
}

/// Moves each member's chunks from `from` to `to`, which ascend, in a buffer of `rows` rows that is otherwise
/// 0.
Value rearranged(Value x, Value sizes, Value from, Value to, int64_t rows) {
  const Value chunk = minimum(chunk_of_row(to + sizes, rows), sizes.size(1) - 1);
  const Value within = iota(rows) - pick_along(to, 1, chunk);
  const Value is_used = (within >= 0) & (within < pick_along(sizes, 1, chunk));
  const Value source = where(is_used, pick_along(from, 1, chunk) + within, 0);
  const Value moved = gather(x, addressing_along(3, 1), {unsqueeze(source, 2)}, {x.size(0), rows, x.size(2)});
  return where(unsqueeze(is_used, 2), moved, cast(0, x.dtype()));
}

/// The sizes; but running it is an error if one is negative, or its chunk runs outside the `rows`.
Value checked_sizes(Value sizes, Value starts, int64_t rows) {
  const Value is_wild = (sizes < 0) | (sizes > rows) | (starts < 0) | (starts > rows);
  const Value last_row = where(equal(sizes, 0), 0, where(is_wild, rows, starts + sizes - 1));
  return where(equal(checked_below(last_row, rows), last_row), sizes, 0);
}

Results exchange(const Call& c, Form form, Value table) {
  const Value input = c["input"];
  const int64_t members = team_size(input), out_rows = c.integer("out_rows"),
                align = c.integer_or("major_align", 1);
  require(input.rank() >= 2 && input.size(1) >= 1 && out_rows >= 1,
          "input must be [members, rows, ...] and out_rows at least 1, not {} and {}",
          to_string(input.shape()), out_rows);
  require(align >= 1 && align <= out_rows, "major_align is {}; give 1 to out_rows", align);
  const int64_t rows = input.size(1),
                experts = form == Form::flat ? 1 : std::max<int64_t>(table.size(-1) / members, 1);
  const TensorType wanted{
      form == Form::combine ? Shape{members, 2, members * experts} : Shape{members, members * experts},
      DType::int64};
  require(table.type() == wanted, "the splits must be {}, not {}", to_string(wanted),
          to_string(table.type()));

  // Each member's rows, packed by [receiver][expert].
  Value packed = reshape(input, {members, rows, input.elements() / (members * rows)});
  Value sizes = form == Form::combine ? swapped(select(table, 1, 0), experts, members) : table;
  sizes = checked_sizes(sizes, starts_of(sizes), rows);
  if (form == Form::combine) {
    const Value offsets = swapped(select(table, 1, 1), experts, members);
    sizes = checked_sizes(sizes, offsets, rows);
    packed = rearranged(packed, sizes, offsets, starts_of(sizes), rows);
  }
  const Value chunk = chunk_of_row(scan(sizes, {Reduction::sum}, 1), rows);
  const Routing routing(unsqueeze(where(chunk < members * experts, chunk / experts, -1), 0), members,
                        out_rows);
  const Value arrived = reshape(routing.dispatch(unsqueeze(packed, 0)), {members, out_rows, packed.size(2)});

  // They arrive packed by [sender][expert].
  const Shape by_pair = {members, members, experts};
  const Value all = reshape(counts_from_all_shards(sizes, 0), by_pair);
  Value received =
      reshape(gather(all, {1, prim::kIndexed, 2}, {iota_along(by_pair, 0)}, by_pair), sizes.shape());
  Value from = starts_of(received), to = from;
  if (form == Form::dispatch) {
    from = swapped(from, members, experts);
    received = swapped(received, members, experts);
    const Value by_bin = unflatten(received, 1, {experts, members});
    const Value bin_rows = maximum((sum(by_bin, {2}) + (align - 1)) / align, 1) * align;
    to = reshape(unsqueeze(starts_of(bin_rows), 2) + starts_of(by_bin), sizes.shape());
  }
  received = checked_sizes(received, to, out_rows);
  const Value filled = reshape(sum(received, {1}), {members, 1, 1});
  const Value out = form == Form::dispatch
                        ? rearranged(arrived, received, from, to, out_rows)
                        : where(iota_along(arrived.shape(), 1) < filled, arrived, cast(0, input.dtype()));
  Shape shape = input.shape();
  shape[1] = out_rows;
  return {reshape(out, shape), concat({unsqueeze(received, 1), unsqueeze(to, 1)}, 1)};
}

}  // namespace

void define_variable_exchanges(Registry& r) {
  r.define("symmetric::all_to_all_vdev(Tensor input, Tensor in_splits, int out_rows)",
           [](const Call& c) { return exchange(c, Form::flat, c["in_splits"]); });
  r.define("symmetric::all_to_all_vdev_2d(Tensor input, Tensor in_splits, int out_rows, int major_align=1)",
           [](const Call& c) { return exchange(c, Form::dispatch, c["in_splits"]); });
  r.define("symmetric::all_to_all_vdev_2d_offset(Tensor input, Tensor in_splits_offsets, int out_rows)",
           [](const Call& c) { return exchange(c, Form::combine, c["in_splits_offsets"]); });
}

}  // namespace dtplan
