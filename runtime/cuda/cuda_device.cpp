#include <chrono>
#include <thread>

#include "planner/base/overloaded.h"
#include "runtime/cuda/libraries.h"
#include "runtime/cuda/symmetric.h"
#include "runtime/gpu/device/transports.h"

namespace dtplan::runtime::cuda {
namespace {

using gpu::Memory;
using gpu::Stream;

class CudaDevice : public gpu::Device {
 public:
  explicit CudaDevice(int index) {
    require_success(cudaSetDevice(index), "opening a GPU");
    require_success(cudaGetDeviceProperties(&properties_, index), "opening a GPU");
    if (properties_.major < 8)
      throw MachineError("{} is sm_{}, and dtplan needs sm_80 or later", properties_.name, architecture());
    // A collective's few blocks go first, or every other rank would wait for this one's compute.
    int least = 0;
    int greatest = 0;
    require_success(cudaDeviceGetStreamPriorityRange(&least, &greatest), "making streams");
    require_success(cudaStreamCreateWithPriority(&streams_.compute, cudaStreamNonBlocking, least),
                    "making streams");
    for (cudaStream_t* stream : {&streams_.communication, &streams_.network})
      require_success(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, greatest),
                      "making streams");
  }
  ~CudaDevice() override {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    for (cudaStream_t stream : {streams_.compute, streams_.communication, streams_.network})
      cudaStreamDestroy(stream);
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;

  std::string name() const override { return properties_.name; }
  std::string identity() const override { return {properties_.uuid.bytes, sizeof properties_.uuid.bytes}; }
  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    require_success(cudaMemGetInfo(&free, &total), "asking for free memory");
    return static_cast<int64_t>(free);
  }
  int64_t total_bytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem); }
  int multiprocessors() const override { return properties_.multiProcessorCount; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    void* data = nullptr;
    require_success(cudaMalloc(&data, bytes), "allocating " + format_bytes(bytes));
    std::shared_ptr<std::byte> owner(static_cast<std::byte*>(data), cudaFree);
    finish(cudaMemsetAsync(data, 0, bytes, streams_.compute), "clearing memory");
    return owner;
  }
  void upload(Memory to, const std::byte* from, int64_t bytes) override {
    finish(cudaMemcpyAsync(to.data, from, bytes, cudaMemcpyHostToDevice, streams_.compute),
           "copying to the GPU");
  }
  void download(std::byte* to, Memory from, int64_t bytes) override {
    finish(cudaMemcpyAsync(to, from.data, bytes, cudaMemcpyDeviceToHost, streams_.compute),
           "copying from the GPU");
  }
  void copy(Memory to, Memory from, int64_t bytes, Stream stream) override {
    require_success(cudaMemcpyAsync(to.data, from.data, bytes, cudaMemcpyDeviceToDevice, streams_[stream]),
                    "copying");
  }
  void pause(Stream stream, Nanoseconds time) override {
    const auto sleep = [](void* owned) {
      std::this_thread::sleep_for(
          std::chrono::nanoseconds(*std::unique_ptr<Nanoseconds>(static_cast<Nanoseconds*>(owned))));
    };
    require_success(cudaLaunchHostFunc(streams_[stream], sleep, new Nanoseconds(time)), "pausing a stream");
  }

  std::unique_ptr<gpu::Routine> prepare(const gpu::Work& work) override {
    return std::visit(
        Overloaded{
            [&](const gpu::Kernel& kernel) { return prepare_kernel(kernel); },
            [&](const gpu::Gemm& gemm) { return prepare_gemm(gemm, streams_, cublas_lt_); },
            [&](const gpu::Total& total) { return prepare_total(total, streams_); },
            [&](const gpu::RowScan& scan) { return prepare_scan(scan, streams_); },
            [&](const gpu::TripleSort& sort) { return prepare_sort(sort, streams_); },
            [&](const gpu::Attention& call) { return prepare_attention(call, streams_, cudnn_); },
            [&](const gpu::Convolution& call) { return prepare_convolution(call, streams_, cudnn_); },
        },
        work);
  }
  void compile() override {
    for (cudaKernel_t handle : load_kernels(uncompiled_, architecture())) kernels_.push_back(handle);
    uncompiled_.clear();
  }
  std::unique_ptr<gpu::Routine> prepare_baseline(const gpu::Gemm& gemm) override {
    return prepare_plain_gemm(gemm, streams_, cublas_);
  }

  Event new_event() override {
    events_.push_back(nullptr);
    require_success(cudaEventCreate(&events_.back()), "making an event");
    return count(events_) - 1;
  }
  void record(Event event, Stream stream) override {
    require_success(cudaEventRecord(events_[event], streams_[stream]), "recording an event");
  }
  void wait(Stream stream, Event event) override {
    require_success(cudaStreamWaitEvent(streams_[stream], events_[event]), "joining streams");
  }
  bool has_happened(Event event) override {
    const cudaError_t status = cudaEventQuery(events_[event]);
    if (status != cudaErrorNotReady) require_success(status, "running kernels");
    return status == cudaSuccess;
  }
  Nanoseconds time_between(Event first, Event second) override {
    float milliseconds = 0;
    require_success(cudaEventElapsedTime(&milliseconds, events_[first], events_[second]), "reading a time");
    return static_cast<Nanoseconds>(1e6 * milliseconds);
  }

  std::unique_ptr<gpu::Transport> connect(Bootstrap& ranks, const gpu::TransportSetup& setup) override {
    if (setup.kind == gpu::TransportKind::nccl) return connect_nccl(ranks, setup, streams_);
    return gpu::symmetric_transport(
        open_symmetric(ranks, streams_.communication, {setup.largest_input_bytes, setup.timeout}));
  }

 private:
  int architecture() const { return 10 * properties_.major + properties_.minor; }

  void finish(cudaError_t started, std::string_view doing) const {
    require_success(started, doing);
    require_success(cudaStreamSynchronize(streams_.compute), doing);
  }

  std::unique_ptr<gpu::Routine> prepare_kernel(const gpu::Kernel& kernel) {
    const size_t index = kernels_.size() + uncompiled_.size();
    uncompiled_.push_back(kernel);
    return routine_of(
        streams_, 0,
        [this, index, blocks = dim3(kernel.blocks), threads = dim3(kernel.threads)](
            Tensors tensors, Memory /*workspace*/, cudaStream_t stream) {
          arguments_.clear();
          for (const Memory& tensor : tensors) arguments_.push_back(const_cast<std::byte**>(&tensor.data));
          require_success(cudaLaunchKernel(kernels_.at(index), blocks, threads, arguments_.data(), 0, stream),
                          "launching a kernel");
        });
  }

  cudaDeviceProp properties_{};
  Streams streams_;
  Handle cublas_lt_, cublas_, cudnn_;
  std::vector<cudaEvent_t> events_;
  std::vector<gpu::Kernel> uncompiled_;
  std::vector<cudaKernel_t> kernels_;
  std::vector<void*> arguments_;
};

