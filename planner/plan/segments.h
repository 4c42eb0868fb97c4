#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// The segment that each command runs in. An op has its node's. A move, a view or a hand-over joins the next
/// op of its stage, except that the update does not keep a collective waiting. With no pipeline, all are 0.
/// Needs Command::is_once.
std::vector<int> segments_of_commands(const Program& program);

/// Sets Command::segment, Program::segments and where each send goes. Throws a Rejection if a stage's ops are
/// not in the order of its passes.
void mark_segments(Program& program);

/// What the ranks do in a step, in an order that all of them can follow. With no pipeline, that is segment 0
/// for each micro-batch.
std::vector<Task> tasks_of(const Program& program);

/// The coordinate on the pipeline's axis of the ranks that hold a tensor; 0 with no pipeline.
int pipeline_rank_of(const ShardedStep& sharded, TensorId tensor);
/// Whether a rank of the whole mesh is one of those.
bool holds(const ShardedStep& sharded, int rank, TensorId tensor);

}  // namespace dtplan
