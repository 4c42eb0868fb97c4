#include <dlfcn.h>
#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

#include <chrono>
#include <functional>

#include "runtime/comm/thread_group.h"
#include "tests/runtime/symmetric/gpu_rank.h"
#include "tests/runtime/symmetric/rig.h"

namespace dtplan::test {
namespace {

using runtime::Bootstrap;
using runtime::symmetric::Communicator;
using Work = std::function<void()>;

constexpr Nanoseconds kTimeout = 10'000'000'000;

/// Seconds for one call on every rank at once: the median of five batches, after one to warm up.
double seconds_for(Bootstrap& bootstrap, GpuRank& rank, int calls, const Work& work) {
  std::vector<double> times;
  for (int batch = 0; batch < 6; ++batch) {
    bootstrap.all_gather(bootstrap.everyone(), "", "timing");
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    must(cudaStreamSynchronize(rank.stream));
    bootstrap.all_gather(bootstrap.everyone(), "", "timing");
    if (batch > 0)
      times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    rank.communicator->check();
  }
  std::ranges::sort(times);
  return times[times.size() / 2] / calls;
}

/// Zeros can be faster than real data.
void fill(GpuRank& rank, std::byte* buffer, int64_t bytes) {
  std::mt19937 engine(rank.communicator->rank());
  std::vector<uint32_t> words(1 << 20);
  for (uint32_t& word : words) word = engine() & 0xBBFFBBFFU;  // Finite in every format.
  for (int64_t at = 0; at < bytes; at += 4 << 20)
    rank.communicator->device().write(buffer + at, words.data(), std::min<int64_t>(4 << 20, bytes - at));
}

struct Case {
  std::string_view name;
  double traffic;  ///< The bytes that a rank reads and writes, over those of a copy of the buffer.
  Work work;
};

std::vector<Case> cases_for(Communicator& comm, const Group& team, std::byte* in, std::byte* out,
                            int64_t bytes) {
  constexpr int kExperts = 8;
  constexpr int64_t kRow = 8192;
  const int n = count(team), chunks = n * kExperts;
  const int64_t rows = bytes / kRow;
  Counts splits(n, rows / n);
  splits.insert(splits.end(), chunks, rows / chunks);
  auto* flat = reinterpret_cast<int64_t*>(comm.allocate(6 * chunks * sizeof(int64_t)));
  comm.device().write(reinterpret_cast<std::byte*>(flat), splits.data(), splits.size() * sizeof(int64_t));
  int64_t *routed = flat + n, *received = routed + chunks, *returned = received + 2 * chunks;
  const runtime::symmetric::Rows from{in, rows, kRow}, to{out, rows, kRow};
  const double share = 1.0 / n;
  const auto all_reduce = [=, &comm](DType dtype, Communicator::Shots shots) {
    return [=, &comm] { comm.all_reduce(team, in, out, bytes / size_of(dtype), dtype, {}, shots); };
  };
  const auto reduce_scatter = [=, &comm](DType dtype) {
    return [=, &comm] { comm.reduce_scatter(team, in, out, Counts(n, bytes / size_of(dtype) / n), dtype); };
  };
  std::vector<Case> cases = {
      {"all_to_all", 1,
       [=, &comm] {
         comm.all_to_all(team, {in, bytes}, out);
       }},
      {"all_gather", 1,
       [=, &comm] {
         comm.all_gather(team, {in, bytes / n}, out);
       }},
      {"all_to_all_vdev", 1, [=, &comm] { comm.all_to_all_vdev(team, from, to, flat, returned); }},
      {"all_to_all_vdev_2d", 1,
       [=, &comm] { comm.all_to_all_vdev_2d(team, from, to, routed, received, kExperts); }},
      {"all_to_all_vdev_2d_offset", 1,
       [=, &comm] { comm.all_to_all_vdev_2d_offset(team, from, to, received, returned, kExperts); }},
      {"reduce_scatter float32", (1 + share) / 2, reduce_scatter(DType::float32)},
      {"reduce_scatter bfloat16", (1 + share) / 2, reduce_scatter(DType::bfloat16)},
      {"reduce_scatter float16", (1 + share) / 2, reduce_scatter(DType::float16)},
      {"two-shot all_reduce bfloat16", (3 + share) / 2,
       all_reduce(DType::bfloat16, Communicator::Shots::two)}};
  if (n == 1) return cases;
  const int me = comm.rank(), half = n / 2;
  // The first half of the ranks write to the second, which stays idle.
  cases.push_back({"put", half * share, [=, &comm] {
                     comm.put({in, me < half ? bytes : 0}, (me + half) % n);
                   }});
  cases.push_back({"get", half * share, [=, &comm] {
                     comm.get({in, me < half ? bytes : 0}, (me + half) % n);
                   }});
  return cases;
}

#if __has_include(<nccl.h>)
/// NCCL's all-to-all as grouped sends and receives. NCCL is loaded only if there are GPUs for it.
class NcclRank {
 public:
  explicit NcclRank(Bootstrap& bootstrap) : ranks_(bootstrap.size()) {
    if (library_ == nullptr) throw MachineError("cannot load NCCL: {}", ::dlerror());
    ncclUniqueId id{};
    if (bootstrap.rank() == 0) call<decltype(ncclGetUniqueId)>("ncclGetUniqueId", &id);
    const auto ids =
        bootstrap.all_gather(bootstrap.everyone(), {id.internal, sizeof id.internal}, "starting NCCL");
    std::ranges::copy(ids[0], id.internal);
    call<decltype(ncclCommInitRank)>("ncclCommInitRank", &communicator_, ranks_, id, bootstrap.rank());
  }
  void close() { call<decltype(ncclCommDestroy)>("ncclCommDestroy", communicator_); }

