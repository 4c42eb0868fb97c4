#include "runtime/gpu/device/loopback.h"

#include <algorithm>

namespace dtplan::runtime::gpu {

void LoopbackTransport::start(std::span<const Message> bucket, Stream stream, const std::string& /*label*/) {
  for (const auto& [collective, input, output] : bucket) {
    const Stretch own = std::ranges::max(collective.sends, {}, &Stretch::bytes);
    for (const auto& [offset, bytes] : collective.receives) {
      if (const int64_t copied = std::min(bytes, own.bytes); copied > 0)
        device_.copy(output.from(offset), input.from(own.offset), copied, stream);
      if (collective.reduces()) break;
    }
  }
}

bool LoopbackTransport::start_rows(const RowExchange& exchange, Memory input, Memory /*table*/, Memory output,
                                   Stream stream, const std::string& /*label*/) {
  if (const int64_t bytes = std::min(exchange.in_rows(), exchange.out_rows()) * exchange.row_bytes; bytes > 0)
    device_.copy(output, input, bytes, stream);
  return true;
}

}  // namespace dtplan::runtime::gpu
