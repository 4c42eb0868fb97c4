#include "runtime/ring_run.h"

#include <map>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/shaping.h"
#include "planner/plan/ring.h"
#include "runtime/body_run.h"

namespace dtplan::runtime {
namespace {

/// How many consecutive indices of a rank's shard belong to one piece.
int64_t piece_stride(const Placement& placement) {
  const SubDim& piece = placement.back().sub_dim;
  int64_t stride = piece.unit;
  for (const AxisPlacement& entry : placement) {
    if (entry.is_shard() && entry.sub_dim.dim == piece.dim && entry.sub_dim.period <= piece.unit)
      stride /= entry.sub_dim.size();
  }
  return stride;
}

/// Online softmax: the output and the log-sum-exp over two sets of keys, from those over each.
std::vector<Value> merged_attention(const std::vector<Value>& x) {
  const Value peak = maximum(x[1], x[3]);
  const Value shift = where(equal(peak, -kInfinity), 0, peak);
  const Value first = exp(x[1] - shift), second = exp(x[3] - shift), total = first + second;
  const auto share = [&](Value part) { return unsqueeze(part / where(equal(total, 0), 1, total), -1); };
  return {widen(x[0]) * share(first) + widen(x[2]) * share(second), log(total) + shift};
}

/// In turn t, rank r has the piece of rank r - t, which its neighbour had in the turn before. A ring that
/// only scatters starts one further on, so that it ends with the piece that it need not send.
class RingRun {
 public:
  RingRun(const Program& program, int begin, int rank, Backend& backend,
          const std::function<Array(int)>& shard_of)
      : program_(program),
        ring_(*program.commands[begin].ring),
        begin_(begin),
        rank_(rank),
        own_(member_index(program.mesh.group(rank, ring_.axes), rank)),
        backend_(backend),
        shard_of_(shard_of),
        outcomes_(ring_.size()),
        arriving_(ring_.size()) {}

  std::vector<RingOutcome> run() {
    const int pieces = ring_.pieces();
    for (int turn = 0; turn < pieces; ++turn) {
      piece_ = (own_ + 2 * pieces - turn - (ring_.gathers ? 0 : 1)) % pieces;
      in_hand_.clear();
      // The sends go first, so that all the kernels run beside them.
      for (int place = 0; place < ring_.size(); ++place) {
        if (is_gather(place)) gather(place, turn);
      }
      for (int place = 0; place < ring_.size(); ++place) {
        if (!is_gather(place)) ring_.members[place].operation ? run_piece(place) : scatter(place);
      }
    }
    for (int place = 0; place < ring_.size(); ++place) finish(place);
    return std::move(outcomes_);
  }

 private:
  const Program::Command& command(int place) const { return program_.commands[begin_ + place]; }
  bool is_gather(int place) const {
    const auto* step = command(place).as<Instruction::Redistribution>();
    return step != nullptr && step->move.kind == MoveKind::all_gather;
  }

  template <class Write>
  std::vector<Array> compute(std::vector<Array> operands, Write&& write) {
    std::vector<TensorType> types;
    for (const Array& operand : operands) types.push_back(operand.type);
    Trace trace(types);
    const Body body = trace.finish(write(trace.inputs()));
    return run_locally(body, std::move(operands), program_.mesh, rank_, backend_);
  }

  Array sum(const Array& a, const Array& b, DType dtype) {
    return compute({a, b}, [&](const std::vector<Value>& x) {
      return std::vector{cast(widen(x[0]) + widen(x[1]), dtype)};
    })[0];
  }

  Array taken(const Array& shard, const Placement& placement) {
    if (!placement.back().is_shard()) return shard;
    return compute({shard}, [&](const std::vector<Value>& x) {
      const int dim = placement.back().sub_dim.dim;
      Shape shape = shard.shape();
      shape[dim] /= ring_.pieces();
      const Value apart = unflatten(x[0], dim, {-1, ring_.pieces(), piece_stride(placement)});
      return std::vector{reshape(slice(apart, dim + 1, piece_, piece_ + 1), shape)};
    })[0];
  }

  Array joined(std::vector<Array> pieces, const Placement& placement) {
    return compute(std::move(pieces), [&](std::vector<Value> x) {
      const int dim = placement.back().sub_dim.dim;
      Shape shape = x[0].shape();
      shape[dim] *= ring_.pieces();
      for (Value& piece : x) piece = unflatten(piece, dim, {-1, 1, piece_stride(placement)});
      return std::vector{reshape(concat(x, dim + 1), shape)};
    })[0];
  }