  void all_to_all(std::byte* in, std::byte* out, int64_t piece, cudaStream_t stream) {
    start_();
    for (int peer = 0; peer < ranks_; ++peer) {
      send_(in + peer * piece, piece, ncclUint8, peer, communicator_, stream);
      receive_(out + peer * piece, piece, ncclUint8, peer, communicator_, stream);
    }
    if (end_() != ncclSuccess) throw MachineError("NCCL's all-to-all failed");
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    return library_ == nullptr ? nullptr : reinterpret_cast<Function*>(::dlsym(library_, name));
  }
  template <class Function, class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (find<Function>(name)(arguments...) != ncclSuccess) throw MachineError("{} failed", name);
  }

  int ranks_;
  void* library_ = ::dlopen("libnccl.so.2", RTLD_NOW);
  decltype(ncclGroupStart)* start_ = find<decltype(ncclGroupStart)>("ncclGroupStart");
  decltype(ncclGroupEnd)* end_ = find<decltype(ncclGroupEnd)>("ncclGroupEnd");
  decltype(ncclSend)* send_ = find<decltype(ncclSend)>("ncclSend");
  decltype(ncclRecv)* receive_ = find<decltype(ncclRecv)>("ncclRecv");
  ncclComm_t communicator_ = nullptr;
};
#else
struct NcclRank {
  explicit NcclRank(Bootstrap& /*bootstrap*/) { throw MachineError("this was built without NCCL's header"); }
  void close() {}
  void all_to_all(std::byte* /*in*/, std::byte* /*out*/, int64_t /*piece*/, cudaStream_t /*stream*/) {}
};
#endif

}  // namespace

