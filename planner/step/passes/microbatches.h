#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// The leading size of the first batch input that has one; 1 if there is none.
int64_t batch_size(const Graph& graph);

struct MicrobatchModel {
  Model model;
  std::vector<bool> is_summed;  ///< By output: whether the step's is the sum of every micro-batch's.
};

/// Gradient accumulation: the step runs as `microbatches` passes over parts of the batch, whose gradients are
/// summed, so that only one part's activations are live at a time.
///
/// This gives the work of one micro-batch: the samples whose number is its index modulo `microbatches`. The
/// inputs stay whole. Throws if the batch does not divide, or an op mixes samples, as a batch norm does.
MicrobatchModel one_microbatch(const Model& model, int microbatches);

}  // namespace dtplan
