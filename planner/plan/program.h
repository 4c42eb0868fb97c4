#pragma once

#include <memory>
#include <vector>

#include "planner/cost/cost_model.h"
#include "planner/plan/plan.h"

namespace dtplan {

struct Ring;

/// Where a micro-batch stands in its step.
struct Round {
  bool is_first, is_last;
};

/// A plan with every name resolved and every line priced: all that it takes to simulate or to execute the
/// step. It is SPMD: each rank runs the same commands on its own shards. In a pipeline it runs those of its
/// stages, a segment at a time, as the schedule says.
struct Program : ShardedStep {
  /// A tensor in one placement.
  struct Value {
    TensorId tensor;
    Placement placement;
  };
  struct Collective {
    Move move;
    Nanoseconds time;
    double total_bytes;      ///< Over all ranks.
    bool is_routed = false;  ///< The data decides what moves, so its bytes are an estimate.
  };
  /// What a dtplan.send op does with its result, beside the sender's compute.
  struct Send {
    int to;              ///< The first segment that reads it.
    Nanoseconds time;    ///< 0 between two stages of one rank.
    double total_bytes;  ///< Over all ranks.
  };
  struct Command {
    Instruction::Action action = Instruction::Output{};
    std::vector<int> reads;  ///< Values; kNone for a slot that is not read.
    std::vector<int> writes;
    std::vector<int> frees;                      ///< Values that are not needed after this.
    std::shared_ptr<const ShardedBody> sharded;  ///< For an op.
    Nanoseconds compute = 0;
    std::vector<Collective> collectives;
    /// It runs in the last micro-batch only. Times and bytes are those of one run.
    bool is_once = false;
    bool is_first = false;  ///< It runs in the first micro-batch only, and its result serves them all.
    /// A collective that is sent in one bucket with that of the command before. Its time is what it adds.
    bool joins_bucket = false;
    int segment = 0;
    std::optional<Send> send{};
    /// What the framework takes off the wait for it, which for an op is all or nothing; see
    /// framework_effects.h. It adds to the wait if negative.
    Nanoseconds hidden = 0;
    /// The Ring that it is in, if any, and its place among that ring's commands.
    std::shared_ptr<const Ring> ring{};
    int ring_place = 0;

    template <class Kind>
    const Kind* as() const {
      return std::get_if<Kind>(&action);
    }
    /// Whether it is an op that takes time, unlike a view.
    bool computes() const { return as<Instruction::Op>() != nullptr && !is_view(); }
    bool is_view() const { return as<Instruction::Op>() != nullptr && as<Instruction::Op>()->is_view; }
    int runs(const Graph& graph) const { return is_once || is_first ? 1 : graph.microbatches; }
    bool runs_in(Round round) const { return (round.is_first || !is_first) && (round.is_last || !is_once); }
    Nanoseconds time() const;
    /// The mean that a rank receives, rounded up.
    int64_t comm_bytes(const Mesh& mesh) const;
  };

  /// Commands that one of two micro-batches runs before it gives way to the other.
  struct Turn {
    int begin, end;
    bool is_behind;  ///< It is of the earlier micro-batch.
  };

  std::vector<Value> values{};  ///< The graph's inputs come first.
  std::vector<Command> commands{};
  /// Everything but the lower bound and the floor, which record_program() adds.
  Summary summary{};
  std::vector<std::vector<int>> segments{};  ///< Each one's commands, ascending.
  std::vector<bool> is_whole{};              ///< By value: false if a Ring holds it only in pieces.
  std::vector<Turn> pairing{};               ///< Empty if one micro-batch ends before the next starts.
  Nanoseconds clipping = 0;                  ///< What the framework takes to clip the gradients.

  /// Which of the pipeline's ranks runs a segment; 0 with no pipeline.
  int pipeline_rank_of(int segment) const {
    return step->stages ? step->stages->timetable.rank_of[stage_of(segment)] : 0;
  }
};

/// Throws a Rejection that names the instruction if an op's placements are illegal, a move is not the one
/// step that it claims to be, or an operand or an output was never made.
Program lower(const Plan& plan);

/// The reverse: writes the program's placements, commands and prices into `plan`, with a lower bound of at
/// most `lower_bound`.
void record_program(const Program& program, Nanoseconds lower_bound, Plan& plan);

/// "step 12 (all_gather of 'w')", for messages.
std::string describe_command(const Program& program, int index);

/// Works out all that depends on the order of the commands: what is repeated, when values are freed, the
/// buckets, and the summary but for its count of fallback ops. It may be called again after a reordering.
void add_up(const CostModel& costs, Program& program);

}  // namespace dtplan
