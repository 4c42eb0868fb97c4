#include "tests/runtime/symmetric/rig.h"

namespace dtplan::test {
namespace {

using Place = Rig::Place;
using runtime::symmetric::Span;

void append(Bytes& to, const Bytes& from, int64_t first, int64_t bytes) {
  to.insert(to.end(), from.begin() + first, from.begin() + first + bytes);
}

void put_and_get(Rig& rig) {
  const Group world = rig.everyone();
  const int64_t bytes = rig.size_up_to(rig.scale);
  const std::vector<Bytes> data = rig.noises(world, bytes);
  std::byte* pushed = rig.buffer(data[rig.rank], Place::heap);
  std::byte* pulled = rig.buffer(data[rig.rank], Place::heap);
  const int last = rig.world - 1;
  rig.comm.barrier(world);
  if (rig.rank == 0) rig.comm.put({pushed, bytes}, last);
  if (rig.rank != last) rig.comm.get({pulled, bytes}, last);
  rig.comm.barrier(world);
  rig.expect("put", pushed, data[rig.rank == last ? 0 : rig.rank]);
  rig.expect("get", pulled, data[last]);
}

/// Rank 0's data is handed down the line, ordered by nothing but the signals.
void relay_with_signals(Rig& rig) {
  const int64_t bytes = rig.size_up_to(rig.scale);
  const std::vector<Bytes> data = rig.noises(rig.everyone(), bytes);
  const uint64_t value = 1 + rig.below(1000);
  std::byte* buffer = rig.buffer(data[rig.rank], Place::heap);
  auto* signal = reinterpret_cast<uint64_t*>(rig.buffer(bytes_of(Counts{5000}), Place::heap, 8));
  rig.comm.barrier(rig.everyone());
  for (int again = 0; again < 2 && rig.rank > 0; ++again)
    rig.comm.wait_for_signal(signal, value, rig.rank - 1);
  if (rig.rank + 1 < rig.world) rig.comm.put_with_signal({buffer, bytes}, signal, value, rig.rank + 1);
  rig.expect("put_with_signal", buffer, data[0]);
  rig.expect("the signal", signal, bytes_of(std::vector{rig.rank == 0 ? uint64_t{5000} : value}));
  rig.comm.barrier(rig.everyone());
}

void broadcast(Rig& rig) {
  const Group team = rig.any_team();
  const int64_t bytes = rig.size_up_to(rig.scale);
  const std::vector<Bytes> data = rig.noises(rig.everyone(), bytes);
  const int root = static_cast<int>(rig.below(count(team)));
  std::byte* buffer = rig.buffer(data[rig.rank], rig.any_place());
  rig.comm.broadcast(team, {buffer, bytes}, root);
  rig.expect("broadcast", buffer, data[team[root]]);
}

void all_gather(Rig& rig) {
  const Group team = rig.any_team();
  const int64_t bytes = rig.size_up_to(rig.scale);
  const std::vector<Bytes> data = rig.noises(rig.everyone(), bytes);
  std::byte* in = rig.buffer(data[rig.rank], rig.any_place());
  std::byte* out = rig.blank(bytes * count(team));
  rig.comm.all_gather(team, {in, bytes}, out);
  Bytes wanted;
  for (const int peer : team) append(wanted, data[peer], 0, bytes);
  rig.expect("all_gather", out, wanted);
}

/// Nothing waits between these, so a rank that left a collective too early would spoil its peers' input.
void chained_all_to_alls(Rig& rig) {
  const int64_t bytes = rig.world * (1 + rig.below(rig.scale));
  std::vector<Bytes> data = rig.noises(rig.everyone(), bytes);
  std::byte* in = rig.buffer(data[rig.rank], rig.any_place());
  std::byte* out = rig.below(3) == 0 ? in : rig.blank(bytes, rig.any_place());
  for (int round = 0; round < 5; ++round) {
    const Group team = rig.any_team();
    rig.comm.all_to_all(team, {in, bytes}, out);
    std::swap(in, out);
    const int size = count(team), stride = size > 1 ? team[1] - team[0] : 1;
    std::vector<Bytes> next(rig.world);
    for (int rank = 0; rank < rig.world; ++rank) {
      const int position = rank / stride % size;
      for (int member = 0; member < size; ++member)
        append(next[rank], data[rank + (member - position) * stride], position * bytes / size, bytes / size);
    }
    data = std::move(next);
  }
  rig.expect("all_to_all", in, data[rig.rank]);
}

/// Pieces of any size, that may lie anywhere in the input and overlap.
void uneven_exchange(Rig& rig) {
  const Group team = rig.any_team();
  const std::vector<Bytes> data = rig.noises(rig.everyone(), 2 * rig.scale);
  std::byte* in = rig.buffer(data[rig.rank], rig.any_place());
  std::vector<Span> sends(team.size()), receives(team.size());
  std::vector<Bytes> wanted(team.size());
  for (int from = 0; from < rig.world; ++from) {
    for (int to = 0; to < rig.world; ++to) {
      const int64_t first = rig.below(rig.scale), bytes = rig.size_up_to(rig.scale);
      for (int member = 0; member < count(team); ++member) {
        if (from == rig.rank && to == team[member]) sends[member] = {in + first, bytes};
        if (to == rig.rank && from == team[member]) append(wanted[member], data[from], first, bytes);
      }
    }
  }
  for (int member = 0; member < count(team); ++member)
    receives[member] = {rig.blank(std::ssize(wanted[member])), std::ssize(wanted[member])};
  rig.comm.exchange(team, sends, receives);
  for (int member = 0; member < count(team); ++member)
    rig.expect("exchange", receives[member].data, wanted[member]);
}

void sizes_that_disagree(Rig& rig) {
  std::byte* in = rig.buffer(rig.noise(24), Place::heap);
  std::byte* out = rig.blank(16);
  std::vector<Span> sends(rig.world), receives(rig.world);
  sends[(rig.rank + 1) % rig.world] = {in, 24};
  const int before = (rig.rank + rig.world - 1) % rig.world;
  receives[before] = {out, 16};
  rig.expect_error(fmt::format("rank {} sends 24 bytes to rank {}, which expects 16", before, rig.rank),
                   [&] { rig.comm.exchange(rig.everyone(), sends, receives); });
  rig.expect("a refused exchange", out, Bytes(16, Rig::kUnwritten));
}

}  // namespace

std::vector<Scenario> transfer_scenarios() {
  return {{"put and get", put_and_get},
          {"signals", relay_with_signals},
          {"broadcast", broadcast},
          {"all-gather", all_gather},
          {"all-to-all", chained_all_to_alls},
          {"uneven exchange", uneven_exchange},
          {"sizes that disagree", sizes_that_disagree}};
}

}  // namespace dtplan::test
