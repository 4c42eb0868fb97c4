#include <nvrtc.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>

#include "embedded_headers.h"
#include "planner/base/parallel.h"
#include "runtime/cuda/libraries.h"
#include "runtime/cuda/streams.h"

namespace dtplan::runtime::cuda {
namespace {

void require_success(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) throw MachineError("NVRTC failed: {}", nvrtcGetErrorString(status));
}

/// The newest that NVRTC knows and the GPU can run.
int known_architecture(int architecture) {
  int known = 0;
  require_success(nvrtcGetNumSupportedArchs(&known));
  std::vector<int> all(known);
  require_success(nvrtcGetSupportedArchs(all.data()));
  std::erase_if(all, [&](int other) { return other > architecture; });
  return std::ranges::max(all);
}

template <class Size, class Get>
std::string text_of(nvrtcProgram program, Size size_of_text, Get get) {
  size_t size = 0;
  require_success(size_of_text(program, &size));
  std::string text(size, '\0');
  require_success(get(program, text.data()));
  return text;
}

}  // namespace

std::string compile_kernels(const std::vector<gpu::Kernel>& kernels, int architecture) {
  std::string source =
      "#include \"kernels/fused/nvrtc_standard.h\"\n#include \"kernels/fused/cuda_block.h\"\n";
  if (std::ranges::any_of(kernels, &gpu::Kernel::needs_special_functions))
    source += "#include \"kernels/special.h\"\n";
  for (const gpu::Kernel& kernel : kernels) source += kernel.definition();
  std::vector<const char*> names = {"cmath", "cstdint", "cstring", "numbers"};
  std::vector<const char*> texts(names.size(), "");
  for (const auto& [name, text] : kEmbeddedHeaders) {
    names.push_back(name);
    texts.push_back(text);
  }
  nvrtcProgram program = nullptr;
  require_success(
      nvrtcCreateProgram(&program, source.c_str(), "fused.cu", count(names), texts.data(), names.data()));
  const std::shared_ptr<void> owner(nullptr, [&](void*) { nvrtcDestroyProgram(&program); });
  const int known = known_architecture(architecture);
  const std::string target =
      fmt::format("--gpu-architecture={}_{}", known == architecture ? "sm" : "compute", known);
  // Without contraction, a value that a kernel computes twice has the same bits both times.
  const std::array options = {target.c_str(), "--std=c++20", "--device-as-default-execution-space",
                              "--fmad=false", "-w"};
  const nvrtcResult status = nvrtcCompileProgram(program, count(options), options.data());
  if (status != NVRTC_SUCCESS) {
    const std::string log = text_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    if (status == NVRTC_ERROR_COMPILATION)
      throw std::logic_error("a generated kernel does not compile: " + log);
    throw MachineError("NVRTC failed: {}: {}", nvrtcGetErrorString(status), log.c_str());
  }
  return known == architecture ? text_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                               : text_of(program, nvrtcGetPTXSize, nvrtcGetPTX);
}

std::vector<cudaKernel_t> load_kernels(const std::vector<gpu::Kernel>& kernels, int architecture) {
  constexpr int kMinInBatch = 4;  // Starting the compiler costs about as much as that many.
  static std::mutex mutex;
  static std::map<int, std::map<std::string, cudaKernel_t>> by_architecture;
  const std::lock_guard lock(mutex);
  std::map<std::string, cudaKernel_t>& loaded = by_architecture[architecture];
  std::vector<const gpu::Kernel*> missing;
  std::set<std::string> seen;
  for (const gpu::Kernel& kernel : kernels) {
    if (!loaded.contains(kernel.name()) && seen.insert(kernel.name()).second) missing.push_back(&kernel);
  }
  std::vector<std::vector<gpu::Kernel>> batches(
      std::min<int64_t>(available_threads(), ceil_div(count(missing), kMinInBatch)));
  for (size_t i = 0; i < missing.size(); ++i) batches[i % batches.size()].push_back(*missing[i]);
  std::vector<std::string> images(batches.size());
  parallel_for(count(batches), available_threads(),
               [&](int i) { images[i] = compile_kernels(batches[i], architecture); });
  for (size_t i = 0; i < batches.size(); ++i) {
    cudaLibrary_t library = nullptr;  // It serves every GPU, until the process ends.
    cuda::require_success(
        cudaLibraryLoadData(&library, images[i].data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading kernels");
    for (const gpu::Kernel& kernel : batches[i]) {
      cudaKernel_t handle = nullptr;
      cuda::require_success(cudaLibraryGetKernel(&handle, library, kernel.name().c_str()), "loading kernels");
      loaded.emplace(kernel.name(), handle);
    }
  }
  std::vector<cudaKernel_t> handles;
  for (const gpu::Kernel& kernel : kernels) handles.push_back(loaded.at(kernel.name()));
  return handles;
}

}  // namespace dtplan::runtime::cuda
