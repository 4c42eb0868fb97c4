#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "planner/base/text.h"
#include "runtime/host/combining.h"
#include "tests/runtime/gpu/double.h"

// The part of NCCL that dtplan calls, on host memory. It holds its caller to NCCL's rules: a nonblocking call
// takes effect only once it has been polled, point-to-point calls are grouped, and both sides agree on what
// moves.
namespace {

using namespace dtplan;
using test::FakeStream;

struct Message {
  std::string call;
  Array data;
};

std::mutex mutex;
/// By communicator id, sender and receiver.
std::map<std::tuple<int, int, int>, std::deque<Message>> mail;

struct Transfer {
  int peer;
  std::byte* data;
  int64_t bytes;
};

struct Operation {
  ncclComm_t comm = nullptr;
  FakeStream* stream = nullptr;
  std::string call;
  std::vector<Transfer> sends{}, receives{};
  std::optional<DType> summed{};
};

thread_local int group_depth = 0;
/// The open group's collectives, and its sends and receives as one more.
thread_local std::vector<Operation> grouped;
thread_local Operation exchanged;

}  // namespace

struct ncclComm {
  int id, rank, size;
  bool is_starting = true;
  std::vector<Operation> pending{};
  FakeStream* stream = nullptr;
};

namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("NCCL needs that ") + rule);
}

bool try_to_finish(const Operation& operation, int id, int rank) {
  const std::lock_guard lock(mutex);
  std::map<int, size_t> wanted;
  for (const Transfer& from : operation.receives) {
    if (mail[{id, from.peer, rank}].size() < ++wanted[from.peer]) return false;
  }
  std::vector<Array> parts;
  for (const auto& [peer, data, bytes] : operation.receives) {
    std::deque<Message>& queue = mail[{id, peer, rank}];
    require(queue.front().call == operation.call && queue.front().data.type.bytes() == bytes,
            "ranks make matching calls");
    parts.push_back(queue.front().data);
    queue.pop_front();
    if (operation.summed) parts.back().type = {{bytes / size_of(*operation.summed)}, *operation.summed};
    if (bytes > 0)
      std::memcpy(data, (operation.summed ? runtime::combine(parts, {}) : parts.back()).data(), bytes);
  }
  return true;
}

void put_on_stream(const Operation& operation) {
  const int id = operation.comm->id;
  const int rank = operation.comm->rank;
  operation.stream->tasks.emplace_back([=] {
    const std::lock_guard lock(mutex);
    for (const auto& [peer, data, bytes] : operation.sends) {
      const Array copy = Array::allocate({{bytes}, DType::uint8});
      std::copy_n(data, bytes, copy.data());
      mail[{id, rank, peer}].push_back({operation.call, copy});
    }
    return true;
  });
  operation.stream->tasks.emplace_back([=] { return try_to_finish(operation, id, rank); });
}

bool lie_within(const std::vector<Transfer>& transfers, const std::vector<runtime::gpu::Memory>& buffers) {
  return std::ranges::all_of(transfers, [&](const Transfer& transfer) {
    return transfer.bytes == 0 || std::ranges::any_of(buffers, [&](const runtime::gpu::Memory& memory) {
             return transfer.data >= memory.data &&
                    transfer.data + transfer.bytes <= memory.data + memory.bytes;
           });
  });
}

ncclResult_t submit(const std::vector<Operation>& group) {
  std::vector<std::string> calls;
  for (const Operation& operation : group) {
    require(lie_within(operation.sends, operation.stream->inputs) &&
                lie_within(operation.receives, operation.stream->outputs),
            "counts stay within their buffers");
    require(!operation.comm->is_starting && operation.comm->pending.empty(),
            "a communicator is polled before its next call");
    calls.push_back(!operation.call.empty() ? operation.call
                                            : fmt::format("group of {} sends and {} receives",
                                                          operation.sends.size(), operation.receives.size()));
  }
  group[0].stream->nccl_calls->push_back(join(calls, " + "));
  for (const Operation& operation : group) {
    operation.comm->stream = operation.stream;
    operation.comm->pending.push_back(operation);
  }
  return ncclInProgress;
}

