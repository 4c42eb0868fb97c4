#include "runtime/symmetric/communicator.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "runtime/symmetric/scratch.h"

namespace dtplan::runtime::symmetric {
namespace {

constexpr int64_t kAlignment = 128;

int64_t padded(int64_t bytes) { return ceil_div(std::max<int64_t>(bytes, 1), kAlignment) * kAlignment; }

Span span_of(uint64_t* signal) {
  if (reinterpret_cast<uintptr_t>(signal) % sizeof(uint64_t) != 0)
    throw InputError("a signal word must be aligned to 8 bytes");
  return {reinterpret_cast<std::byte*>(signal), sizeof(uint64_t)};
}

}  // namespace

int64_t heap_bytes_for(int world, int64_t buffer_bytes) {
  // An exchange may stage, and so pad, a piece for each member.
  return kernel::reserved_bytes(world) + padded(buffer_bytes) + 2 * kAlignment * kernel::kMaxTeam;
}

Communicator::Communicator(std::unique_ptr<Device> device, Bootstrap& bootstrap, Nanoseconds timeout)
    : device_(std::move(device)), bootstrap_(bootstrap), timeout_(timeout) {}

Communicator::~Communicator() {
  if (std::uncaught_exceptions() > exceptions_at_start_) abort();
}

void Communicator::abort() {
  device_->stop(rank());
  bootstrap_.abort();
}

std::byte* Communicator::allocate(int64_t bytes) {
  int64_t offset = kernel::reserved_bytes(bootstrap_.size());
  const int64_t capacity = device_->heap_bytes - offset;
  const int64_t size = padded(std::min(bytes, capacity + 1));
  for (const auto& [start, length] : allocations_) {
    if (start - offset >= size) break;
    offset = start + length;
  }
  if (bytes < 0 || offset + size > device_->heap_bytes) {
    throw MachineError("rank {}'s symmetric heap of {} has no room for {} more; open a larger one", rank(),
                       format_bytes(capacity), format_bytes(bytes));
  }
  allocations_.emplace(offset, size);
  return heap() + offset;
}

void Communicator::free(std::byte* buffer) {
  if (!holds(buffer, 0) || allocations_.erase(buffer - heap()) == 0)
    throw InputError("rank {} frees a buffer that its symmetric heap did not give out", rank());
}

bool Communicator::holds(const std::byte* data, int64_t bytes) const {
  const auto offset =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(heap()));
  return bytes >= 0 && offset >= kernel::reserved_bytes(bootstrap_.size()) &&
         offset <= device_->heap_bytes - bytes;
}

Communicator::Grid Communicator::grid_for(int64_t bytes, int max_blocks) const {
  const int least_tile = device_->geometry.least_tile_bytes;
  const int64_t least_tiles = ceil_div(bytes, least_tile);
  const int64_t scale = std::clamp<int64_t>(ceil_div(least_tiles, max_blocks), 1, kernel::kLoadsInFlight);
  return {static_cast<int>(std::clamp<int64_t>(ceil_div(least_tiles, scale), 1, max_blocks)),
          static_cast<int>(scale * least_tile)};
}

kernel::Context Communicator::context_for(std::string_view operation, const Group& group) {
  const std::string name =
      label_.empty() ? std::string(operation) : fmt::format("{} in {}", operation, label_);
  const auto [entry, is_new] = label_ids_.try_emplace(name, count(labels_));
  if (is_new) labels_.push_back(name);
  if (count(group) > kernel::kMaxTeam) {
    throw InputError("{} has {} ranks, and a symmetric-memory team at most {}; use another --transport", name,
                     group.size(), kernel::kMaxTeam);
  }
  kernel::Team team{count(group), member_index(group, rank()), {}};
  if (team.position == team.size)
    throw InputError("rank {} calls {} for a group that it is not in", rank(), name);
  for (int member = 0; member < team.size; ++member) {
    if (group[member] < 0 || group[member] >= bootstrap_.size() ||
        std::ranges::count(group, group[member]) > 1) {
      throw InputError("{} names rank {} twice, or outside the world of {}", name, group[member],
                       bootstrap_.size());
    }
    team.ranks[member] = group[member];
  }
  return {device_->heap_table, device_->heap_bytes,  timeout_, rank(), bootstrap_.size(),
          entry->second,       kernel::Stage::whole, team};
}

