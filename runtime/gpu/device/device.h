#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "planner/base/units.h"
#include "runtime/comm/bootstrap.h"
#include "runtime/gpu/device/work.h"
#include "runtime/row_exchange.h"

/// The interface between the GPU backend's host logic and CUDA. runtime/cuda implements it, and so does the
/// tests' double.
namespace dtplan::runtime::gpu {

/// Collectives that leave the node have a stream of their own, so that they hold up none inside it.
enum class Stream : uint8_t { compute, communication, network };
constexpr int kStreams = 3;

/// Device memory, to the end of its buffer.
struct Memory {
  std::byte* data = nullptr;
  int64_t bytes = 0;

  Memory from(int64_t offset) const { return {data + offset, bytes - offset}; }
};

/// A Work, ready to start.
class Routine {
 public:
  virtual ~Routine() = default;
  virtual int64_t workspace_bytes() const { return 0; }
  virtual void start(std::span<const Memory> tensors, Memory workspace, Stream stream) = 0;
};

/// One rank's part in a collective. Whatever the kind, `sends` and `receives` say in full what moves.
struct Collective {
  /// The first four are the regular cases, in which the pieces are equal and in order. The reductions are
  /// sums, of pieces that all land on one stretch. An all-reduce sends and receives its whole buffer.
  enum Kind : uint8_t { all_gather, reduce_scatter, all_reduce, broadcast, exchange };
  Kind kind;
  Group group;
  int member;  ///< This rank's place in the group.
  DType dtype;
  std::vector<Stretch> sends, receives;  ///< By member, this one included.
  int root = 0;                          ///< The member that a broadcast is from.

  bool reduces() const { return kind == reduce_scatter || kind == all_reduce; }
  int64_t bytes_received() const;
  /// How far into its input it reads.
  int64_t input_bytes() const;
};

struct Message {
  const Collective& collective;
  Memory input, output;
};

/// Runs collectives. Only NCCL's is ever given the network stream.
class Transport {
 public:
  virtual ~Transport() = default;
  /// None of the messages depends on another, so they may go as one. `label` names them in errors.
  virtual void start(std::span<const Message> bucket, Stream stream, const std::string& label) = 0;
  /// False, with nothing started, if it cannot take sizes that lie on the device.
  virtual bool start_rows(const RowExchange& /*exchange*/, Memory /*input*/, Memory /*table*/,
                          Memory /*output*/, Stream /*stream*/, const std::string& /*label*/) {
    return false;
  }
  /// Throws if a collective has failed. It never waits; `is_idle` says that the streams are empty.
  virtual void check(bool is_idle) = 0;
  /// Ends the collectives in flight, so that the streams drain.
  virtual void abort() = 0;
};

enum class TransportKind : uint8_t { automatic, nccl, symmetric };
using dtplan::to_string;
std::string to_string(TransportKind kind);

struct TransportSetup {
  TransportKind kind;  ///< Not `automatic`.
  /// This rank's groups. All ranks list them in one order.
  std::vector<Group> groups;
  int64_t largest_input_bytes;  ///< Over all ranks.
  Nanoseconds timeout;
};

/// One rank's streams and memory on a GPU, for use by the thread that opened it. Failures are MachineErrors.
class Device {
 public:
  using Event = int;
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  /// The same for all who open this GPU, and for no other.
  virtual std::string identity() const = 0;
  virtual int64_t free_bytes() const = 0;
  virtual int64_t total_bytes() const = 0;
  virtual int multiprocessors() const = 0;

  /// Zeroed, and aligned to 256 bytes.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  /// These two return when the copy is done, and must be called with the streams idle.
  virtual void upload(Memory to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(std::byte* to, Memory from, int64_t bytes) = 0;
  virtual void copy(Memory to, Memory from, int64_t bytes, Stream stream) = 0;
  /// Keeps the stream from going on for a while.
  virtual void pause(Stream stream, Nanoseconds time) = 0;

  /// Null for an Attention or a Convolution that no library here takes.
  virtual std::unique_ptr<Routine> prepare(const Work& work) = 0;
  /// Compiles the kernels prepared so far, which cannot start before.
  virtual void compile() = 0;
  /// The same matmul by the vendor's plainest call, for benchmarks to compare with.
  virtual std::unique_ptr<Routine> prepare_baseline(const Gemm& gemm) = 0;

  virtual Event new_event() = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void wait(Stream stream, Event event) = 0;
  virtual bool has_happened(Event event) = 0;
  virtual Nanoseconds time_between(Event first, Event second) = 0;

  /// Every rank calls it together.
  virtual std::unique_ptr<Transport> connect(Bootstrap& ranks, const TransportSetup& setup) = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;
  /// At least 1; throws a MachineError that says why if there is no GPU.
  virtual int device_count() = 0;
  virtual bool has_nccl() const = 0;
  /// Whether two of NCCL's communicators may be in flight on one GPU. If not, they must share a stream.
  virtual bool overlaps_communicators() const = 0;
  /// "CUDA 13.0, NCCL 2.28.9"
  virtual std::string versions() const = 0;
  virtual std::unique_ptr<Device> open(int index) = 0;
  /// The machine code of the kernels for sm_`architecture`. It needs no GPU.
  virtual std::string cross_compile(const std::vector<Kernel>& kernels, int architecture) = 0;
};

/// Loads the CUDA library from beside the binary. Throws a MachineError if it is missing.
Driver& cuda_driver();

}  // namespace dtplan::runtime::gpu
