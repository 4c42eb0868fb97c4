#include <algorithm>

#include "runtime/symmetric/communicator.h"
#include "runtime/symmetric/scratch.h"

namespace dtplan::runtime::symmetric {
namespace {

using Form = kernel::VariableExchange::Form;

/// The fewest spans that cover these, so that pieces that touch or repeat are staged by one copy.
std::vector<Span> merged(std::vector<Span> spans) {
  std::ranges::sort(spans, std::less(), &Span::data);
  std::vector<Span> runs;
  for (const Span& span : spans) {
    if (runs.empty() || std::less()(runs.back().data + runs.back().bytes, span.data)) {
      runs.push_back(span);
    } else {
      runs.back().bytes = std::max(runs.back().bytes, span.data + span.bytes - runs.back().data);
    }
  }
  return runs;
}

}  // namespace

void Communicator::pull(const kernel::Context& context, kernel::Exchange& exchange) {
  int64_t bytes = 0;
  for (int member = 0; member < context.team.size; ++member) bytes += exchange.pieces[member].bytes;
  exchange.tile_bytes = grid_for(bytes, device_->geometry.max_blocks).tile_bytes;
  for (int member = 0; member < context.team.size; ++member) {
    exchange.first_tiles[member] = exchange.tiles;
    exchange.tiles += kernel::tiles_in(exchange.pieces[member].bytes, exchange.tile_bytes);
  }
  // Even the smallest pieces get a block each, so that their round trips overlap.
  run_collective(context, exchange,
                 static_cast<int>(std::clamp<int64_t>(exchange.tiles, 1, device_->geometry.max_blocks)));
}

void Communicator::barrier(const Group& group) {
  kernel::Exchange nothing{};
  pull(context_for("barrier", group), nothing);
}

void Communicator::broadcast(const Group& group, Span buffer, int root) {
  const kernel::Context context = context_for("broadcast", group);
  if (root < 0 || root >= count(group))
    throw InputError("broadcast has root {}, in a group of {}", root, group.size());
  Scratch scratch(*this);
  const bool is_root = root == context.team.position;
  const bool is_symmetric = holds(buffer.data, buffer.bytes);
  std::byte* source = is_symmetric ? buffer.data : scratch.take(buffer.bytes);
  if (is_root) copy("staging", source, buffer);
  kernel::Exchange exchange{};
  if (!is_root) exchange.pieces[root] = {buffer.data, buffer.bytes, {source - heap(), 0}};
  pull(context, exchange);
}

void Communicator::all_gather(const Group& group, Span in, std::byte* out) {
  const kernel::Context context = context_for("all_gather", group);
  Scratch scratch(*this);
  const int64_t offset = stage(in, {out, in.bytes * count(group)}, scratch);
  kernel::Exchange exchange{};
  for (int member = 0; member < count(group); ++member)
    exchange.pieces[member] = {out + member * in.bytes, in.bytes, {offset, 0}};
  pull(context, exchange);
}

void Communicator::all_to_all(const Group& group, Span in, std::byte* out) {
  const kernel::Context context = context_for("all_to_all", group);
  if (in.bytes % count(group) != 0)
    throw InputError("all_to_all cannot split {} bytes evenly among {} ranks", in.bytes, group.size());
  Scratch scratch(*this);
  const int64_t piece = in.bytes / count(group);
  const int64_t offset = stage(in, {out, in.bytes}, scratch) + context.team.position * piece;
  kernel::Exchange exchange{};
  for (int member = 0; member < count(group); ++member)
    exchange.pieces[member] = {out + member * piece, piece, {offset, 0}};
  pull(context, exchange);
}

void Communicator::exchange(const Group& group, const std::vector<Span>& sends,
                            const std::vector<Span>& receives) {
  const kernel::Context context = context_for("exchange", group);
  if (sends.size() != group.size() || receives.size() != group.size()) {
    throw InputError("an exchange among {} ranks has {} sends and {} receives", group.size(), sends.size(),
                     receives.size());
  }
  const auto needs_staging = [&](Span send) {
    const auto is_overwritten = [&](Span receive) { return overlap(send, receive); };
    return send.bytes > 0 && (!holds(send.data, send.bytes) || std::ranges::any_of(receives, is_overwritten));
  };
  std::vector<Span> outside;
  std::ranges::copy_if(sends, std::back_inserter(outside), needs_staging);
  std::vector<Span> sources = sends;
  Scratch scratch(*this);
  for (const Span& run : merged(std::move(outside))) {
    // Equally far from a multiple of 16, the two can be copied in vectors.
    const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(run.data) % kernel::kVectorBytes);
    std::byte* staged = scratch.take(skew + run.bytes) + skew;
    copy("staging", staged, run);
    for (int member = 0; member < count(group); ++member) {
      if (overlap(sends[member], run) && needs_staging(sends[member]))
        sources[member].data = staged + (sends[member].data - run.data);
    }
  }
  kernel::Exchange exchange{};
  exchange.announces = true;
  for (int member = 0; member < count(group); ++member) {
    const Span& source = sources[member];
    exchange.pieces[member] = {receives[member].data,
                               receives[member].bytes,
                               {source.bytes > 0 ? source.data - heap() : 0, source.bytes}};
  }
  pull(context, exchange);
}