void Communicator::run_collective(kernel::Context context, const Kernel& kernel, int blocks) {
  if (device_->geometry.spins) return device_->launch(context, kernel, blocks);
  const auto meet = [&] {
    device_->finish();
    bootstrap_.all_gather({context.team.ranks.begin(), context.team.ranks.begin() + context.team.size}, "",
                          labels_[context.label]);
  };
  const auto* exchange = std::get_if<kernel::Exchange>(&kernel);
  if (exchange != nullptr ? exchange->announces : std::holds_alternative<kernel::VariableExchange>(kernel)) {
    context.stage = kernel::Stage::announcement;
    device_->launch(context, kernel, 1);
  }
  meet();
  context.stage = kernel::Stage::movement;
  device_->launch(context, kernel, blocks);
  meet();
}

void Communicator::copy(std::string_view operation, std::byte* to, Span from, uint64_t* signal,
                        uint64_t value) {
  const int64_t bytes = to == from.data ? 0 : from.bytes;
  if (bytes == 0 && signal == nullptr) return;
  const Grid grid = grid_for(bytes, device_->geometry.max_copy_blocks);
  device_->launch(context_for(operation, {rank()}),
                  kernel::Copy{to, from.data, bytes, grid.tile_bytes, signal, value}, grid.blocks);
}

int64_t Communicator::stage(Span in, Span out, Scratch& scratch) {
  if (holds(in.data, in.bytes) && !overlap(in, out)) return in.data - heap();
  std::byte* staged = scratch.take(in.bytes);
  copy("staging", staged, in);
  return staged - heap();
}

std::byte* Communicator::on_peer(std::string_view operation, Span buffer, int peer) const {
  if (peer < 0 || peer >= bootstrap_.size())
    throw InputError("{} names rank {}, outside the world of {}", operation, peer, bootstrap_.size());
  if (!holds(buffer.data, buffer.bytes))
    throw InputError("{} on rank {} is given {} bytes that are not in the symmetric heap", operation, rank(),
                     buffer.bytes);
  return device_->heaps[peer] + (buffer.data - heap());
}

void Communicator::put(Span buffer, int peer) { copy("put", on_peer("put", buffer, peer), buffer); }

void Communicator::get(Span buffer, int peer) {
  copy("get", buffer.data, {on_peer("get", buffer, peer), buffer.bytes});
}

void Communicator::put_with_signal(Span buffer, uint64_t* signal, uint64_t value, int peer) {
  constexpr std::string_view kName = "put_with_signal";
  copy(kName, on_peer(kName, buffer, peer), buffer,
       reinterpret_cast<uint64_t*>(on_peer(kName, span_of(signal), peer)), value);
}

void Communicator::wait_for_signal(uint64_t* signal, uint64_t value, int peer) {
  on_peer("wait_for_signal", span_of(signal), peer);
  const kernel::Context context = context_for("wait_for_signal", {rank()});
  if (device_->geometry.spins) return device_->launch(context, kernel::AwaitSignal{signal, value, peer}, 1);
  const auto start = std::chrono::steady_clock::now();
  while (device_->poll(signal) != value) {
    if (device_->poll(&reinterpret_cast<kernel::Control*>(heap())->stopped_by) != 0) throw Aborted();
    if (std::chrono::steady_clock::now() - start > std::chrono::nanoseconds(timeout_))
      throw timed_out(labels_[context.label], rank(), peer, timeout_);
    std::this_thread::yield();
  }
}

void Communicator::check() {
  std::byte* record = heap() + offsetof(kernel::Control, fault);
  kernel::Fault fault{};
  device_->read(&fault, record, sizeof fault);
  if (fault.kind == kernel::Fault::none) return;
  const kernel::Fault cleared{};
  device_->write(record, &cleared, sizeof cleared);
  const std::string& name = labels_[fault.label];
  switch (fault.kind) {
    case kernel::Fault::timeout:
      throw timed_out(name, rank(), static_cast<int>(fault.peer), timeout_);
    case kernel::Fault::stopped:
      throw Aborted(fmt::format("{} ended on rank {}, because rank {} gave up", name, rank(), fault.peer));
    case kernel::Fault::peer_refused:
      throw Aborted(
          fmt::format("{} ended on rank {}, because rank {}'s splits are wrong", name, rank(), fault.peer));
    case kernel::Fault::bad_split:
      throw InputError("{}: split {} on rank {} is negative, or runs past the input's {} rows", name,
                       fault.found, rank(), fault.limit);
    case kernel::Fault::overflow:
      throw InputError("{}: the splits need {} rows on rank {}, and its output has {}; give it more", name,
                       fault.found, rank(), fault.limit);
    default:
      throw InputError("{}: rank {} sends {} bytes to rank {}, which expects {}", name, fault.peer,
                       fault.found, rank(), fault.limit);
  }
}

}  // namespace dtplan::runtime::symmetric
