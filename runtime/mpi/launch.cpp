#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "planner/base/text.h"
#include "runtime/modules.h"
#include "runtime/mpi/mpi.h"

namespace dtplan::runtime::mpi {
namespace {

/// How many processes the launcher says that it started. Slurm sets its own count in a batch script too,
/// so the step's is read.
int64_t launched_processes() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return parse_integer(value).value_or(1);
  }
  return 1;
}

Library& start_library(int64_t processes) {
  // MPI's own plugins look for its symbols.
  void* module = ::dlopen(loadable_module("libdtplan_mpi.so").c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* start = module == nullptr ? nullptr : ::dlsym(module, "dtplan_start_mpi");
  if (start == nullptr) {
    throw MachineError(
        "this is one of {} launched processes, but MPI cannot be loaded ({}); install MPI and build "
        "dtplan again, or run it without a launcher",
        processes, ::dlerror());
  }
  return *reinterpret_cast<decltype(&dtplan_start_mpi)>(start)();
}

/// Runs at exit, once any error has been printed. If all ranks fail alike, as on a bad file, they end in
/// good order; one that fails alone takes the others with it.
void leave_job(int status, void* started) {
  Library& library = *static_cast<Library*>(started);
  std::fflush(nullptr);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  for (const Library::Request ending = library.start_ending(); !library.is_done(ending);) {
    if (status != 0 && std::chrono::steady_clock::now() > deadline) return library.kill_job(status);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  library.finish();
}

}  // namespace

std::unique_ptr<World> join_launched_job(Nanoseconds timeout) {
  const int64_t processes = launched_processes();
  if (processes <= 1) return nullptr;
  static Library& library = [&]() -> Library& {
    Library& started = start_library(processes);
#ifdef __GLIBC__
    ::on_exit(leave_job, &started);
#else
    std::atexit([] { leave_job(1, &library); });  // The status is not known, so it is taken for a failure.
#endif
    return started;
  }();
  if (library.size != processes) {
    throw MachineError(
        "{} processes were launched, but MPI joined {}; use the mpirun of the MPI that dtplan was "
        "built with, or 'srun --mpi=pmix'",
        processes, library.size);
  }
  return std::make_unique<World>(library, timeout);
}

}  // namespace dtplan::runtime::mpi
