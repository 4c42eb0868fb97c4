#pragma once

#include "kernels/symmetric/heap.h"

/// How ranks signal and wait, written against a block that CUDA or CPU threads provide:
///
///   thread(), threads()     this thread in its block
///   index(), blocks()       this block in its grid
///   sync(), any(flag)       a barrier; any() also says whether some thread's flag was set
///   scan(values, n)         exclusive prefix sums in place, for n <= kMaxChunks; returns the total
///   scan_rows(values, rows, width, totals)    the same for each row of a table
///   acquire(word), release(word, value)       ordered against every other access, across devices
///   count(word)             adds one, ordered among one rank's blocks, and returns the old value
///   claim(word, value)      sets a word of this rank if it is zero
///   now(), pause(spins)     nanoseconds, and a rest between two looks
///
/// The scans begin and end with a barrier.
namespace dtplan::kernels::symmetric {

/// The shared memory of a kernel that needs none.
struct Nothing {};

template <class Block>
DTPLAN_ON_BLOCK void report(Block& block, const Context& context, Fault::Kind kind, int64_t peer,
                            int64_t found = 0, int64_t limit = 0) {
  Fault& fault = context.control(context.rank).fault;
  if (!block.claim(fault.kind, kind)) return;
  fault.peer = peer;
  fault.found = found;
  fault.limit = limit;
  fault.label = context.label;
}

/// Spins until `has_arrived()`. False if some rank has given up, or this one does and tells all the others.
template <class Block, class Test>
DTPLAN_ON_BLOCK bool await(Block& block, const Context& context, int peer, Test has_arrived) {
  // The abort flag and the clock are read only this often, which keeps the spin loop short.
  constexpr int kSpinsACheck = 16;
  int64_t start = 0;
  for (int64_t spins = 1; !has_arrived(); ++spins) {
    block.pause(spins);
    if (spins % kSpinsACheck != 0) continue;
    if (const uint64_t stopper = block.acquire(context.control(context.rank).stopped_by); stopper != 0) {
      report(block, context, Fault::stopped, static_cast<int64_t>(stopper) - 1);
      return false;
    }
    if (spins == kSpinsACheck) start = block.now();
    if (block.now() - start <= context.timeout) continue;
    report(block, context, Fault::timeout, peer);
    // Plain stores, since PCIe has no atomics between GPUs.
    for (int rank = 0; rank < context.world; ++rank)
      block.release(context.control(rank).stopped_by, context.rank + 1);
    return false;
  }
  return true;
}

/// A collective sends each member two signals.
constexpr uint64_t kEntered = 1, kLeft = 2;

/// Publishes all that the block has written, or has seen written.
template <class Block>
DTPLAN_ON_BLOCK void signal_team(Block& block, const Context& context, uint64_t signal) {
  block.sync();
  for (int member = block.thread(); member < context.team.size; member += block.threads())
    block.release(context.link_to(member).heard, context.link_from(member).passed + signal);
}

/// A peer may be a signal ahead, so the counts only grow and are never reset.
template <class Block>
DTPLAN_ON_BLOCK bool await_team(Block& block, const Context& context, uint64_t signal) {
  bool has_failed = false;
  for (int member = block.thread(); member < context.team.size && !has_failed; member += block.threads()) {
    Link& link = context.link_from(member);
    const uint64_t wanted = link.passed + signal;
    has_failed = !await(block, context, context.team.ranks[member],
                        [&] { return block.acquire(link.heard) >= wanted; });
  }
  return !block.any(has_failed);
}

/// True in the block that gets here last, which then sees all that the others did.
template <class Block>
DTPLAN_ON_BLOCK bool finishes_last(Block& block, const Context& context) {
  block.sync();
  if (block.blocks() == 1) return true;
  uint64_t& finished = context.control(context.rank).finished_blocks;
  const bool is_last =
      block.thread() == 0 && block.count(finished) + 1 == static_cast<uint64_t>(block.blocks());
  if (is_last) finished = 0;
  return block.any(is_last);
}

/// Runs a kernel that all members of the team launch. The first block announces what this rank sends and
/// signals; every block waits for the team and moves its share; the last signals again, and waits until no
/// peer reads this rank's input any more. No block waits for a later one of its own grid, and the members'
/// grids need not be of one size.
template <class Block, class Collective>
DTPLAN_ON_BLOCK void run_collective(Block& block, const Context& context, const Collective& collective,
                                    typename Collective::Shared& shared) {
  const bool spins = context.stage == Stage::whole;
  if (block.index() == 0 && context.stage != Stage::movement) {
    if constexpr (requires { collective.announce(block, context, shared); })
      collective.announce(block, context, shared);
    if (!spins) return;
    signal_team(block, context, kEntered);
  }
  if (!spins || await_team(block, context, kEntered)) collective.move(block, context, shared);
  if (!spins || !finishes_last(block, context)) return;
  // A rank that has given up stays silent, so that no peer takes the collective for done.
  if (!block.any(block.thread() == 0 && block.acquire(context.control(context.rank).stopped_by) != 0))
    signal_team(block, context, kLeft);
  await_team(block, context, kLeft);
  for (int member = block.thread(); member < context.team.size; member += block.threads())
    context.link_from(member).passed += kLeft;
}

/// A kernel is a collective, with move() and perhaps announce(), or else has run().
template <class Block, class Kernel>
DTPLAN_ON_BLOCK void run_kernel(Block& block, const Context& context, const Kernel& kernel,
                                typename Kernel::Shared& shared) {
  if constexpr (requires { kernel.run(block, context); }) {
    kernel.run(block, context);
  } else {
    run_collective(block, context, kernel, shared);
  }
}

}  // namespace dtplan::kernels::symmetric
