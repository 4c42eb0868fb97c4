#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "planner/base/text.h"
#include "runtime/host/modules.h"
#include "runtime/mpi/mpi.h"

namespace dtplan::runtime::mpi {
namespace {

std::optional<int64_t> variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : parse_integer(value);
}

/// Whether this process was started from a shell in a Slurm step, and only inherits the step's variables.
/// `salloc` and `srun --pty` run their shell as task 0, with the whole step's count of tasks.
bool is_in_slurm_shell() {
  constexpr int64_t kFirstSpecialStep = 0xFFFFFFF0;  // The interactive, batch and extern steps are above it.
  const int64_t step = variable("SLURM_STEP_ID").value_or(0);
  if (step < 0 || step >= kFirstSpecialStep) return true;
  if (variable("SLURM_PROCID").value_or(0) > 0 || variable("SLURM_TASK_PID") == ::getpid()) return false;
  // Task 0 started this process: it is a shell, or a wrapper round a rank. A rank is given a PMI server to
  // find the others by, and has no terminal, though it inherits SLURM_PTY_PORT if srun was typed in one.
  const bool has_pmi = variable("PMIX_RANK") || variable("PMI_SIZE");
  return !has_pmi || (variable("SLURM_PTY_PORT") && std::ifstream("/dev/tty").is_open());
}

/// How many processes the launcher says that it started.
int64_t launched_processes() {
  if (const auto open_mpi = variable("OMPI_COMM_WORLD_SIZE")) return *open_mpi;
  // Slurm sets PMI_SIZE as MPICH's mpiexec does, but only the latter MPI_LOCALNRANKS.
  const std::optional<int64_t> tasks = variable("SLURM_STEP_NUM_TASKS");
  if (tasks && !variable("MPI_LOCALNRANKS") && is_in_slurm_shell()) return 1;
  return variable("PMI_SIZE").value_or(tasks.value_or(1));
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
