#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "runtime/cpu/ranks.h"
#include "runtime/mpi/library.h"

/// One process a rank, started by mpirun or srun.
namespace dtplan::runtime::mpi {

/// This process's place in the job. One thread at a time may use it, but any may call abort().
class World : public Messenger {
 public:
  World(Library& library, Nanoseconds timeout) : library_(library), timeout_(timeout) {}
  ~World() override;
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  int rank() const override { return library_.rank; }
  int size() const override { return library_.size; }
  /// Among the ranks of this node.
  int local_rank() const { return library_.local_rank; }
  int local_size() const { return library_.local_size; }

  void send(int to, Array message) override;
  Array receive(int from, std::string_view what) override;
  void flush(std::string_view what) override;
  /// Ends this process's waits. The other processes are ended when it exits.
  void abort() override { is_aborted_ = true; }

  /// Gives every rank the results of all.
  std::vector<RankResult> gather_results(const RankResult& mine);
  /// A collective: `bytes` for each rank, which all of them can address, aligned to a page.
  std::vector<std::byte*> share_memory(int64_t bytes);

 private:
  struct Pending {
    Library::Request request;
    int peer;
    std::shared_ptr<const void> buffer;
  };
  void wait_for(Pending pending, std::string_view what);

  Library& library_;
  Nanoseconds timeout_;
  std::atomic<bool> is_aborted_ = false;
  std::deque<Pending> sends_;
  std::deque<Array> to_self_;
};

/// Null unless a launcher started this process as one of several. From then on, if the process exits with an
/// error while others carry on, the whole job is ended with its status.
std::unique_ptr<World> join_launched_job(Nanoseconds timeout);

/// Throws unless the job has a process for each rank of the mesh, and all of them hold this plan.
void check_job(World& world, const Program& program);

/// Runs the program on the CPU as this process's rank. Every process gets every rank's results.
cpu::MeshRun run_as_rank(World& world, const Program& program, const std::vector<Array>& inputs,
                         uint64_t seed, const cpu::RankOptions& options = {});

}  // namespace dtplan::runtime::mpi
