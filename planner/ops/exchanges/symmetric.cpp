#include <algorithm>

#include "planner/ops/exchanges/families.h"

namespace dtplan {
namespace {

Value member_index(Value x) { return iota_along(x.shape(), 0); }

int64_t checked_member(int64_t member, std::string_view role, Value x) {
  require(member >= 0 && member < team_size(x), "{} is {}, in a team of {}", role, member, team_size(x));
  return member;
}
int64_t member(const Call& c, std::string_view name, Value x) {
  return checked_member(c.integer(name), name, x);
}

/// A look-up, and not a slice, so that dim 0 may stay split.
Value held_by(Value x, int64_t member) { return take_along(x, 0, full({1}, member, DType::int64)); }

Value copied(Value x, int64_t from, int64_t to) {
  return where(equal(member_index(x), to), held_by(x, from), x);
}

Value reduced(const Call& c, Value x) {
  const std::optional<Reduction> reduction = parse_reduction(c.text("reduce_op"));
  require(reduction && can_be_partial(x.dtype(), *reduction), "{} has no reduction '{}'",
          to_string(x.dtype()), c.text("reduce_op"));
  team_size(x);
  const Value wide = widen(x);
  return cast(reduction->kind == Reduction::avg ? mean(wide, {0}, KeepDims::yes)
                                                : reduce(wide, *reduction, {0}, KeepDims::yes),
              x.dtype());
}

/// No member takes `x`, but offering it ties the result's split to the input's.
Value all_reduced(const Call& c, Value x) { return where(member_index(x) < 0, x, reduced(c, x)); }

/// Each member's dim 1, cut into a part for each member.
Value in_parts(Value x, int64_t members) {
  require(x.rank() >= 2 && x.size(1) % members == 0,
          "each member's {} cannot be cut into {} along its first dim",
          to_string(Shape(x.shape().begin() + 1, x.shape().end())), members);
  return unflatten(x, 1, {members, x.size(1) / members});
}

Value all_gather(const Call& c) {
  const Value x = c["self"];
  Shape shape = unsqueeze(x, 0).shape();
  shape[0] = team_size(x);
  const Value all = copy(broadcast_to(unsqueeze(x, 0), shape));
  if (x.rank() == 1) return all;
  shape[2] *= shape[1];
  shape.erase(shape.begin() + 1);
  return reshape(all, shape);
}

Value reduce_tiles(const Call& c, const std::vector<Value>& tiles, const std::vector<int64_t>& roots) {
  require(tiles.size() == roots.size(), "there are {} tiles and {} roots", tiles.size(), roots.size());
  Value out = c["out_tile"];
  for (size_t index = 0; index < tiles.size(); ++index) {
    const Value tile = tiles[index];
    require(tile.type() == out.type(), "a tile is {}, and out_tile {}", to_string(tile.type()),
            to_string(out.type()));
    require(std::ranges::count(roots, roots[index]) == 1, "root {} is named twice", roots[index]);
    const Value total = all_reduced(c, tile);
    out = where(equal(member_index(out), checked_member(roots[index], "a root", out)), total, out);
  }
  return copy(out);
}

Value signal_pad(const Call& c) {
  const Value pad = c["sigpad"];
  require(pad.dtype() == DType::int64 && pad.shape() == Shape{team_size(c["self"])},
          "sigpad must be an int64 word for each member, not {}", to_string(pad.type()));
  return pad;
}

/// The same values, which no member has before it has `token`, a number that is not negative.
Value after(Value x, Value token) { return where(member_index(x) + token >= 0, x, cast(0, x.dtype())); }

void define_between_two(Registry& r) {
  r.define("symmetric::put(Tensor self, int rank, int peer)", [](const Call& c) {
    return copied(c["self"], member(c, "rank", c["self"]), member(c, "peer", c["self"]));
  });
  r.define("symmetric::get(Tensor self, int rank, int peer)", [](const Call& c) {
    return copied(c["self"], member(c, "peer", c["self"]), member(c, "rank", c["self"]));
  });
  r.define("symmetric::put_with_signal(Tensor self, Tensor sigpad, int signal, int rank, int peer)",
           [](const Call& c) {
             const Value x = c["self"], pad = signal_pad(c);
             const int64_t peer = member(c, "peer", x);
             return Results{copied(x, member(c, "rank", x), peer),
                            where(equal(member_index(pad), peer), c.integer("signal"), pad)};
           });
  r.define("symmetric::wait_for_signal(Tensor self, Tensor sigpad, int signal, int rank)", [](const Call& c) {
    const Value x = c["self"], pad = signal_pad(c);
    // Nothing can set the word later, so a wrong one would be a wait without end.
    const Value waits = equal(member_index(pad), member(c, "rank", x)) & ~equal(pad, c.integer("signal"));
    return after(x, reshape(checked_below(cast(waits, DType::int64), 1), member_index(x).shape()));
  });
}

}  // namespace

void define_symmetric(Registry& r) {
  define_between_two(r);
  r.define("symmetric::barrier(Tensor self)", [](const Call& c) {
    const Value x = c["self"];
    team_size(x);
    const Value own = member_index(x);
    return after(x, own + sum(own, {0}, KeepDims::yes));
  });
  r.define("symmetric::broadcast(Tensor self, int root)", [](const Call& c) {
    const Value x = c["self"];
    const int64_t root = member(c, "root", x);
    return where(equal(member_index(x), root), x, held_by(x, root));
  });
  r.define("symmetric::all_to_all(Tensor self)", [](const Call& c) {
    const Value x = c["self"];
    return copy(reshape(transpose(in_parts(x, team_size(x)), 0, 1), x.shape()));
  });
  r.define("symmetric::all_gather(Tensor self)", all_gather);
  r.define("symmetric::reduce_scatter(Tensor self, str reduce_op=sum)", [](const Call& c) {
    return copy(squeeze(in_parts(reduced(c, c["self"]), team_size(c["self"])), {0}));
  });
  r.define("symmetric::all_reduce(Tensor self, str reduce_op=sum)",
           [](const Call& c) { return all_reduced(c, c["self"]); });
  r.define("symmetric::tile_reduce(Tensor in_tile, Tensor out_tile, int root, str reduce_op=sum)",
           [](const Call& c) { return reduce_tiles(c, {c["in_tile"]}, {c.integer("root")}); });
  r.define(
      "symmetric::multi_root_tile_reduce(Tensor[] in_tiles, Tensor out_tile, int[] roots, str reduce_op=sum)",
      [](const Call& c) { return reduce_tiles(c, c.values("in_tiles"), c.integers("roots")); });
}

}  // namespace dtplan
