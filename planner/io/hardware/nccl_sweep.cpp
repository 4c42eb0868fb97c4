#include "planner/io/hardware/nccl_sweep.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <set>

#include "planner/base/limits.h"
#include "planner/base/log.h"
#include "planner/base/text.h"

namespace dtplan::io {
namespace {

/// A reduce is a broadcast run backwards.
constexpr auto kKinds =
    std::to_array<std::pair<std::string_view, MoveKind>>({{"all_reduce", MoveKind::all_reduce},
                                                          {"all_gather", MoveKind::all_gather},
                                                          {"reduce_scatter", MoveKind::reduce_scatter},
                                                          {"alltoall", MoveKind::all_to_all},
                                                          {"sendrecv", MoveKind::permute},
                                                          {"broadcast", MoveKind::broadcast},
                                                          {"reduce", MoveKind::broadcast}});

std::string letters_of(std::string_view text) {
  std::string letters = lowercase(text);
  std::erase_if(letters, [](unsigned char letter) { return std::isalpha(letter) == 0; });
  return letters;
}

const NcclTable::Row& largest_row(const NcclTable& table) {
  return *std::ranges::max_element(table.rows, {}, &NcclTable::Row::bytes);
}

/// Gathers, scatters and all-to-alls count one rank's elements beside the bytes of all. 1 for the others.
int64_t shares_of(const NcclTable::Row& row) {
  return row.elements == 0 ? 1 : row.bytes / row.width / row.elements;
}

/// Empty where two collectives print the same.
std::string collective_by_numbers(const NcclTable& table) {
  const NcclTable::Row& row = largest_row(table);
  const bool reduces = !row.redop.empty() && row.redop != "none";
  if (row.bytes == 0 || (table.is_first_layout && row.root < 0 && row.bus_gb_per_s == row.algorithm_gb_per_s))
    return "";
  if (shares_of(row) > 1) {
    if (row.root >= 0) return "gather or scatter";
    if (reduces) return "reduce_scatter";
    if (row.redop.empty()) return table.has_redop_column ? "alltoall" : "all_gather";
    return row.checks_only_out_of_place ? "alltoall" : "";
  }
  if (row.root >= 0) return reduces ? "reduce" : "broadcast";
  if (row.checks_only_out_of_place) return "sendrecv";
  return reduces && (row.bus_gb_per_s > row.algorithm_gb_per_s || table.ranks.size() == 2) ? "all_reduce"
                                                                                           : "";
}

std::string collective_of(const NcclTable& table, const LogHints& hints) {
  if (!table.collective.empty()) return table.collective;
  std::string seen = collective_by_numbers(table);
  if (!hints.collective.empty()) {
    if (!seen.empty() && seen != hints.collective)
      logging::warn("a table is read as {}, as --collective says, but its columns are those of {}",
                    hints.collective, seen);
    return hints.collective;
  }
  if (!seen.empty()) return seen;
  // With checks on, an all-to-all would have shown itself by skipping the one in place.
  const NcclTable::Row& row = largest_row(table);
  if (shares_of(row) > 1 && row.is_checked) return "all_gather";
  throw InputError("the log does not name its collective; give --collective");
}

struct RankRange {
  double min = 1;
  double max = limits::kRanks;
};

/// An all-reduce's bus bandwidth is 2 (n - 1) / n times its algorithm bandwidth, and both are rounded.
RankRange ranks_by_numbers(const NcclTable& table, MoveKind kind) {
  constexpr double kRounding = 0.0051;  // nccl-tests prints two decimals.
  if (const auto shares = static_cast<double>(shares_of(largest_row(table))); shares > 1)
    return {shares, shares};
  RankRange range;
  if (kind != MoveKind::all_reduce) return range;
  for (const NcclTable::Row& row : table.rows) {
    if (row.algorithm_gb_per_s < 1) continue;
    const double low = (row.bus_gb_per_s - kRounding) / (row.algorithm_gb_per_s + kRounding);
    const double high = (row.bus_gb_per_s + kRounding) / (row.algorithm_gb_per_s - kRounding);
    if (low < 2) range.min = std::max(range.min, std::ceil(2 / (2 - low)));
    if (high < 2) range.max = std::min(range.max, std::floor(2 / (2 - high)));
  }
  return range.min <= range.max ? range : RankRange{};
}

/// The ranks that are listed, of the first group if the test ran several at once.
struct Listed {
  int ranks = 0;
  int nodes = 0;  ///< 0 if the list is cut short.
};

Listed listed_in(const NcclTable& table) {
  if (table.ranks.empty()) return {};
  if (const int ranks = table.ranks.rbegin()->first + 1; ranks > count(table.ranks)) return {ranks};
  Listed listed;
  std::set<std::string> hosts;
  std::set<std::string> slots;
  for (const auto& [number, rank] : table.ranks) {
    if (rank.group != table.ranks.begin()->second.group) continue;
    ++listed.ranks;
    hosts.insert(rank.host);
    slots.insert(rank.host + " " + rank.slot);
  }
  // Containers on different nodes may share a host name.
  if (count(slots) == listed.ranks) listed.nodes = count(hosts);
  return listed;
}

int ranks_of(const RankRange& range, const Listed& listed, const LogHints& hints) {
  if (listed.ranks >= range.min) return listed.ranks;
  if (range.min == range.max) return static_cast<int>(range.min);
  if (hints.ranks > 0) return hints.ranks;
  // Within a range this narrow, the count with the most factors of two is a safe guess.
  constexpr double kWidestGuess = 1.2;
  const auto roundness = [](int ranks) { return std::countr_zero(static_cast<unsigned>(ranks)); };
  const int step = std::max(1, hints.nodes);
  int best = 0;
  for (auto ranks = static_cast<int>(std::ceil(range.min / step)) * step;
       ranks <= range.max && range.max <= kWidestGuess * range.min; ranks += step) {
    if (best == 0 || roundness(ranks) > roundness(best)) best = ranks;
  }
  if (best == 0) throw InputError("the log does not list its ranks; give --ranks");
  return best;
}

}  // namespace

std::string collective_named(const std::string& typed) {
  const std::string letters = letters_of(typed);
  std::vector<std::string> names;
  for (const auto& [name, kind] : kKinds) {
    if (letters == letters_of(name) || letters == letters_of(name) + "perf" || letters == to_string(kind))
      return std::string(name);
    names.emplace_back(name);
  }
  throw InputError("'{}' is not a collective that dtplan prices; give one of {}", typed, join(names, ", "));
}

std::optional<MoveKind> kind_of_collective(const std::string& name) {
  for (const auto& [known, kind] : kKinds) {
    if (known == name) return kind;
  }
  return std::nullopt;
}

MeasuredSweep sweep_from(const NcclTable& table, const LogHints& hints) {
  MeasuredSweep sweep{"", collective_of(table, hints)};
  const std::optional<MoveKind> kind = kind_of_collective(sweep.collective);
  if (!kind) return sweep;
  sweep.kind = *kind;
  const Listed listed = listed_in(table);
  const RankRange range = ranks_by_numbers(table, *kind);
  if (range.min > limits::kRanks)
    throw InputError("its sizes and counts imply more than {} ranks, the limit", limits::kRanks);
  sweep.ranks = ranks_of(range, listed, hints);
  sweep.nodes = listed.ranks == sweep.ranks && listed.nodes > 0 ? listed.nodes : hints.nodes;
  if (sweep.nodes > sweep.ranks)
    throw InputError("its {} ranks cannot be on {} nodes; correct --nodes", sweep.ranks, sweep.nodes);
  sweep.gpus_per_thread = table.gpus_per_thread;
  const bool counts_shares =
      table.is_first_layout && (*kind == MoveKind::all_gather || *kind == MoveKind::reduce_scatter);
  for (const NcclTable::Row& row : table.rows) {
    // The bandwidth is still the GPU's, but has too few digits on small rows.
    if (table.shows_host_time && row.algorithm_gb_per_s < 1) continue;
    sweep.rows.push_back({counts_shares ? checked_mul(row.bytes, sweep.ranks) : row.bytes,
                          table.shows_host_time
                              ? static_cast<double>(row.bytes) / row.algorithm_gb_per_s / 1e3
                              : row.microseconds});
  }
  return sweep;
}

}  // namespace dtplan::io
