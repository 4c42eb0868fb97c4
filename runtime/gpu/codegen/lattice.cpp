#include "runtime/gpu/codegen/lattice.h"

#include <algorithm>

namespace dtplan::runtime::gpu {
namespace {

/// One lattice if the runs are regular, and otherwise one a run.
std::vector<Lattice> lattices_of(const std::vector<Run>& runs) {
  if (runs.empty()) return {};
  std::vector<int64_t> begins;
  for (const Run& run : runs) begins.push_back(run.begin);
  std::optional<Lattice> all = as_lattice(begins);
  if (all && std::ranges::all_of(runs, [&](const Run& run) { return run.size == runs[0].size; })) {
    all->counts.push_back(runs[0].size);
    all->strides.push_back(1);
    return {*all};
  }
  std::vector<Lattice> each;
  for (const Run& run : runs) each.push_back({run.begin, {run.size}, {1}});
  return each;
}

/// The indices that are in both lists, by their places in the first.
std::vector<Run> shared_runs(const std::vector<Run>& own, const std::vector<Run>& other) {
  std::vector<Run> shared;
  int64_t passed = 0;
  for (size_t i = 0, j = 0; i < own.size() && j < other.size();) {
    const int64_t own_end = own[i].begin + own[i].size;
    const int64_t other_end = other[j].begin + other[j].size;
    const int64_t begin = std::max(own[i].begin, other[j].begin);
    const Run run{passed + begin - own[i].begin, std::min(own_end, other_end) - begin};
    if (run.size > 0 && !shared.empty() && shared.back().begin + shared.back().size == run.begin) {
      shared.back().size += run.size;
    } else if (run.size > 0) {
      shared.push_back(run);
    }
    if (own_end < other_end) {
      passed += own[i++].size;
    } else {
      ++j;
    }
  }
  return shared;
}

}  // namespace

std::optional<Lattice> as_lattice(const std::vector<int64_t>& numbers) {
  if (numbers.size() == 1) return Lattice{numbers[0], {}, {}};
  const int64_t stride = numbers[1] - numbers[0];
  size_t length = 2;
  while (length < numbers.size() && numbers[length] - numbers[length - 1] == stride) ++length;
  if (stride <= 0 || numbers.size() % length != 0) return std::nullopt;
  std::vector<int64_t> firsts;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (i % length == 0) {
      firsts.push_back(numbers[i]);
    } else if (numbers[i] - numbers[i - 1] != stride) {
      return std::nullopt;
    }
  }
  std::optional<Lattice> lattice = as_lattice(firsts);
  if (lattice) {
    lattice->counts.push_back(static_cast<int64_t>(length));
    lattice->strides.push_back(stride);
  }
  return lattice;
}

Lattice held_indices(const Region& region, int dim) {
  std::vector<Run> runs = region.runs(dim);
  // Along one dim, each axis keeps a stretch of every period of its own, so the runs are regular.
  return runs.empty() ? Lattice{0, {0}, {1}} : lattices_of(runs).at(0);
}

Overlap overlap_of(const Region& mine, const Shape& strides, const Region& other) {
  Overlap overlap{{}, {Patch{}}};
  std::vector<std::vector<Lattice>> along;
  for (int dim = 0; dim < count(strides); ++dim) {
    along.push_back(lattices_of(shared_runs(mine.runs(dim), other.runs(dim))));
    overlap.shape.push_back(0);
    for (const Lattice& lattice : along.back()) overlap.shape.back() += lattice.size();
  }
  const Shape packed = strides_of(overlap.shape);
  for (int dim = 0; dim < count(strides); ++dim) {
    std::vector<Patch> finer;
    int64_t passed = 0;
    for (const Lattice& lattice : along[dim]) {
      const Shape steps = strides_of(lattice.counts);
      for (Patch patch : overlap.patches) {
        patch.shard_offset += lattice.start * strides[dim];
        patch.packed_offset += passed * packed[dim];
        for (size_t level = 0; level < steps.size(); ++level) {
          patch.counts.push_back(lattice.counts[level]);
          patch.shard_strides.push_back(lattice.strides[level] * strides[dim]);
          patch.packed_strides.push_back(steps[level] * packed[dim]);
        }
        finer.push_back(std::move(patch));
      }
      passed += lattice.size();
    }
    overlap.patches = std::move(finer);
  }
  if (element_count(overlap.shape) == 0) overlap.patches.clear();
  return overlap;
}

}  // namespace dtplan::runtime::gpu
