#include "tests/runtime/gpu/double.h"

#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "runtime/gpu/device/transports.h"
#include "runtime/symmetric/cpu_device.h"
#include "tests/runtime/gpu/host_routines.h"
#include "tests/runtime/gpu/support.h"
#ifdef DTPLAN_HAS_NCCL
#include "runtime/cuda/libraries.h"
#endif

namespace dtplan::test {
namespace {

using namespace runtime::gpu;
using runtime::Bootstrap;
using Task = std::function<bool()>;
using Streams = std::array<FakeStream, kStreams>;

class QueuedRoutine : public Routine {
 public:
  QueuedRoutine(Work work, Streams& streams) : work_(std::move(work)), streams_(streams) {}

  int64_t workspace_bytes() const override { return std::holds_alternative<Kernel>(work_) ? 0 : 1000; }
  void start(std::span<const Memory> tensors, Memory workspace, Stream stream) override {
    streams_[static_cast<int>(stream)].tasks.emplace_back(
        [this, workspace, held = Tensors(tensors.begin(), tensors.end())] {
          require_within(workspace, workspace_bytes());
          std::fill_n(workspace.data, workspace_bytes(), std::byte{0xFF});
          std::visit([&](const auto& work) { run_on_host(work, held); }, work_);
          return true;
        });
  }

 private:
  Work work_;
  Streams& streams_;
};

/// Checks each collective's bounds and group. The symmetric kernels run on the caller's thread here, so they
/// are put off until the stream reaches them.
class CheckedTransport : public Transport {
 public:
  CheckedTransport(std::unique_ptr<Transport> inner, TransportSetup setup, Streams& streams,
                   std::shared_ptr<void> heaps = {})
      : heaps_(std::move(heaps)), inner_(std::move(inner)), setup_(std::move(setup)), streams_(streams) {}

  void start(std::span<const Message> bucket, Stream lane, const std::string& label) override {
    FakeStream& stream = start_on(lane);
    stream.inputs = stream.outputs = {};
    for (const auto& [collective, input, output] : bucket) {
      if (std::ranges::count(setup_.groups, collective.group) == 0)
        throw std::logic_error("a group was never set up");
      require_within({nullptr, setup_.largest_input_bytes}, collective.input_bytes());
      require_within(input, collective.input_bytes());
      for (const auto& [offset, bytes] : collective.receives) require_within(output, offset + bytes);
      stream.inputs.push_back(input);
      stream.outputs.push_back(output);
      if (setup_.kind == TransportKind::nccl) continue;
      stream.tasks.emplace_back([this, lane, label, held = collective, from = input, to = output] {
        inner_->start(std::array{Message{held, from, to}}, lane, label);
        inner_->check(true);
        return true;
      });
    }
    if (setup_.kind == TransportKind::nccl) inner_->start(bucket, lane, label);
  }
  bool start_rows(const runtime::RowExchange& exchange, Memory input, Memory table, Memory output,
                  Stream lane, const std::string& label) override {
    require_within({nullptr, setup_.largest_input_bytes}, exchange.in_rows() * exchange.row_bytes);
    require_within(input, exchange.in_rows() * exchange.row_bytes);
    require_within(table, 3 * exchange.chunks() * size_of(DType::int64));
    require_within(output, exchange.out_rows() * exchange.row_bytes);
    if (setup_.kind == TransportKind::nccl || !exchange.fits_kernels())
      return inner_->start_rows(exchange, input, table, output, lane, label);
    start_on(lane).tasks.emplace_back([=, this] {
      inner_->start_rows(exchange, input, table, output, lane, label);
      inner_->check(true);
      return true;
    });
    return true;
  }
  void check(bool is_idle) override { inner_->check(is_idle); }
  void abort() override { inner_->abort(); }

 private:
  FakeStream& start_on(Stream lane) {
    if (lane == Stream::compute || (lane == Stream::network && setup_.kind != TransportKind::nccl))
      throw std::logic_error("a collective is on the wrong stream");
    FakeStream& stream = streams_[static_cast<int>(lane)];
    stream.has_started = true;
    return stream;
  }

  std::shared_ptr<void> heaps_;
  std::unique_ptr<Transport> inner_;
  TransportSetup setup_;
  Streams& streams_;
};

class FakeDevice : public Device {
 public:
  FakeDevice(FakeDriver& driver, int index) : driver_(driver), index_(index) {
    for (FakeStream& stream : streams_) {
      stream.is_broken = index == driver.broken_gpu;
      stream.nccl_calls = &nccl_calls_;
    }
  }
  ~FakeDevice() override {
    const std::lock_guard lock(driver_.mutex);
    driver_.nccl_calls[index_] = nccl_calls_;
    driver_.collective_streams[index_] =
        static_cast<int>(std::ranges::count(streams_, true, &FakeStream::has_started));
  }
  FakeDevice(const FakeDevice&) = delete;
  FakeDevice& operator=(const FakeDevice&) = delete;