void Communicator::exchange_rows(std::string_view operation, const Group& group, Form form, Rows in, Rows out,
                                 const int64_t* in_splits, int64_t* out_splits, int experts, int64_t align) {
  constexpr int64_t kMaxRows = int64_t{1} << 48;  // Sums of a table of these cannot wrap around.
  const kernel::Context context = context_for(operation, group);
  const int max_experts = std::min(kernel::kMaxExperts, kernel::kMaxChunks / count(group));
  if (experts < 1 || experts > max_experts) {
    throw InputError("{} has {} experts a rank, and {} ranks can have from 1 to {}", operation, experts,
                     group.size(), max_experts);
  }
  if (align < 1 || align > kMaxRows) throw InputError("{} cannot align to {} rows", operation, align);
  if (in.row_bytes != out.row_bytes) {
    throw InputError("{} has input rows of {} bytes, and output rows of {}", operation, in.row_bytes,
                     out.row_bytes);
  }
  if (std::min({in.count, out.count, in.row_bytes}) < 0 || in.count > kMaxRows)
    throw InputError("{} cannot move {} rows of {} bytes into {}", operation, in.count, in.row_bytes,
                     out.count);
  Scratch scratch(*this);
  const Span target{out.data, checked_mul(out.count, out.row_bytes)};
  const int64_t offset = stage({in.data, checked_mul(in.count, in.row_bytes)}, target, scratch);
  // Only the device knows how much arrives, so the grid is sized for a full output.
  const Grid grid = grid_for(target.bytes, device_->geometry.max_blocks);
  const int blocks = std::max(grid.blocks, std::min(count(group) * experts, device_->geometry.max_blocks));
  run_collective(context,
                 kernel::VariableExchange{form, experts, align, in.row_bytes, offset, in.count, out.data,
                                          out.count, in_splits, out_splits, grid.tile_bytes},
                 blocks);
}

void Communicator::all_to_all_vdev(const Group& group, Rows in, Rows out, const int64_t* in_splits,
                                   int64_t* out_splits_offsets) {
  exchange_rows("all_to_all_vdev", group, Form::flat, in, out, in_splits, out_splits_offsets, 1, 1);
}

void Communicator::all_to_all_vdev_2d(const Group& group, Rows in, Rows out, const int64_t* in_splits,
                                      int64_t* out_splits_offsets, int experts, int64_t major_align) {
  exchange_rows("all_to_all_vdev_2d", group, Form::dispatch, in, out, in_splits, out_splits_offsets, experts,
                major_align);
}

void Communicator::all_to_all_vdev_2d_offset(const Group& group, Rows in, Rows out,
                                             const int64_t* in_splits_offsets, int64_t* out_splits_offsets,
                                             int experts) {
  exchange_rows("all_to_all_vdev_2d_offset", group, Form::combine, in, out, in_splits_offsets,
                out_splits_offsets, experts, 1);
}

}  // namespace dtplan::runtime::symmetric
