#pragma once

#include "planner/solver/core/message_passing.h"
#include "planner/solver/core/random.h"

/// Ways to lower a choice's energy that change many nodes at once. `graph` only lends its ports.
namespace dtplan::solver {

/// Picks a random set of nodes with no cycle among them, and gives them their best states given the rest.
void improve_forest(const PairwiseModel& model, const MessagePassing& graph, Random& random, Choice& choice);

/// Takes over each connected part in which `donor` differs and is cheaper.
void fuse(const PairwiseModel& model, const MessagePassing& graph, const Choice& donor, Choice& choice);

}  // namespace dtplan::solver
