#include <numeric>

#include "tests/runtime/symmetric/rig.h"

namespace dtplan::test {
namespace {

using Place = Rig::Place;

int64_t sum(const Counts& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

/// Every member's splits and rows.
struct Routing {
  Routing(Rig& rig, const Group& team, int experts) : members(count(team)), experts(experts) {
    constexpr std::array<int64_t, 6> kRowBytes = {1, 2, 4, 12, 16, 48};
    row_bytes = kRowBytes[rig.below(kRowBytes.size())];
    const int64_t max_rows = 1 + rig.scale / (row_bytes * experts);
    const int64_t idle_expert = rig.below(2 * members * experts), idle_rank = rig.below(2 * rig.world);
    std::vector<Counts> all(rig.world, Counts(members * experts));
    for (int rank = 0; rank < rig.world; ++rank) {
      for (int chunk = 0; chunk < members * experts; ++chunk)
        all[rank][chunk] = rig.size_up_to(max_rows) * (chunk != idle_expert && rank != idle_rank ? 1 : 0);
      in_rows = std::max(in_rows, sum(all[rank]));
    }
    const std::vector<Bytes> noise = rig.noises(rig.everyone(), in_rows * row_bytes);
    for (const int rank : team) {
      splits.push_back(all[rank]);
      data.push_back(noise[rank]);
    }
  }

  struct Received {
    Bytes rows;
    Counts table;
  };
  /// What member `to` is dispatched, expert by expert. Without an alignment there are no bins.
  Received dispatched(int to, int64_t align) const {
    Bytes rows;
    Counts sizes, offsets;
    int64_t row = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const int64_t bin = row;
      for (int from = 0; from < members; ++from) {
        const auto chunk = splits[from].begin() + to * experts + expert;
        const int64_t first = sum({splits[from].begin(), chunk});
        sizes.push_back(*chunk);
        offsets.push_back(row);
        if (*chunk > 0) rows.resize(row * row_bytes, Rig::kUnwritten);
        rows.insert(rows.end(), data[from].begin() + first * row_bytes,
                    data[from].begin() + (first + *chunk) * row_bytes);
        row += *chunk;
      }
      while (align > 0 && (row == bin || (row - bin) % align != 0)) ++row;
    }
    sizes.insert(sizes.end(), offsets.begin(), offsets.end());
    return {rows, sizes};
  }

  int members, experts;
  int64_t row_bytes, in_rows = 0;
  std::vector<Counts> splits;
  std::vector<Bytes> data;
};

void flat(Rig& rig) {
  const Group team = rig.any_team();
  const int me = rig.position_in(team);
  const Routing routing(rig, team, 1);
  const auto [rows, table] = routing.dispatched(me, 0);
  std::byte* in = rig.buffer(routing.data[me], rig.any_place());
  std::byte* out = rig.blank(std::ssize(rows));  // Not a row more than is needed.
  int64_t* received = rig.table(Counts(table.size(), -1));
  rig.comm.all_to_all_vdev(team, {in, routing.in_rows, routing.row_bytes},
                           {out, std::ssize(rows) / routing.row_bytes, routing.row_bytes},
                           rig.table(routing.splits[me]), received);
  rig.expect("all_to_all_vdev's table", received, bytes_of(table));
  rig.expect("all_to_all_vdev", out, rows);
}

void dispatch_and_combine(Rig& rig) {
  const Group team = rig.any_team();
  const int me = rig.position_in(team);
  const int experts =
      rig.below(6) == 0 ? std::min(256, 512 / count(team)) : 1 + static_cast<int>(rig.below(5));
  const int64_t align = 1 + rig.below(2) * rig.below(8);
  const Routing routing(rig, team, experts);
  const int64_t row_bytes = routing.row_bytes;
  auto [rows, table] = routing.dispatched(me, align);
  const int64_t capacity = count(team) * (rig.scale / row_bytes + experts) + experts * align;
  rows.resize(capacity * row_bytes, Rig::kUnwritten);
  std::byte* in = rig.buffer(routing.data[me], rig.any_place());
  std::byte* bins = rig.blank(std::ssize(rows), rig.any_place());
  std::byte* back = rig.blank(routing.in_rows * row_bytes);
  int64_t* received = rig.table(Counts(table.size(), -1));
  int64_t* returned = rig.table(Counts(table.size(), -1));
  rig.comm.all_to_all_vdev_2d(team, {in, routing.in_rows, row_bytes}, {bins, capacity, row_bytes},
                              rig.table(routing.splits[me]), received, experts, align);
  rig.comm.all_to_all_vdev_2d_offset(team, {bins, capacity, row_bytes}, {back, routing.in_rows, row_bytes},
                                     received, returned, experts);
  rig.expect("all_to_all_vdev_2d's table", received, bytes_of(table));
  rig.expect("all_to_all_vdev_2d", bins, rows);

  Counts packed = routing.splits[me];
  std::exclusive_scan(routing.splits[me].begin(), routing.splits[me].end(), std::back_inserter(packed),
                      int64_t{0});
  Bytes original = routing.data[me];
  std::fill(original.begin() + sum(routing.splits[me]) * row_bytes, original.end(), Rig::kUnwritten);
  rig.expect("all_to_all_vdev_2d_offset's table", returned, bytes_of(packed));
  rig.expect("all_to_all_vdev_2d_offset", back, original);
}

Bytes letters(std::string_view text) {
  Bytes result;
  for (const char letter : text)
    result.push_back(letter == '.' ? Rig::kUnwritten : static_cast<std::byte>(letter));
  return result;
}

/// The example of docs/symmetric-memory.md, which pins down the reference above too.
void worked_example(Rig& rig) {
  if (rig.rank >= 2 || rig.world < 2) return;
  const bool is_first = rig.rank == 0;
  std::byte* in = rig.buffer(letters(is_first ? "abcd.." : "uvwxyz"), Place::heap);
  const int64_t* splits = rig.table(is_first ? Counts{1, 2, 0, 1} : Counts{2, 1, 0, 3});
  int64_t* table = rig.table(Counts(8));
  std::byte* out = rig.blank(8);
  rig.comm.all_to_all_vdev_2d({0, 1}, {in, 6, 1}, {out, 8, 1}, splits, table, 2, 4);
  rig.expect("the rows", out, letters(is_first ? "auv.bcw." : "....dxyz"));
  rig.expect("the table", table,
             bytes_of(is_first ? Counts{1, 2, 2, 1, 0, 1, 4, 6} : Counts{0, 0, 1, 3, 0, 0, 4, 5}));
  rig.comm.all_to_all_vdev_2d({0, 1}, {in, 6, 1}, {out, 8, 1}, splits, table, 2);
  rig.expect("the table without alignment", table,
             bytes_of(is_first ? Counts{1, 2, 2, 1, 0, 1, 3, 5} : Counts{0, 0, 1, 3, 0, 0, 1, 2}));
}

/// Everyone sends the last rank two rows, and it has room for one fewer.
void overflow(Rig& rig) {
  const int last = rig.world - 1;
  Counts splits(rig.world);
  splits[last] = 2;
  const int64_t room = 2 * rig.world - 1;
  std::byte* in = rig.buffer(rig.noise(32), rig.any_place());
  std::byte* out = rig.blank(room * 16);
  int64_t* table = rig.table(Counts(2 * rig.world, -1));
  rig.comm.all_to_all_vdev_2d(rig.everyone(), {in, 2, 16}, {out, room, 16}, rig.table(splits), table, 1);
  if (rig.rank == last)
    rig.expect_error(fmt::format("need {} rows on rank {}, and its output has {}", room + 1, last, room),
                     [] {});
  rig.expect("an output that is too small", out, Bytes(room * 16, Rig::kUnwritten));
  rig.expect("its table", table, bytes_of(Counts(2 * rig.world)));
}

void wrong_splits(Rig& rig) {
  const int culprit = static_cast<int>(rig.below(rig.world));
  std::byte* in = rig.buffer(rig.noise(rig.world * 8), rig.any_place());
  std::byte* out = rig.blank(rig.world * 80);
  int64_t* table = rig.table(Counts(2 * rig.world, -1));
  const std::string words = rig.rank == culprit ? fmt::format("on rank {} is negative, or runs past", culprit)
                                                : fmt::format("rank {}'s splits are wrong", culprit);
  for (const bool has_offsets : {false, true}) {
    for (const int64_t wrong : {int64_t{-1}, int64_t{rig.world + 1}, INT64_MAX, INT64_MIN}) {
      Counts splits(2 * rig.world, 1);
      std::iota(splits.begin() + rig.world, splits.end(), 0);
      const int64_t entry = rig.below(has_offsets ? 2 * rig.world : rig.world);
      if (rig.rank == culprit) splits[entry] = wrong;
      const runtime::symmetric::Rows from{in, rig.world, 8}, to{out, rig.world * 10, 8};
      if (has_offsets) {
        rig.comm.all_to_all_vdev_2d_offset(rig.everyone(), from, to, rig.table(splits), table, 1);
      } else {
        rig.comm.all_to_all_vdev(rig.everyone(), from, to, rig.table(splits), table);
      }
      rig.expect_error(words, [] {});
    }
  }
  rig.expect("the output of wrong splits", out, Bytes(rig.world * 80, Rig::kUnwritten));
  rig.expect("its table", table, bytes_of(Counts(2 * rig.world)));
}

}  // namespace

std::vector<Scenario> variable_scenarios() {
  return {{"all_to_all_vdev", flat},
          {"dispatch and combine", dispatch_and_combine},
          {"the worked example", worked_example},
          {"overflow", overflow},
          {"wrong splits", wrong_splits}};
}

}  // namespace dtplan::test
