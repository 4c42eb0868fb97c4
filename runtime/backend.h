#pragma once

#include <vector>

#include "planner/ir/array.h"
#include "planner/ir/graph.h"
#include "planner/sharding/move.h"
#include "planner/sharding/sharded_body.h"
#include "runtime/host/region.h"
#include "runtime/row_exchange.h"

namespace dtplan::runtime {

/// One primitive on one rank's shards. Whatever depends on position goes by the regions' global indices.
struct Launch {
  const Equation& equation;
  std::vector<Array> operands;
  std::vector<Region> regions;  ///< Parallel to `operands`.
  Region result;
  uint64_t seed;
  int node;  ///< With `seed`, picks the random stream.
};

/// An op on one rank, or on one of its pieces.
struct OpSite {
  const Operation& operation;
  const ShardedBody& sharded;
  const Mesh& mesh;
  int rank;
};

/// What a device must provide for one rank. Backends implement primitives and moves, never operators.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Array upload(const Array& host) = 0;
  virtual Array download(const Array& device) = 0;
  virtual Array compute(const Launch& launch) = 0;
  /// One move of a reshard: from this rank's shard in `from` to its shard in `to`. Every rank of the move's
  /// group must make the same call, in the same order.
  virtual Array redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) = 0;
  /// An all-to-all of the rows of the matrix `rows`, in the sizes that `table` gives; see RowExchange.
  /// Returns a matrix. Every rank of the exchange's group must make the same call, in the same order.
  virtual Array exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) = 0;
  /// For the command's send: takes the shard of type `type` from rank `from` to rank `to`. Both make this
  /// call, in the same order among their others; the sender gives the shard, and the receiver gets it.
  virtual Array transfer(int command, const Array& shard, const TensorType& type, int from, int to) = 0;
  /// One turn of a ring: sends the piece to the next member of the group, and returns that of the one before.
  /// Every member must make the same call, in the same order.
  virtual Array pass_on(const Array& piece, const Group& group, int member) = 0;
  /// The bytes that this rank has received from others so far.
  virtual int64_t bytes_received() const = 0;

  /// A backend that records one micro-batch and replays it returns the int64 scalar that will hold the
  /// micro-batch's index. The executor then issues each command once, with the step's seed, and leaves
  /// gradient accumulation to the backend. Any other backend returns an array with no storage.
  virtual Array repeated_index() { return {}; }

  /// Called before and after each of the program's commands, for a backend that defers work in order to fuse
  /// it; in a ring, many times. end_op() follows an op's primitives. It and end_command() may replace an
  /// array in `made` by one with the same values.
  virtual void begin_command(int /*index*/) {}
  virtual void end_op(const OpSite& /*op*/, const std::vector<Array>& /*operands*/,
                      std::vector<Array>& /*made*/) {}
  virtual void end_command(const std::vector<Array>& /*operands*/, std::vector<Array>& /*made*/) {}
};

}  // namespace dtplan::runtime
