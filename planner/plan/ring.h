#pragma once

#include <memory>
#include <vector>

#include "planner/plan/program.h"

namespace dtplan {

/// Consecutive commands that run together in pieces, so that a collective hides behind the very ops that read
/// or make its tensor: a collective matmul (Wang et al., 2023), or ring attention (Liu et al., 2023).
///
/// Its all-gathers and reduce-scatters are within one group of n ranks, and become n - 1 sends to the next
/// rank. Its ops run n times, each time on one rank's shard of those tensors, while the next is on its way.
/// The pieces act as one more mesh axis, so how an op runs on one is derived like any other split. A result
/// that is sharded along that axis is joined, and a partial one is summed.
///
/// It says nothing of where its commands are, so like layers share one.
struct Ring {
  struct Member {
    std::shared_ptr<const Operation> operation;  ///< Null for a collective.
    /// On `mesh`. For a collective it has one value, the piece that travels.
    ShardedBody sharded;
    /// Attention over some of the keys. Its first two results, the output and the log-sum-exp, are merged as
    /// in online softmax.
    bool merges = false;
    Nanoseconds time = 0;  ///< Over all pieces.

    const Placement& piece(int value = 0) const { return sharded.values[value].made; }
  };

  AxisSet axes;
  Mesh mesh;  ///< See Mesh::with_pieces().
  std::vector<Member> members{};
  bool gathers = false;
  Nanoseconds time = 0, host_time = 0;

  int size() const { return count(members); }
  int pieces() const { return mesh.group_size(axes); }
  /// Of a value that is never whole: the piece in use, and the one on its way.
  int64_t held_bytes(int64_t whole) const { return whole / pieces() * 2; }
};

class RingMaker {
 public:
  /// The arguments must outlive this.
  RingMaker(const CostModel& costs, const Program& program) : costs_(costs), program_(program) {}

  /// Null if these commands, in this order, cannot run as a ring.
  std::shared_ptr<const Ring> make(const std::vector<int>& members);

 private:
  const CostModel& costs_;
  const Program& program_;
  HashMap<std::vector<uint64_t>, std::shared_ptr<const Ring>> known_;
};

void join_ring(const std::shared_ptr<const Ring>& ring, const std::vector<int>& members, Program& program);

/// Sets Program::is_whole, and keeps all that a ring reads until its end. Command::frees must be set.
void mark_ring_values(Program& program);

}  // namespace dtplan
