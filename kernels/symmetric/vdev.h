#pragma once

#include "kernels/symmetric/copy.h"
#include "kernels/symmetric/protocol.h"

namespace dtplan::kernels::symmetric {

/// An all-to-all whose split sizes never leave the device. Each member has a chunk of rows for each expert of
/// each member. Senders tell receivers where their chunks lie, and receivers lay them out and pull them.
/// If any split is wrong, no row is written and the received sizes are all 0.
struct VariableExchange {
  enum class Form : uint8_t {
    flat,      ///< One chunk a member, packed on both sides.
    dispatch,  ///< From [member][expert], packed, to [expert][member], each expert's bin padded to `align`.
    combine,   ///< From [expert][member], at given offsets, to [member][expert], packed.
  };
  struct Shared {
    std::array<int64_t, kMaxChunks> sizes, offsets, first_tiles;
    std::array<int64_t, kMaxExperts> bins;
  };
  /// Sent in place of every size by a rank whose splits are wrong.
  static constexpr int64_t kRefused = -1;

  Form form;
  int experts;
  int64_t align;
  int64_t row_bytes;
  int64_t in_offset, in_rows;  ///< The input lies in the heap.
  std::byte* out;
  int64_t out_rows;
  const int64_t* in_splits;  ///< The sizes; for `combine`, then the offsets.
  int64_t* out_splits;       ///< The sizes, then the offsets.
  int tile_bytes;

  template <class Block>
  DTPLAN_ON_BLOCK void announce(Block& block, const Context& context, Shared& shared) const {
    const int members = context.team.size, chunks = members * experts;
    // A size that is out of range counts as 0 here, so that the sums cannot wrap around.
    for (int chunk = block.thread(); chunk < chunks; chunk += block.threads()) {
      const int64_t size = shared.sizes[chunk] = in_splits[chunk];
      shared.offsets[chunk] = form == Form::combine ? in_splits[chunks + chunk] : fits(0, size) ? size : 0;
    }
    if (form != Form::combine) block.scan(shared.offsets.data(), chunks);
    bool is_wrong = false;
    for (int chunk = block.thread(); chunk < chunks; chunk += block.threads()) {
      if (fits(shared.offsets[chunk], shared.sizes[chunk])) continue;
      report(block, context, Fault::bad_split, context.rank, chunk, in_rows);
      is_wrong = true;
    }
    is_wrong = block.any(is_wrong);
    for (int chunk = block.thread(); chunk < chunks; chunk += block.threads()) {
      const int member = form == Form::combine ? chunk % members : chunk / experts;
      const int expert = form == Form::combine ? chunk / members : chunk % experts;
      const int64_t size = is_wrong ? kRefused : shared.sizes[chunk];
      context.link_to(member).inbox[expert] = {size > 0 ? in_offset + shared.offsets[chunk] * row_bytes : 0,
                                               size};
    }
  }

  template <class Block>
  DTPLAN_ON_BLOCK void move(Block& block, const Context& context, Shared& shared) const {
    const int chunks = context.team.size * experts;
    const bool is_sound = read_sizes(block, context, shared) && lay_out(block, context, shared);
    // The peers' offsets are in the inbox, so this table can be written while other blocks still pull.
    for (int chunk = block.thread(); chunk < chunks && block.index() == 0; chunk += block.threads()) {
      out_splits[chunk] = is_sound ? shared.sizes[chunk] : 0;
      out_splits[chunks + chunk] = is_sound ? shared.offsets[chunk] : 0;
    }
    if (!is_sound) return;
    for (int chunk = block.thread(); chunk < chunks; chunk += block.threads())
      shared.first_tiles[chunk] = tiles_in(shared.sizes[chunk] * row_bytes, tile_bytes);
    const int64_t tiles = block.scan(shared.first_tiles.data(), chunks);
    for_each_tile(block, context.team, tiles, [&](int64_t tile) {
      const int chunk = piece_of(tile, shared.first_tiles.data(), chunks);
      copy_tile(block, out + shared.offsets[chunk] * row_bytes,
                context.heap_of(sender_of(chunk, context)) + announced(chunk, context).offset,
                shared.sizes[chunk] * row_bytes, tile - shared.first_tiles[chunk], tile_bytes);
    });
  }

  DTPLAN_SHARED bool fits(int64_t offset, int64_t size) const {
    return size == 0 || (size > 0 && size <= in_rows && offset >= 0 && offset <= in_rows - size);
  }
  DTPLAN_SHARED int sender_of(int chunk, const Context& context) const {
    return form == Form::dispatch ? chunk % context.team.size : chunk / experts;
  }
  DTPLAN_SHARED const Chunk& announced(int chunk, const Context& context) const {
    const int expert = form == Form::dispatch ? chunk / context.team.size : chunk % experts;
    return context.link_from(sender_of(chunk, context)).inbox[expert];
  }

  template <class Block>
  DTPLAN_ON_BLOCK bool read_sizes(Block& block, const Context& context, Shared& shared) const {
    bool is_wrong = false;
    for (int chunk = block.thread(); chunk < context.team.size * experts; chunk += block.threads()) {
      const Chunk source = announced(chunk, context);
      shared.sizes[chunk] = shared.offsets[chunk] = source.size;
      // The second test fails only if the peer's rows are shorter than this rank's.
      if (source.size != kRefused &&
          (row_bytes == 0 || source.size <= (context.heap_bytes - source.offset) / row_bytes))
        continue;
      report(block, context, Fault::peer_refused, context.team.ranks[sender_of(chunk, context)]);
      is_wrong = true;
    }
    return !block.any(is_wrong);
  }

  /// Turns the sizes in `shared.offsets` into offsets. False if a row would land past the output's end.
  template <class Block>
  DTPLAN_ON_BLOCK bool lay_out(Block& block, const Context& context, Shared& shared) const {
    const int members = context.team.size, chunks = members * experts;
    if (form == Form::dispatch) {
      block.scan_rows(shared.offsets.data(), experts, members, shared.bins.data());
      for (int expert = block.thread(); expert < experts; expert += block.threads()) {
        const int64_t rows = shared.bins[expert];
        shared.bins[expert] = rows == 0 ? align : (rows + align - 1) / align * align;
      }
      block.scan(shared.bins.data(), experts);
      for (int chunk = block.thread(); chunk < chunks; chunk += block.threads())
        shared.offsets[chunk] += shared.bins[chunk / members];
    } else {
      block.scan(shared.offsets.data(), chunks);
    }
    bool overflows = false;
    for (int chunk = block.thread(); chunk < chunks; chunk += block.threads())
      overflows |= shared.sizes[chunk] > 0 && shared.offsets[chunk] + shared.sizes[chunk] > out_rows;
    if (!block.any(overflows)) return true;
    if (block.thread() == 0) {
      int last = chunks - 1;
      while (shared.sizes[last] == 0) --last;
      report(block, context, Fault::overflow, context.rank, shared.offsets[last] + shared.sizes[last],
             out_rows);
    }
    return false;
  }
};

}  // namespace dtplan::kernels::symmetric