void time_against_copies(int ranks, int gpus) {
  constexpr int kCalls = 8;
  const int64_t bytes = (int64_t{512} << 20) / (ranks << 16) * (ranks << 16);
  runtime::ThreadGroup(ranks, kTimeout).run([&](Bootstrap& bootstrap) {
    GpuRank rank(bootstrap, gpus, 2 * bytes + (1 << 20), kTimeout);
    Communicator& comm = *rank.communicator;
    std::byte* in = comm.allocate(bytes);
    fill(rank, in, bytes);
    // On several GPUs the kernels are bound by the link, so the copy to match is a peer's.
    const std::vector<std::byte*>& heaps = comm.device().heaps;
    const std::byte* source = heaps[(comm.rank() + 1) % ranks] + (in - heaps[comm.rank()]);
    const double copy = seconds_for(bootstrap, rank, kCalls, [&] {
      must(cudaMemcpyAsync(rank.outside, source, bytes, cudaMemcpyDefault, rank.stream));
    });
    const auto say = [&](const std::string& text) { fmt::print("{}", comm.rank() == 0 ? text : ""); };
    say(fmt::format("# {} ranks on {} GPUs, {} each. cudaMemcpyAsync reads and writes {:.0f} GB/s in all.\n",
                    ranks, std::min(ranks, gpus), format_bytes(bytes), 2e-9 * ranks * bytes / copy));
    say("# Percent of that, on the grid that is used, and then on others (blocks a multiprocessor).\n");
    say(fmt::format("{:<30} {:>9} {:>6} {:>6} {:>6} {:>6} {:>6} {:>6}\n", "#", "us", "used", "1/2", "2", "4",
                    "16", "64"));
    runtime::symmetric::Geometry& geometry = comm.device().geometry;
    const runtime::symmetric::Geometry used = geometry;
    for (const Case& timed : cases_for(comm, bootstrap.everyone(), in, rank.outside, bytes)) {
      geometry = used;
      if (ranks == 1) geometry.max_blocks = geometry.max_copy_blocks;  // It has no one to leave room for.
      const double seconds = seconds_for(bootstrap, rank, kCalls, timed.work);
      say(fmt::format("{:<30} {:>9.1f} {:>6.1f}", timed.name, seconds * 1e6,
                      100 * timed.traffic * copy / seconds));
      for (const int halves : {1, 4, 8, 32, 128}) {
        geometry.max_blocks = geometry.max_copy_blocks = halves * rank.multiprocessors / 2;
        say(fmt::format(" {:>6.1f}",
                        100 * timed.traffic * copy / seconds_for(bootstrap, rank, kCalls, timed.work)));
      }
      say("\n");
    }
  });
}

void time_small_all_to_alls(int ranks, int gpus) {
  constexpr int kCalls = 100;
  constexpr int64_t kLargest = 4 << 20;
  runtime::ThreadGroup(ranks, kTimeout).run([&](Bootstrap& bootstrap) {
    GpuRank rank(bootstrap, gpus, 2 * kLargest, kTimeout);
    Communicator& comm = *rank.communicator;
    const bool shares = ranks > gpus;
    std::optional<NcclRank> nccl;
    if (ranks > 1 && !shares) nccl.emplace(bootstrap);
    std::byte* in_heap = comm.allocate(kLargest);
    std::byte* in = rank.outside + kLargest;
    for (std::byte* buffer : {in_heap, in}) fill(rank, buffer, kLargest);
    const Group team = bootstrap.everyone();
    if (comm.rank() == 0) {
      fmt::print("# all_to_all among {} ranks on {} GPUs, us a call\n", ranks, std::min(ranks, gpus));
      fmt::print("{:<12} {:>12} {:>12} {:>12}\n", "# bytes", "spinning", "and staged",
                 nccl ? "NCCL" : "on the host");
    }
    for (int64_t bytes = 1024; bytes <= kLargest; bytes *= 4) {
      const int64_t piece = bytes / ranks / 16 * 16;
      const auto ours = [&](std::byte* from) -> Work {
        return [&, from] { comm.all_to_all(team, {from, piece * ranks}, rank.outside); };
      };
      const Work theirs = [&] { nccl->all_to_all(in, rank.outside, piece, rank.stream); };
      if (shares) rank.spin_among(ranks);
      comm.device().geometry.spins = true;
      const double spinning = seconds_for(bootstrap, rank, kCalls, ours(in_heap));
      const double staged = seconds_for(bootstrap, rank, kCalls, ours(in));
      comm.device().geometry.spins = false;
      const double other = seconds_for(bootstrap, rank, kCalls, nccl ? theirs : ours(in_heap));
      if (comm.rank() == 0)
        fmt::print("{:<12} {:>12.1f} {:>12.1f} {:>12.1f}\n", piece * ranks, spinning * 1e6, staged * 1e6,
                   other * 1e6);
    }
    if (nccl) nccl->close();
  });
}

}  // namespace dtplan::test
