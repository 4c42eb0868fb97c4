#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>

#include "planner/base/parallel.h"
#include "planner/base/text.h"
#include "tests/runtime/gpu/host_routines.h"
#include "tests/support/fixtures.h"

namespace dtplan::test {
namespace {

using runtime::gpu::Kernel;

struct Compiled {
  int (*launch)(void* call, const runtime::gpu::Memory* arguments, unsigned blocks, unsigned threads,
                bool threads_meet);
  void* call;
};

std::mutex mutex;
std::map<std::string, Compiled> compiled;

/// The kernel, and a function that calls it on an array of arguments.
std::string source_of(const Kernel& kernel) {
  std::vector<std::string> arguments;
  const std::string parameters = kernel.code.substr(0, kernel.code.find('{'));
  for (int i = 0; i <= std::ranges::count(parameters, ','); ++i)
    arguments.push_back(fmt::format("{{a[{0}].data, a[{0}].bytes}}", i));
  return kernel.definition() + fmt::format(
                                   "extern \"C\" void call_{0}(const dtplan::kernels::Checked<void>* a) {{ "
                                   "dtplan::kernels::{0}({1}); }}\n",
                                   kernel.name(), join(arguments, ", "));
}

void* library_of(const std::string& source) {
  const ScratchFolder folder;
  const std::string library = folder / "kernels.so";
  const std::string command = fmt::format(
      "'{}' -std=c++20 -w -shared -fPIC -ffp-contract=off -I'{}' -include tests/runtime/gpu/host_block.h -o "
      "'{}' "
      "'{}'",
      DTPLAN_CXX, source_path("").string(), library, folder.write("kernels.cpp", source).string());
  void* loaded =
      std::system(command.c_str()) == 0 ? ::dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (loaded == nullptr) throw std::logic_error("generated kernels do not compile");
  return loaded;
}

}  // namespace

void compile_for_host(const std::vector<Kernel>& kernels) {
  constexpr int kBatch = 400;
  const std::lock_guard lock(mutex);
  std::vector<std::string> names;
  std::vector<std::string> sources;
  for (const Kernel& kernel : kernels) {
    if (!compiled.emplace(kernel.name(), Compiled{}).second) continue;
    if (names.size() % kBatch == 0) sources.emplace_back();
    names.push_back(kernel.name());
    sources.back() += source_of(kernel);
  }
  std::vector<void*> libraries(sources.size());
  parallel_for(count(sources), available_threads(), [&](int i) { libraries[i] = library_of(sources[i]); });
  for (size_t i = 0; i < names.size(); ++i) {
    void* library = libraries[i / kBatch];
    compiled[names[i]] = {reinterpret_cast<decltype(Compiled::launch)>(::dlsym(library, "launch")),
                          ::dlsym(library, ("call_" + names[i]).c_str())};
  }
}

void run_on_host(const Kernel& kernel, const Tensors& tensors) {
  const Compiled found = [&] {
    const std::lock_guard lock(mutex);
    return compiled.at(kernel.name());
  }();
  const bool threads_meet = kernel.code.find("across_row") != std::string::npos;
  if (found.launch(found.call, tensors.data(), kernel.blocks, kernel.threads, threads_meet) > 0)
    throw std::logic_error("an access is out of bounds or misaligned in " + kernel.definition());
}

}  // namespace dtplan::test
