#pragma once

#include "kernels/symmetric/copy.h"
#include "kernels/symmetric/protocol.h"

/// The kernels whose sizes the host knows.
namespace dtplan::kernels::symmetric {

/// A put or a get. If there is a `signal`, it is set once all the bytes can be seen.
struct Copy {
  using Shared = Nothing;
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
  int tile_bytes;
  uint64_t* signal;
  uint64_t value;

  template <class Block>
  DTPLAN_ON_BLOCK void run(Block& block, const Context& context) const {
    for (int64_t tile = block.index(); tile * tile_bytes < bytes; tile += block.blocks())
      copy_tile(block, to, from, bytes, tile, tile_bytes);
    if (signal != nullptr && finishes_last(block, context) && block.thread() == 0)
      block.release(*signal, value);
  }
};

struct AwaitSignal {
  using Shared = Nothing;
  uint64_t* signal;
  uint64_t value;
  int peer;  ///< Only to be named if the signal never comes.

  template <class Block>
  DTPLAN_ON_BLOCK void run(Block& block, const Context& context) const {
    if (block.thread() == 0) await(block, context, peer, [&] { return block.acquire(*signal) == value; });
  }
};

/// Each member pulls one piece from every member. A barrier, a broadcast, an all-gather and an all-to-all
/// differ only in their pieces.
struct Exchange {
  using Shared = Nothing;
  struct Piece {
    std::byte* to;
    int64_t bytes;
    /// Where the piece lies in the member's heap. With `announces`, what this rank has for that member.
    Chunk source;
  };
  std::array<Piece, kMaxTeam> pieces;
  std::array<int64_t, kMaxTeam> first_tiles;
  int64_t tiles;
  int tile_bytes;
  bool announces;

  template <class Block>
  DTPLAN_ON_BLOCK void announce(Block& block, const Context& context, Shared& /*shared*/) const {
    if (!announces) return;
    for (int member = block.thread(); member < context.team.size; member += block.threads())
      context.link_to(member).inbox[0] = pieces[member].source;
  }

  template <class Block>
  DTPLAN_ON_BLOCK void move(Block& block, const Context& context, Shared& /*shared*/) const {
    if (announces && !sizes_agree(block, context)) return;
    for_each_tile(block, context.team, tiles, [&](int64_t tile) {
      const int member = piece_of(tile, first_tiles.data(), context.team.size);
      const Piece& piece = pieces[member];
      const int64_t offset = announces ? context.link_from(member).inbox[0].offset : piece.source.offset;
      copy_tile(block, piece.to, context.heap_of(member) + offset, piece.bytes, tile - first_tiles[member],
                tile_bytes);
    });
  }

  template <class Block>
  DTPLAN_ON_BLOCK bool sizes_agree(Block& block, const Context& context) const {
    bool differs = false;
    for (int member = block.thread(); member < context.team.size; member += block.threads()) {
      const int64_t sent = context.link_from(member).inbox[0].size;
      if (sent == pieces[member].bytes) continue;
      report(block, context, Fault::mismatch, context.team.ranks[member], sent, pieces[member].bytes);
      differs = true;
    }
    return !block.any(differs);
  }
};

}  // namespace dtplan::kernels::symmetric
