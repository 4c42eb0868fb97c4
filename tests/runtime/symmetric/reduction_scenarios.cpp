#include <cmath>
#include <numeric>

#include "runtime/host/combining.h"
#include "tests/runtime/symmetric/rig.h"

namespace dtplan::test {
namespace {

using runtime::symmetric::Communicator;
using runtime::symmetric::Tile;

Bytes stretch(const Array& array, int64_t first, int64_t elements) {
  const std::byte* start = array.data() + first * size_of(array.type.dtype);
  return {start, start + elements * size_of(array.type.dtype)};
}

/// A team's parts of one tensor. Their sums are exact in float32, so the right bits are known.
struct Parts {
  Parts(Rig& rig, const Group& team, int64_t elements) : elements(elements) {
    constexpr std::array kUsual = {DType::float32, DType::bfloat16, DType::float16};
    const bool is_usual = rig.below(2) == 0;
    dtype = is_usual ? kUsual[rig.below(kUsual.size())] : static_cast<DType>(rig.below(kDTypeCount));
    do {
      reduction.kind = static_cast<Reduction::Kind>(rig.below(is_usual ? 2 : 5));
    } while (!is_floating(dtype) && !can_be_partial(dtype, reduction));
    std::vector<Array> parts;
    for (int rank = 0; rank < rig.world; ++rank) {
      std::vector<double> numbers;
      for (const std::byte noise : rig.noise(elements)) {
        const int number = std::to_integer<int>(noise);
        numbers.push_back(is_usual ? (number - 100) / 16.0 : number % 7 - (is_unsigned(dtype) ? 0 : 2));
      }
      const Array part = runtime::array_of(TensorType{{elements}, dtype}, numbers);
      if (std::ranges::count(team, rank) > 0) parts.push_back(part);
      if (rank == rig.rank) mine = stretch(part, 0, elements);
    }
    total = runtime::combine(parts, reduction);
    size = size_of(dtype);
  }

  int64_t elements;
  DType dtype;
  int size;
  Reduction reduction;
  Bytes mine;
  Array total;
};

void all_reduce(Rig& rig, Communicator::Shots shots) {
  const Group team = rig.any_team();
  const Parts parts(rig, team, rig.size_up_to(rig.scale));
  std::byte* in = rig.buffer(parts.mine, rig.any_place(), parts.size);
  std::byte* out = rig.below(3) == 0 ? in : rig.blank(std::ssize(parts.mine), rig.any_place(), parts.size);
  rig.comm.all_reduce(team, in, out, parts.elements, parts.dtype, parts.reduction, shots);
  rig.expect(fmt::format("all_reduce ({} of {})", to_string(parts.reduction), to_string(parts.dtype)), out,
             stretch(parts.total, 0, parts.elements));
  if (out != in) rig.expect("all_reduce's input", in, parts.mine);
}

void norm(Rig& rig) {
  const auto part = static_cast<float>(rig.rank % 2 == 0 ? rig.rank + 1 : -rig.rank - 1);
  std::byte* buffer = rig.buffer(bytes_of(std::vector{part}), rig.any_place(), sizeof part);
  rig.comm.all_reduce(rig.everyone(), buffer, buffer, 1, DType::float32, {Reduction::norm, 2});
  float found = 0;
  std::memcpy(&found, rig.read(buffer, sizeof found).data(), sizeof found);
  const double wanted = std::sqrt(rig.world * (rig.world + 1) * (2 * rig.world + 1) / 6.0);
  if (!(std::fabs(found - wanted) < 1e-6 * wanted)) throw Rejection("the norm is {}, not {}", found, wanted);
}

void reduce_scatter(Rig& rig) {
  const Group team = rig.any_team();
  const int me = rig.position_in(team);
  Counts counts;
  const int64_t multiple = rig.below(2) == 0 ? 1 : 8;
  for (int member = 0; member < count(team); ++member)
    counts.push_back(rig.size_up_to(rig.scale / 16) * multiple);
  const Parts parts(rig, team, std::accumulate(counts.begin(), counts.end(), int64_t{0}));
  const Bytes wanted =
      stretch(parts.total, std::accumulate(counts.begin(), counts.begin() + me, int64_t{0}), counts[me]);
  std::byte* in = rig.buffer(parts.mine, rig.any_place(), parts.size);
  const bool overwrites_input = rig.below(3) == 0;
  std::byte* out = overwrites_input ? in : rig.blank(std::ssize(wanted), Rig::Place::outside, parts.size);
  rig.comm.reduce_scatter(team, in, out, counts, parts.dtype, parts.reduction);
  Bytes after = overwrites_input ? parts.mine : wanted;
  std::ranges::copy(wanted, after.begin());
  rig.expect("reduce_scatter", out, after);
}

/// Tiles side by side in one matrix go to some of the members, whose matrices are otherwise left alone.
void tile_reduce(Rig& rig) {
  const Group team = rig.any_team();
  const int me = rig.position_in(team);
  const int tiles = 1 + static_cast<int>(rig.below(2) * rig.below(count(team)));
  const int64_t multiple = rig.below(2) == 0 ? 1 : 8, rows = 1 + rig.below(7);
  const int64_t columns = (1 + rig.below(rig.scale / 64 / multiple + 1)) * multiple + rig.below(2);
  const int64_t pitch = ceil_div(columns, multiple) * multiple + multiple, stride = tiles * pitch;
  const Parts parts(rig, team, rows * stride);
  std::byte* in = rig.buffer(parts.mine, rig.any_place(), parts.size);
  std::byte* out = rig.blank(rows * pitch * parts.size, Rig::Place::outside, parts.size);
  const int first_root = static_cast<int>(rig.below(count(team)));
  std::vector<Tile> views;
  std::vector<int> roots;
  Bytes wanted(rows * pitch * parts.size, Rig::kUnwritten);
  for (int tile = 0; tile < tiles; ++tile) {
    views.push_back({in + tile * pitch * parts.size, rows, columns, stride});
    roots.push_back((first_root + count(team) - tile) % count(team));
    for (int64_t row = 0; row < rows && roots.back() == me; ++row)
      std::ranges::copy(stretch(parts.total, row * stride + tile * pitch, columns),
                        wanted.begin() + row * pitch * parts.size);
  }
  const Tile target{out, rows, columns, pitch};
  if (tiles == 1) {
    rig.comm.tile_reduce(team, views[0], target, roots[0], parts.dtype, parts.reduction);
  } else {
    rig.comm.multi_root_tile_reduce(team, views, target, roots, parts.dtype, parts.reduction);
  }
  rig.expect("tile_reduce", out, wanted);
}

}  // namespace

std::vector<Scenario> reduction_scenarios() {
  return {{"one-shot all-reduce", [](Rig& rig) { all_reduce(rig, Communicator::Shots::one); }},
          {"two-shot all-reduce", [](Rig& rig) { all_reduce(rig, Communicator::Shots::two); }},
          {"norm", norm},
          {"reduce-scatter", reduce_scatter},
          {"tile reduce", tile_reduce}};
}

}  // namespace dtplan::test
