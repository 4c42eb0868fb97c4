#pragma once

#include "runtime/gpu/device/device.h"
#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::gpu {

/// In place of every collective, copies this rank's own data to where the others' would land. Values stay
/// like real ones, and no other rank is needed.
class LoopbackTransport : public Transport {
 public:
  explicit LoopbackTransport(Device& device) : device_(device) {}
  void start(std::span<const Message> bucket, Stream stream, const std::string& label) override;
  bool start_rows(const RowExchange& exchange, Memory input, Memory table, Memory output, Stream stream,
                  const std::string& label) override;
  void check(bool /*is_idle*/) override {}
  void abort() override {}

 private:
  Device& device_;
};

/// Collectives by the symmetric-memory kernels. The communicator runs on the communication stream.
std::unique_ptr<Transport> symmetric_transport(std::unique_ptr<symmetric::Communicator> communicator);

}  // namespace dtplan::runtime::gpu
