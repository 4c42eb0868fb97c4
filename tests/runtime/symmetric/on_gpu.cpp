// Checks the symmetric-memory kernels on the GPUs that there are, and times them unless given --no-timing.
// Exits with 1 if anything is wrong, and with 3 if there is no GPU.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "runtime/comm/thread_group.h"
#include "tests/runtime/symmetric/gpu_rank.h"
#include "tests/runtime/symmetric/rig.h"

namespace {

using namespace dtplan;
using namespace dtplan::runtime;
using test::GpuRank;
using test::Rig;

constexpr int64_t kScale = 150'000;
constexpr Nanoseconds kSecond = 1'000'000'000, kTimeout = 5 * kSecond;

/// Two processes, joined by a socket pair.
class ProcessPair : public Bootstrap {
 public:
  ProcessPair(int rank, int socket) : rank_(rank), socket_(socket) {
    const timeval limit{30, 0};
    ::setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  }
  int rank() const override { return rank_; }
  int size() const override { return 2; }
  void abort() override { ::shutdown(socket_, SHUT_RDWR); }

  std::vector<std::string> all_gather(const Group& group, const std::string& mine,
                                      std::string_view /*what*/) override {
    if (group.size() == 1) return {mine};
    const std::string sent = "#" + mine;  // An empty message would read as the end.
    std::string received(4096, '\0');
    if (::send(socket_, sent.data(), sent.size(), MSG_NOSIGNAL) < 0) throw Aborted();
    const ssize_t length = ::recv(socket_, received.data(), received.size(), 0);
    if (length <= 0) throw Aborted();
    std::vector<std::string> texts(2, mine);
    texts[1 - rank_] = received.substr(1, length - 1);
    return texts;
  }

 private:
  int rank_, socket_;
};

int count_gpus() {
  int gpus = 0;
  return cudaGetDeviceCount(&gpus) == cudaSuccess ? gpus : 0;
}

int scenarios_as(Bootstrap& bootstrap, int gpus, bool spins, int seeds) {
  GpuRank rank(bootstrap, gpus, Rig::bytes_for(kScale), kTimeout);
  if (spins && bootstrap.size() > gpus) rank.spin_among(static_cast<int>(ceil_div(bootstrap.size(), gpus)));
  if (!spins) rank.communicator->device().geometry.spins = false;
  bootstrap.all_gather(bootstrap.everyone(), "", "the start");
  const int ran = test::run_scenarios(*rank.communicator, bootstrap.size(), rank.outside, kScale,
                                      1000 * bootstrap.size() + 500 * spins, seeds);
  bootstrap.all_gather(bootstrap.everyone(), "", "the end");
  return ran;
}

/// Rank 1 never comes to a barrier, and either lets rank 0's kernel time out or aborts it.
void missing_rank(int gpus, bool aborts) {
  ThreadGroup(2, kTimeout).run([&](Bootstrap& bootstrap) {
    GpuRank rank(bootstrap, gpus, 1024, aborts ? kTimeout : kSecond / 10);
    rank.spin_among(2);
    if (bootstrap.rank() == 0) rank.communicator->barrier({0, 1});
    bootstrap.all_gather({0, 1}, "", "the launch");
    if (bootstrap.rank() == 1 && aborts) rank.communicator->device().stop(1);
    if (bootstrap.rank() == 0) {
      Rig(*rank.communicator, 2, nullptr, 0, 0)
          .expect_error(
              aborts ? "because rank 1 gave up" : "barrier timed out: rank 0 waited 100.00 ms for rank 1",
              [] {});
    }
    bootstrap.all_gather({0, 1}, "", "the end");
  });
}

/// Carries on past a failure.
class Report {
 public:
  template <class Check>
  void add(const std::string& name, Check&& check) {
    const auto start = std::chrono::steady_clock::now();
    std::string verdict = "ok";
    try {
      check();
    } catch (const Error& error) {
      verdict = fmt::format("FAILED: {}", error.what());
      ++failures;
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    fmt::print("{:<64} {:5.1f} s  {}\n", name, taken.count(), verdict);
    std::fflush(stdout);
  }
  int failures = 0;
};

std::string_view meeting(bool spins) { return spins ? "meeting in the kernels" : "meeting on the host"; }

/// The second process is forked before CUDA starts, which a fork does not survive.
void check_two_processes(Report& report) {
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) != 0)
    throw MachineError("cannot make a socket pair");
  const pid_t child = ::fork();
  if (child < 0) throw MachineError("cannot start a second process");
  const int rank = child == 0 ? 1 : 0;
  ::close(sockets[1 - rank]);
  ProcessPair pair(rank, sockets[rank]);
  const int gpus = count_gpus();
  for (const bool spins : {false, true}) {
    if (gpus == 0) break;
    report.add(fmt::format("process {} of 2, over CUDA IPC, {}", rank, meeting(spins)), [&] {
      try {
        scenarios_as(pair, gpus, spins, 2);
      } catch (const Error&) {
        pair.abort();
        throw;
      }
    });
  }
  if (child == 0) ::_exit(report.failures);
  int status = 0;
  if (::waitpid(child, &status, 0) < 0 || status != 0) ++report.failures;
}

}  // namespace

int main(int argc, char** argv) {
  // Streams that share a hardware queue run in turn, which ranks that spin on one GPU cannot bear.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  Report report;
  check_two_processes(report);
  const int gpus = count_gpus();
  if (gpus == 0) {
    fmt::print(stderr, "there is no CUDA device, so the symmetric-memory kernels were not run on one\n");
    return 3;
  }
  for (const int world : {1, 2, 3, 4, 8}) {
    for (const bool spins : {false, true}) {
      report.add(fmt::format("{} ranks on {} GPUs, {}", world, std::min(world, gpus), meeting(spins)), [&] {
        ThreadGroup(world, kTimeout).run([&](Bootstrap& bootstrap) {
          scenarios_as(bootstrap, gpus, spins, 8);
        });
      });
    }
  }
  report.add("64 ranks, meeting on the host", [&] {
    ThreadGroup(64, 6 * kTimeout).run([&](Bootstrap& bootstrap) {
      GpuRank rank(bootstrap, gpus, Rig::bytes_for(4000), 6 * kTimeout);
      test::run_scenarios(*rank.communicator, 64, rank.outside, 400, 1, 1);
    });
  });
  report.add("a wait times out, and names the rank", [&] { missing_rank(gpus, false); });
  report.add("an abort ends a wait", [&] { missing_rank(gpus, true); });
  if (argc < 2 || std::string_view(argv[1]) != "--no-timing") {
    report.add("bandwidth of one rank", [&] { test::time_against_copies(1, gpus); });
    report.add("bandwidth of several", [&] { test::time_against_copies(gpus > 1 ? gpus : 4, gpus); });
    report.add("small all-to-alls of one rank", [&] { test::time_small_all_to_alls(1, gpus); });
    report.add("small all-to-alls of several",
               [&] { test::time_small_all_to_alls(gpus > 1 ? gpus : 4, gpus); });
  }
  return report.failures == 0 ? 0 : 1;
}
