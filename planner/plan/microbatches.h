#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Loop-invariant code motion, if the step holds its weights: sets Command::is_first on the collectives whose
/// operand depends on parameters alone. A weight that the plan gathers again within one micro-batch is left
/// so, since that was done to save its memory. Needs Command::is_once.
void mark_held_gathers(Program& program);

/// Software pipelining, if the step pairs its micro-batches: sets Program::pairing. One micro-batch's
/// backward pass and the next one's forward pass take turns, and each gives way just before it would wait for
/// experts' rows. The backward pass goes first, to free what the forward pass will take.
void mark_pairing(Program& program);

/// Where the backward pass of a paired program begins.
inline int backward_begin(const Program& program) { return program.pairing.front().begin; }

}  // namespace dtplan
