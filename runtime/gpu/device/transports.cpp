#include "runtime/gpu/device/transports.h"

#include <algorithm>

namespace dtplan::runtime::gpu {
namespace {

class SymmetricTransport : public Transport {
 public:
  explicit SymmetricTransport(std::unique_ptr<symmetric::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  void start(std::span<const Message> bucket, Stream /*stream*/, const std::string& label) override {
    communicator_->set_label(label);
    for (const auto& [collective, input, output] : bucket) start_one(collective, input, output);
  }

  bool start_rows(const RowExchange& exchange, Memory input, Memory table, Memory output, Stream /*stream*/,
                  const std::string& label) override {
    if (!exchange.fits_kernels()) return false;
    communicator_->set_label(label);
    exchange.run_on(*communicator_, input.data, output.data, reinterpret_cast<const int64_t*>(table.data));
    return true;
  }

  /// Its kernels bound their own waits, so the stream always drains.
  void check(bool is_idle) override {
    if (is_idle) communicator_->check();
  }
  void abort() override { communicator_->abort(); }

 private:
  void start_one(const Collective& collective, Memory input, Memory output) {
    const Group& group = collective.group;
    const int64_t elements = collective.sends[0].bytes / size_of(collective.dtype);
    if (collective.kind == Collective::all_reduce) {
      communicator_->all_reduce(group, input.data, output.data, elements, collective.dtype);
    } else if (collective.kind == Collective::reduce_scatter) {
      communicator_->reduce_scatter(group, input.data, output.data, std::vector(group.size(), elements),
                                    collective.dtype);
    } else {
      communicator_->exchange(group, spans_of(collective.sends, input),
                              spans_of(collective.receives, output));
    }
  }

  static std::vector<symmetric::Span> spans_of(const std::vector<Stretch>& stretches, Memory memory) {
    std::vector<symmetric::Span> spans;
    for (const auto& [offset, bytes] : stretches) spans.push_back({memory.from(offset).data, bytes});
    return spans;
  }

  std::unique_ptr<symmetric::Communicator> communicator_;
};

}  // namespace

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

std::unique_ptr<Transport> symmetric_transport(std::unique_ptr<symmetric::Communicator> communicator) {
  return std::make_unique<SymmetricTransport>(std::move(communicator));
}

}  // namespace dtplan::runtime::gpu
