#include "runtime/gpu/device/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "planner/base/hash.h"
#include "runtime/host/modules.h"

namespace dtplan::runtime::gpu {

std::string Kernel::name() const { return fmt::format("fused_{:016x}", mix(Hash{}(code), threads)); }

std::string Kernel::definition() const {
  return fmt::format("namespace dtplan::kernels {{\nKERNEL({}) {}{}}}\n", threads, name(), code);
}

int64_t Collective::bytes_received() const {
  if (kind == all_reduce) {
    const int64_t elements = receives[member].bytes / size_of(dtype);
    return elements_received_in_all_reduce(group, member, elements) * size_of(dtype);
  }
  int64_t total = -receives[member].bytes;
  for (const Stretch& stretch : receives) total += stretch.bytes;
  return total;
}

int64_t Collective::input_bytes() const {
  int64_t end = 0;
  for (const Stretch& stretch : sends) end = std::max(end, stretch.offset + stretch.bytes);
  return end;
}

std::string to_string(TransportKind kind) {
  return kind == TransportKind::automatic ? "auto" : kind == TransportKind::nccl ? "nccl" : "symmetric";
}

Driver& cuda_driver() {
  static Driver* const driver = [] {
    const std::filesystem::path path = loadable_module("libdtplan_cuda.so");
    if (std::error_code ignored; !std::filesystem::exists(path, ignored))
      throw MachineError(
          "this build has no CUDA backend; where there is nvcc, run this through scripts/dtplan, or build "
          "the target 'programs'");
    void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library == nullptr ? nullptr : ::dlsym(library, "dtplan_cuda_driver");
    if (entry == nullptr) throw MachineError("the CUDA backend cannot be loaded ({})", ::dlerror());
    return reinterpret_cast<Driver* (*)()>(entry)();
  }();
  return *driver;
}

}  // namespace dtplan::runtime::gpu
