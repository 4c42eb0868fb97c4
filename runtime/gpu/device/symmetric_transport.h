#pragma once

#include "runtime/gpu/device/device.h"
#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::gpu {

/// Collectives by the symmetric-memory kernels. The communicator runs on the communication stream.
std::unique_ptr<Transport> symmetric_transport(std::unique_ptr<symmetric::Communicator> communicator);

}  // namespace dtplan::runtime::gpu
