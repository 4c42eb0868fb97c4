#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/portable.h"

/// Marks a function that is written against a block; see protocol.h.
#ifdef __CUDACC__
#define DTPLAN_ON_BLOCK __device__ __forceinline__
#else
#define DTPLAN_ON_BLOCK inline
#endif

/// Every rank has a heap of the same size, which all the others can address. It starts with a Control, then
/// a Link for each rank of the world, and then the buffers.
namespace dtplan::kernels::symmetric {

/// These size the tables that are passed as a kernel's arguments or held in its shared memory. A block scans
/// kMaxChunks entries at one a thread.
constexpr int kMaxTeam = 64;
constexpr int kMaxExperts = 256;  ///< On one rank.
constexpr int kMaxChunks = 512;   ///< Members times experts.

/// The first thing that went wrong in a rank's kernels.
struct Fault {
  enum Kind : uint64_t {
    none,
    timeout,       ///< `peer` did not arrive.
    stopped,       ///< `peer` gave up.
    bad_split,     ///< Split `found` of this rank is negative, or runs past the input's `limit` rows.
    peer_refused,  ///< `peer` had a bad split.
    overflow,      ///< The output needs `found` rows, and has `limit`.
    mismatch,      ///< `peer` sends `found` bytes, and `limit` were expected.
  };
  uint64_t kind;
  int64_t peer, found, limit;
  int64_t label;
};

struct alignas(128) Control {
  uint64_t stopped_by;  ///< One more than the rank that gave up. Any rank writes it, and it stays.
  uint64_t finished_blocks;
  Fault fault;
};

/// A stretch of a sender's heap.
struct Chunk {
  int64_t offset, size;
};

/// One peer's signals and announcements to this rank. It is kept by pair of ranks, not by team, so a team
/// needs no memory of its own.
struct alignas(128) Link {
  uint64_t heard;   ///< The peer's count of the signals that it has sent here.
  uint64_t passed;  ///< How many of those belong to collectives that this rank has finished.
  std::array<Chunk, kMaxExperts> inbox;
};

constexpr int64_t reserved_bytes(int world) { return sizeof(Control) + world * sizeof(Link); }

/// The ranks of one collective, in order.
struct Team {
  int size, position;
  std::array<uint16_t, kMaxTeam> ranks;
};

/// How much of a collective one launch runs.
enum class Stage : uint8_t {
  whole,         ///< The members wait for each other in the kernel.
  announcement,  ///< Only announce(). A barrier on the host follows.
  movement,      ///< Only move(). Another barrier on the host follows.
};

/// What every kernel is told.
struct Context {
  std::byte* const* heaps;  ///< By rank.
  int64_t heap_bytes;
  int64_t timeout;  ///< Nanoseconds.
  int rank, world;
  int label;  ///< Identifies the call in a Fault.
  Stage stage;
  Team team;

  DTPLAN_SHARED Control& control(int owner) const { return *reinterpret_cast<Control*>(heaps[owner]); }
  DTPLAN_SHARED Link& link(int owner, int peer) const {
    return reinterpret_cast<Link*>(heaps[owner] + sizeof(Control))[peer];
  }
  DTPLAN_SHARED std::byte* heap_of(int member) const { return heaps[team.ranks[member]]; }
  DTPLAN_SHARED Link& link_to(int member) const { return link(team.ranks[member], rank); }
  DTPLAN_SHARED Link& link_from(int member) const { return link(rank, team.ranks[member]); }
};

}  // namespace dtplan::kernels::symmetric
