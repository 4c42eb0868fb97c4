#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// The leading size of the first batch input that has one; 1 if there is none.
int64_t batch_size(const Graph& graph);

/// A step that only its counts keep from being split.
class CountsWholeBatch : public InputError {
  using InputError::InputError;
};

struct MicrobatchModel {
  Model model;
  std::vector<bool> is_summed;  ///< By output: whether the step's is the sum of every micro-batch's.
};

/// Gradient accumulation: the step runs as `microbatches` passes over parts of the batch, whose gradients are
/// summed, so that only one part's activations are live at a time.
///
/// This gives the work of one micro-batch: the samples whose number is its index modulo `microbatches`. The
/// inputs stay whole. Throws if the batch does not divide, or an op mixes samples, as a batch norm does.
///
/// A load-balancing loss mixes them too: it multiplies the router's mean probabilities by its counts. With
/// `counts_alone`, each micro-batch takes its own counts, times their number, for the batch's. Those parts of
/// the loss then add up to the mean of the micro-batches' own losses, which is what Megatron-LM trains on.
MicrobatchModel one_microbatch(const Model& model, int microbatches, bool counts_alone = false);

}  // namespace dtplan