class CudaDriver : public gpu::Driver {
 public:
  int device_count() override {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
      throw MachineError("this machine has no NVIDIA driver");
    int gpus = 0;
    const cudaError_t status = cudaGetDeviceCount(&gpus);
    if (status != cudaSuccess || gpus == 0)
      throw MachineError("CUDA finds no GPU ({})", cudaGetErrorString(status));
    return gpus;
  }
  bool has_nccl() const override { return !nccl_version().empty(); }
  bool overlaps_communicators() const override { return orders_launches_; }
  std::string versions() const override {
    std::string text = fmt::format("CUDA {}.{}", CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100);
    for (const auto& [library, version] : {std::pair("cuDNN", cudnn_version()), {"NCCL", nccl_version()}})
      text += version.empty() ? fmt::format(", no {}", library) : fmt::format(", {} {}", library, version);
    return text;
  }
  std::unique_ptr<gpu::Device> open(int index) override { return std::make_unique<CudaDevice>(index); }
  std::string cross_compile(const std::vector<gpu::Kernel>& kernels, int architecture) override {
    return compile_kernels(kernels, architecture);
  }

 private:
  bool orders_launches_ = order_nccl_launches();
};

}  // namespace
}  // namespace dtplan::runtime::cuda

/// The one symbol that the binary looks up.
extern "C" dtplan::runtime::gpu::Driver* dtplan_cuda_driver() {
  static dtplan::runtime::cuda::CudaDriver driver;
  return &driver;
}
