#pragma once

#include "planner/plan/program.h"
#include "runtime/backend.h"
#include "runtime/check/inputs.h"
#include "runtime/gpu/record/recorder.h"

namespace dtplan::runtime::gpu {

/// Records what the executor asks of it. Its arrays stand for expressions, and what download() gives is
/// filled in only when the command buffer has been replayed. It records one micro-batch, or all of a
/// pipeline's tasks.
class GpuBackend : public Backend {
 public:
  GpuBackend(const Program& program, int rank, CommandBuffer& recording, Device& device)
      : program_(program),
        rank_(rank),
        recorder_(recording, device),
        input_buffers_(program.inputs.size(), -1) {}

  /// This rank's shard of an input, made on the device. upload() lets it through.
  Array seeded(int input, const Seeding& seeding, uint64_t seed);

  Array upload(const Array& host) override;
  Array download(const Array& device) override;
  Array compute(const Launch& launch) override;
  Array redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) override;
  Array exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) override;
  Array transfer(int command, const Array& shard, const TensorType& type, int from, int to) override;
  Array pass_on(const Array& piece, const Group& group, int member) override;
  /// Over all micro-batches, and without the routed rows; see CommandBuffer::Routed.
  int64_t bytes_received() const override { return bytes_received_; }
  Array repeated_index() override;
  void begin_command(int index) override;
  void end_op(const OpSite& op, const std::vector<Array>& operands, std::vector<Array>& made) override;
  void end_command(const std::vector<Array>& operands, std::vector<Array>& made) override;

  /// Whether downloads only keep their buffers alive, and take no host memory.
  bool leaves_outputs_on_device = false;

 private:
  Lazy lower(const Launch& launch, const std::vector<Lazy>& operands);
  Lazy on_host(const Launch& launch, const std::vector<Lazy>& operands);
  /// Null for an empty tensor.
  CommandBuffer::Buffer* buffer_of(const Lazy& stored);
  Array as_input(const Lazy& stored);
  CallSite next_collective(int64_t bytes);
  /// Those that the calls from `first` on receive.
  void count_bytes(size_t first, bool is_once);
  void note_tensors(const std::vector<int>& values, const std::vector<Lazy>& tensors);
  void hand_over(const GraphOutput& output, const Lazy& tensor);
  /// A number in memory. It stays out of a kernel's text, so that calls which differ only in it share one.
  Lazy parameter(int64_t number);
  Lazy varying(std::vector<int64_t> by_microbatch);
  Lazy seed_by_microbatch(uint64_t seed);

  const Program& program_;
  int rank_;
  Recorder recorder_;
  std::set<std::shared_ptr<std::byte>> seeded_;
  std::vector<int> input_buffers_;
  Lazy microbatch_, seed_;  ///< Null until they are needed.
  int first_call_ = 0;      ///< Of this command.
  int collectives_ = 0;     ///< So far in this command.
  int bucket_ = -1;         ///< The call that its collective joins.
  int64_t bytes_received_ = 0;
};

}  // namespace dtplan::runtime::gpu