DType dtype_of(ncclDataType_t type) {
  static const std::map<ncclDataType_t, DType> kTypes = {
      {ncclInt8, DType::int8},       {ncclInt32, DType::int32},       {ncclInt64, DType::int64},
      {ncclFloat16, DType::float16}, {ncclBfloat16, DType::bfloat16}, {ncclFloat32, DType::float32},
      {ncclFloat64, DType::float64}};
  return kTypes.at(type);
}

std::byte* bytes_at(const void* data) { return static_cast<std::byte*>(const_cast<void*>(data)); }

/// Each member is sent `count` elements. The buffers advance by a piece for each member, or not at all.
ncclResult_t collective(const char* name, const void* in, bool in_advances, void* out, bool out_advances,
                        size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                        int root = -1) {
  const DType dtype = dtype_of(type);
  Operation operation{comm, reinterpret_cast<FakeStream*>(stream),
                      fmt::format("{} {} {} of {}", name, count, to_string(dtype), comm->size)};
  const int64_t bytes = static_cast<int64_t>(count) * size_of(dtype);
  for (int peer = 0; peer < comm->size; ++peer) {
    if (root < 0 || root == comm->rank)
      operation.sends.push_back({peer, bytes_at(in) + (in_advances ? peer * bytes : 0), bytes});
    if (root < 0 || root == peer)
      operation.receives.push_back({peer, bytes_at(out) + (out_advances ? peer * bytes : 0), bytes});
  }
  if (root < 0 && !out_advances) operation.summed = dtype;
  ncclGroupStart();
  grouped.push_back(operation);
  return ncclGroupEnd();
}

ncclResult_t point_to_point(bool is_send, const void* data, size_t count, ncclDataType_t type, int peer,
                            ncclComm_t comm, cudaStream_t stream) {
  require(group_depth > 0, "sends and receives are grouped");
  require(peer >= 0 && peer < comm->size, "a peer is in the communicator");
  exchanged.comm = comm;
  exchanged.stream = reinterpret_cast<FakeStream*>(stream);
  (is_send ? exchanged.sends : exchanged.receives)
      .push_back({peer, bytes_at(data), static_cast<int64_t>(count) * size_of(dtype_of(type))});
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = test::fake_nccl_version != 0 ? test::fake_nccl_version : NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote process exited"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* unique) {
  static int made = 0;
  const std::lock_guard lock(mutex);
  std::memcpy(unique->internal, &++made, sizeof made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t* config) {
  require(config->blocking == 0, "a communicator which may be aborted is nonblocking");
  *comm = new ncclComm{0, rank, size};
  std::memcpy(&(*comm)->id, unique.internal, sizeof(int));
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  *status = std::exchange(comm->is_starting, false) || !comm->pending.empty() ? ncclInProgress : ncclSuccess;
  for (const Operation& operation : std::exchange(comm->pending, {})) put_on_stream(operation);
  if (*status == ncclSuccess && comm->stream != nullptr && comm->stream->is_broken) *status = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->stream != nullptr) comm->stream->nccl_calls->emplace_back("abort");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(--group_depth >= 0, "a group is started before it is ended");
  if (group_depth > 0) return ncclSuccess;
  if (exchanged.comm != nullptr) grouped.push_back(std::exchange(exchanged, {}));
  return grouped.empty() ? ncclSuccess : submit(std::exchange(grouped, {}));
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(true, data, count, type, peer, comm, stream);
}
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(false, data, count, type, peer, comm, stream);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective("all_gather", in, false, out, true, count, type, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*sum*/, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce_scatter", in, true, out, false, count, type, comm, stream);
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("all_reduce", in, false, out, false, count, type, comm, stream);
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("broadcast", in, false, out, false, count, type, comm, stream, root);
}