  std::string name() const override { return "Double"; }
  std::string identity() const override { return std::to_string(index_); }
  int64_t free_bytes() const override { return driver_.memory_bytes; }
  int64_t total_bytes() const override { return driver_.memory_bytes; }
  int multiprocessors() const override { return 4; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    auto* data = static_cast<std::byte*>(std::aligned_alloc(256, bytes));
    std::memset(data, 0, bytes);
    return {data, std::free};
  }
  void upload(Memory to, const std::byte* from, int64_t bytes) override {
    require_within(to, bytes);
    std::memcpy(to.data, from, bytes);
  }
  void download(std::byte* to, Memory from, int64_t bytes) override {
    require_within(from, bytes);
    std::memcpy(to, from.data, bytes);
  }
  void copy(Memory to, Memory from, int64_t bytes, Stream stream) override {
    for (const Memory& memory : {to, from}) require_within(memory, bytes);
    enqueue(stream, [=] { return std::memmove(to.data, from.data, bytes) != nullptr; });
  }
  void pause(Stream /*stream*/, Nanoseconds /*time*/) override {}

  std::unique_ptr<Routine> prepare(const Work& work) override {
    if (!driver_.has_cudnn &&
        (std::holds_alternative<Attention>(work) || std::holds_alternative<Convolution>(work)))
      return nullptr;
    if (const auto* kernel = std::get_if<Kernel>(&work)) uncompiled_.push_back(*kernel);
    const std::lock_guard lock(driver_.mutex);
    driver_.prepared.push_back(work);
    return std::make_unique<QueuedRoutine>(work, streams_);
  }
  void compile() override { compile_for_host(std::exchange(uncompiled_, {})); }
  std::unique_ptr<Routine> prepare_baseline(const Gemm& gemm) override { return prepare(gemm); }

  Event new_event() override {
    events_.emplace_back();
    return count(events_) - 1;
  }
  void record(Event event, Stream stream) override {
    enqueue(stream, [moment = events_[event] = std::make_shared<Nanoseconds>(0)] {
      *moment = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
      return true;
    });
  }
  void wait(Stream stream, Event event) override {
    enqueue(stream, [moment = recorded(event)] { return *moment != 0; });
  }
  bool has_happened(Event event) override {
    const auto first = static_cast<int>(driver_.favoured);
    while (*recorded(event) == 0 &&
           (advance(first) || advance((first + 1) % kStreams) || advance((first + 2) % kStreams))) {
    }
    if (*recorded(event) == 0) std::this_thread::yield();
    return *recorded(event) != 0;
  }
  Nanoseconds time_between(Event first, Event second) override {
    if (*recorded(first) == 0 || *recorded(second) == 0)
      throw std::logic_error("an event's time was read too early");
    return *recorded(second) - *recorded(first);
  }

  std::unique_ptr<Transport> connect(Bootstrap& ranks, const TransportSetup& setup) override {
#ifdef DTPLAN_HAS_NCCL
    if (setup.kind == TransportKind::nccl) {
      const auto handle = [&](int stream) { return reinterpret_cast<cudaStream_t>(&streams_[stream]); };
      return std::make_unique<CheckedTransport>(
          runtime::cuda::connect_nccl(ranks, setup, {handle(0), handle(1), handle(2)}), setup, streams_);
    }
#endif
    if (!driver_.has_peer_access)
      throw runtime::TransportUnavailable("peer access is not supported", "use --transport nccl");
    static runtime::symmetric::HostHeaps heaps;
    if (ranks.rank() == 0)
      heaps = runtime::symmetric::HostHeaps::allocate(ranks.size(), setup.largest_input_bytes);
    ranks.all_gather(ranks.everyone(), {}, "sharing the heaps");
    return std::make_unique<CheckedTransport>(symmetric_transport(open_on_cpu(heaps, ranks, setup.timeout)),
                                              setup, streams_, heaps.owner);
  }

 private:
  void enqueue(Stream stream, Task task) {
    streams_[static_cast<int>(stream)].tasks.push_back(std::move(task));
  }

  const std::shared_ptr<Nanoseconds>& recorded(Event event) const {
    if (!events_.at(event)) throw std::logic_error("an event was used before it was recorded");
    return events_[event];
  }

  bool advance(int stream) {
    std::deque<Task>& tasks = streams_[stream].tasks;
    const bool is_stuck = index_ == driver_.stuck_gpu && streams_[stream].has_started;
    if (tasks.empty() || is_stuck || !tasks.front()()) return false;
    tasks.pop_front();
    return true;
  }

  FakeDriver& driver_;
  int index_;
  Streams streams_;
  std::vector<std::string> nccl_calls_;
  std::vector<std::shared_ptr<Nanoseconds>> events_;  ///< When the latest record of each happened, or 0.
  std::vector<Kernel> uncompiled_;
};

}  // namespace

bool FakeDriver::has_nccl() const {
#ifdef DTPLAN_HAS_NCCL
  return true;
#else
  return false;
#endif
}

bool FakeDriver::order_launches() {
#ifdef DTPLAN_HAS_NCCL
  return runtime::cuda::order_nccl_launches();
#else
  return false;
#endif
}

std::unique_ptr<Device> FakeDriver::open(int index) { return std::make_unique<FakeDevice>(*this, index); }

std::string FakeDriver::cross_compile(const std::vector<Kernel>& kernels, int architecture) {
  return cuda_driver().cross_compile(kernels, architecture);
}

Driver& driver_under_test() {
  // Each run gets the next stream order, and in turn GPUs of its own (so NCCL) or shared ones.
  static FakeDriver driver;
  static int runs = 0;
  driver.prepared.clear();
  driver.favoured = static_cast<Stream>(++runs % 4 % kStreams);
  driver.gpus = runs % 3 == 0 ? 1 : 64;
  return driver;
}

int default_case_stride() { return 6; }

}  // namespace dtplan::test
