#pragma once

#include <set>

#include "runtime/gpu/codegen/fusion.h"
#include "runtime/gpu/record/command_buffer.h"

namespace dtplan::runtime::gpu {

/// Puts calls on a command buffer, and turns expressions into the calls that store them.
class Recorder {
 public:
  Recorder(CommandBuffer& recording, Device& device) : recording_(recording), device_(device) {}

  CallSite site;  ///< Of the calls that follow.

  CommandBuffer& recording() { return recording_; }
  /// Dense, and not yet written.
  Lazy new_tensor(const TensorType& type);
  /// The tensors are stored. False if the device does not take the work.
  bool run(const Work& work, const std::vector<Lazy>& reads, const std::vector<Lazy>& writes);
  void add(decltype(Call::work) work, const std::vector<Lazy>& reads, const std::vector<Lazy>& writes);

  /// Makes each value Stored, in as few kernels as it can. A view stays a view.
  void store(const std::vector<Lazy>& values);
  /// The value itself if it is stored densely or can be, and otherwise a copy.
  Lazy dense(const Lazy& value);
  /// A dense copy, which the caller may write to.
  Lazy copy(const Lazy& value);
  void assign(const Assignment& assignment);
  /// The sum of `term` over the micro-batches so far, in a buffer that they share.
  Lazy accumulate(const Lazy& term, const Lazy& is_first);

 private:
  void resolve(const Lazy& value, std::set<Lazy>& seen);
  void resolve(const Lazy& value);
  void spread_out(const Lazy& fold);
  void compute(std::vector<Lazy> values);
  void launch(const FusedKernel& fused, const std::vector<Assignment>& assignments);
  bool run_at(const Work& work, std::vector<Place> reads, std::vector<Place> writes);
  Place new_buffer(int64_t bytes);

  CommandBuffer& recording_;
  Device& device_;
};

inline const Stored& where_is(const Lazy& stored) { return std::get<Stored>(stored->form); }

}  // namespace dtplan::runtime::gpu