  Array pass_on(int place, const Array& piece) {
    const int64_t before = backend_.bytes_received();
    Array arrived = backend_.pass_on(piece, program_.mesh.group(rank_, ring_.axes), own_);
    outcomes_[place].bytes_received += backend_.bytes_received() - before;
    return arrived;
  }

  void keep(int value, const Array& piece) {
    if (!program_.is_whole[value]) return;
    kept_[value].resize(ring_.pieces());
    kept_[value][piece_] = piece;
  }

  void gather(int place, int turn) {
    backend_.begin_command(begin_ + place);
    const int value = command(place).writes[0];
    keep(value, in_hand_[value] = turn == 0 ? shard_of_(command(place).reads[0]) : arriving_[place]);
    arriving_[place] = turn + 1 < ring_.pieces() ? pass_on(place, in_hand_[value]) : Array{};
  }

  void scatter(int place) {
    backend_.begin_command(begin_ + place);
    const Array& term = in_hand_.at(command(place).reads[0]);
    Array& others = arriving_[place];
    if (piece_ == own_) {
      kept_[command(place).writes[0]] = {term};
    } else {
      others = pass_on(place, others.storage ? sum(others, term, term.type.dtype) : term);
    }
  }

  void run_piece(int place) {
    backend_.begin_command(begin_ + place);
    const Ring::Member& member = ring_.members[place];
    const Body& body = member.operation->body;
    std::vector<Array> operands(body.input_count());
    for (int slot = 0; slot < body.input_count(); ++slot) {
      const int value = command(place).reads[slot];
      if (value != kNone)
        operands[slot] =
            in_hand_.contains(value) ? in_hand_[value] : taken(shard_of_(value), member.piece(slot));
    }
    const int rank = rank_ * ring_.pieces() + piece_;
    std::vector<Array> results = run_body(body, member.sharded, operands, ring_.mesh, rank, backend_);
    backend_.end_op({*member.operation, member.sharded, ring_.mesh, rank}, operands, results);
    const std::vector<int>& writes = command(place).writes;
    if (member.merges && kept_.contains(writes[0])) {
      std::ranges::move(
          compute({kept_[writes[0]][0], kept_[writes[1]][0], results[0], results[1]}, merged_attention),
          results.begin());
    }
    for (int result = 0; result < count(writes); ++result) {
      const AxisPlacement& cut = member.piece(body.results[result]).back();
      Array& made = in_hand_[writes[result]] = std::move(results[result]);
      if (command(place).is_view()) continue;
      if (cut.is_shard()) {
        keep(writes[result], made);
        continue;
      }
      std::vector<Array>& total = kept_[writes[result]];
      total = {cut.is_partial() && !total.empty() ? sum(total[0], made, compute_type(made.type.dtype))
                                                  : made};
      backend_.end_command({}, total);  // A backend that defers sums would keep all their terms.
    }
  }

  void finish(int place) {
    backend_.begin_command(begin_ + place);
    const Ring::Member& member = ring_.members[place];
    for (int result = 0; result < count(command(place).writes); ++result) {
      const int value = command(place).writes[result];
      Array& made = outcomes_[place].made.emplace_back();
      if (command(place).is_view() || !program_.is_whole[value]) continue;
      const Placement& placement =
          member.piece(member.operation ? member.operation->body.results[result] : 0);
      const DType dtype = program_.graph().tensors[program_.values[value].tensor].type.dtype;
      if (!member.operation && !is_gather(place)) {
        made = sum(arriving_[place], kept_[value][0], dtype);
      } else if (placement.back().is_shard()) {
        made = joined(std::move(kept_[value]), placement);
      } else {
        made = compute(kept_[value],
                       [&](const std::vector<Value>& x) { return std::vector{cast(x[0], dtype)}; })[0];
      }
    }
  }

  const Program& program_;
  const Ring& ring_;
  int begin_, rank_, own_;
  Backend& backend_;
  const std::function<Array(int)>& shard_of_;
  std::vector<RingOutcome> outcomes_;
  int piece_ = 0;
  std::vector<Array> arriving_;             ///< By collective: the next piece, or the others' sum for it.
  std::map<int, Array> in_hand_;            ///< By value: this turn's piece.
  std::map<int, std::vector<Array>> kept_;  ///< By value: all its pieces, or the one total so far.
};

}  // namespace

std::vector<RingOutcome> run_ring(const Program& program, int begin, int rank, Backend& backend,
                                  const std::function<Array(int value)>& shard_of) {
  return RingRun(program, begin, rank, backend, shard_of).run();
}

}  // namespace dtplan::runtime
