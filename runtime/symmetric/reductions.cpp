#include <algorithm>
#include <numeric>

#include "runtime/symmetric/communicator.h"
#include "runtime/symmetric/scratch.h"

namespace dtplan::runtime::symmetric {
namespace {

/// One shot reads the message from every member, and two shots read it twice but meet twice. This is about
/// what NVLink carries during one more launch and meeting.
constexpr int64_t kMaxExtraBytesOfOneShot = int64_t{1} << 20;

Span span_of(const Tile& tile, DType dtype) {
  if (tile.rows < 0 || tile.columns < 0 || (tile.rows > 1 && tile.stride < tile.columns))
    throw InputError("a tile of {} x {} cannot have a stride of {}", tile.rows, tile.columns, tile.stride);
  if (tile.rows == 0 || tile.columns == 0) return {tile.data, 0};
  return {tile.data,
          checked_mul(checked_add(checked_mul(tile.rows - 1, tile.stride), tile.columns), size_of(dtype))};
}

kernel::TileAddress one_row(int64_t in_offset, std::byte* out, int64_t elements) {
  return {in_offset, out, 1, elements, 0, 0};
}

/// For an input that is only read.
Span span_of(const std::byte* data, int64_t elements, DType dtype) {
  if (elements < 0) throw InputError("a reduction cannot have {} elements", elements);
  return {const_cast<std::byte*>(data), checked_mul(elements, size_of(dtype))};
}

}  // namespace

void Communicator::reduce(const kernel::Context& context, const kernel::TileAddress& tile, DType dtype,
                          Reduction reduction) {
  if (!is_floating(dtype) && (reduction.kind == Reduction::avg || reduction.kind == Reduction::norm))
    throw InputError("{}: {} has no {}", labels_[context.label], to_string(dtype), to_string(reduction));
  const int size = size_of(dtype);
  if (tile.in_offset % size != 0 || reinterpret_cast<uintptr_t>(tile.out) % size != 0)
    throw InputError("{}: a buffer is not aligned to its {} elements", labels_[context.label],
                     to_string(dtype));
  const float divisor = reduction.kind == Reduction::avg ? static_cast<float>(context.team.size) : 1;
  Kernel kernel = kernel::TileReduce{tile, dtype, size, reduction.kind, reduction.order};
  if (reduction.is_linear()) {
    if (dtype == DType::float32) kernel = kernel::TileSum<kernel::Float32>{tile, divisor};
    if (dtype == DType::bfloat16) kernel = kernel::TileSum<kernel::BFloat16>{tile, divisor};
    if (dtype == DType::float16) kernel = kernel::TileSum<kernel::Float16>{tile, divisor};
  }
  const Geometry& geometry = device_->geometry;
  const int64_t blocks = ceil_div(tile.rows * tile.columns * size, geometry.least_tile_bytes);
  run_collective(context, kernel, static_cast<int>(std::clamp<int64_t>(blocks, 1, geometry.max_blocks)));
}

void Communicator::tile_reduce(const Group& group, Tile in, Tile out, int root, DType dtype,
                               Reduction reduction) {
  multi_root_tile_reduce(group, {in}, out, {root}, dtype, reduction);
}

void Communicator::multi_root_tile_reduce(const Group& group, const std::vector<Tile>& in, Tile out,
                                          const std::vector<int>& roots, DType dtype, Reduction reduction) {
  const std::string_view name = roots.size() == 1 ? "tile_reduce" : "multi_root_tile_reduce";
  const kernel::Context context = context_for(name, group);
  if (in.size() != roots.size())
    throw InputError("{} has {} tiles and {} roots", name, in.size(), roots.size());
  Scratch scratch(*this);
  kernel::TileAddress mine{};
  for (int index = 0; index < count(roots); ++index) {
    const Tile& tile = in[index];
    if (roots[index] < 0 || roots[index] >= count(group) || std::ranges::count(roots, roots[index]) > 1)
      throw InputError("{} names root {} twice, or outside its group of {}", name, roots[index],
                       group.size());
    // Only its root reads a tile, so that one may reduce it in place.
    const int64_t offset = stage(span_of(tile, dtype), {}, scratch);
    if (roots[index] != context.team.position) continue;
    if (tile.rows != out.rows || tile.columns != out.columns) {
      throw InputError("{} reduces a tile of {} x {} into one of {} x {}", name, tile.rows, tile.columns,
                       out.rows, out.columns);
    }
    span_of(out, dtype);
    mine = {
        offset, out.data, tile.rows, tile.columns, tile.stride * size_of(dtype), out.stride * size_of(dtype)};
  }
  reduce(context, mine, dtype, reduction);
}

void Communicator::reduce_scatter(const Group& group, const std::byte* in, std::byte* out,
                                  const std::vector<int64_t>& counts, DType dtype, Reduction reduction) {
  const kernel::Context context = context_for("reduce_scatter", group);
  if (counts.size() != group.size() || std::ranges::min(counts) < 0)
    throw InputError("reduce_scatter needs a count of 0 or more for each of its {} ranks", group.size());
  const int position = context.team.position;
  const int64_t before = std::accumulate(counts.begin(), counts.begin() + position, int64_t{0});
  const Span whole = span_of(in, std::accumulate(counts.begin(), counts.end(), int64_t{0}), dtype);
  const Span target = span_of(out, counts[position], dtype);
  Scratch scratch(*this);
  const int64_t offset = stage(whole, {}, scratch) + before * size_of(dtype);
  // Members must agree on whether the input is staged, so one whose output is in the way moves the output.
  const bool is_in_the_way = holds(in, whole.bytes) && overlap(whole, target) && out != heap() + offset;
  std::byte* result = is_in_the_way ? scratch.take(target.bytes) : out;
  reduce(context, one_row(offset, result, counts[position]), dtype, reduction);
  copy("reduce_scatter", out, {result, target.bytes});
}

void Communicator::all_reduce(const Group& group, const std::byte* in, std::byte* out, int64_t elements,
                              DType dtype, Reduction reduction, Shots shots) {
  const kernel::Context context = context_for("all_reduce", group);
  const int members = count(group), size = size_of(dtype);
  const Span whole = span_of(in, elements, dtype);
  if (shots == Shots::automatic)
    shots = whole.bytes * (members - 2) <= kMaxExtraBytesOfOneShot ? Shots::one : Shots::two;
  Scratch scratch(*this);
  if (shots == Shots::one)
    return reduce(context, one_row(stage(whole, {out, whole.bytes}, scratch), out, elements), dtype,
                  reduction);

  const int64_t share = ceil_div(ceil_div(whole.bytes, members), kernel::kVectorBytes) * kernel::kVectorBytes;
  const auto start = [&](int member) { return std::min(member * share, whole.bytes); };
  const int64_t offset = stage(whole, in == out ? Span{} : Span{out, whole.bytes}, scratch);
  // Each member's share is reduced in place, unless the input is the caller's to keep.
  const bool in_place = heap() + offset != in || in == out;
  const int64_t shares = in_place ? offset : scratch.take(share) - heap();
  const auto share_of = [&](int member) { return in_place ? shares + start(member) : shares; };
  const int position = context.team.position;
  reduce(context,
         one_row(offset + start(position), heap() + share_of(position),
                 (start(position + 1) - start(position)) / size),
         dtype, reduction);
  kernel::Exchange gather{};
  for (int member = 0; member < members; ++member) {
    if (member == position && out + start(member) == heap() + share_of(member)) continue;
    gather.pieces[member] = {out + start(member), start(member + 1) - start(member), {share_of(member), 0}};
  }
  pull(context, gather);
}

}  // namespace dtplan::runtime::symmetric
