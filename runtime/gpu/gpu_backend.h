#pragma once

#include "planner/plan/program.h"
#include "runtime/backend.h"
#include "runtime/gpu/recorder.h"
#include "runtime/inputs.h"

namespace dtplan::runtime::gpu {

/// Records what the executor asks of it. Its arrays stand for expressions, and what download() gives is
/// filled in only when the tape has been played.
class GpuBackend : public Backend {
 public:
  GpuBackend(const Plan& plan, const Program& program, int rank, Tape& tape, Device& device)
      : plan_(plan), program_(program), rank_(rank), recorder_(tape, device) {}

  /// This rank's shard of an input, made on the device. upload() lets it through.
  Array seeded(int input, const Seeding& seeding, uint64_t seed);

  Array upload(const Array& host) override;
  Array download(const Array& device) override;
  Array compute(const Launch& launch) override;
  Array redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) override;
  Array exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) override;
  /// Without the routed rows; see Tape::Routed.
  int64_t bytes_received() const override { return bytes_received_; }
  void begin_command(int index) override;
  void end_command(const std::vector<Array>& operands, std::vector<Array>& made) override;

  /// Whether downloads only keep their buffers alive, and take no host memory.
  bool leaves_outputs_on_device = false;

 private:
  Lazy lower(const Launch& launch, const std::vector<Lazy>& operands);
  Lazy on_host(const Launch& launch, const std::vector<Lazy>& operands);
  Array as_input(const Lazy& stored);
  /// A number in memory. It stays out of a kernel's text, so that calls which differ only in it share one.
  Lazy parameter(int64_t number);

  const Plan& plan_;
  const Program& program_;
  int rank_;
  Recorder recorder_;
  std::set<std::shared_ptr<std::byte>> seeded_;
  int collectives_ = 0;  ///< So far in this command.
  int64_t bytes_received_ = 0;
};

}  // namespace dtplan::runtime::gpu
