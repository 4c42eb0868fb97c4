#include "runtime/gpu/replay/replayer.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "runtime/gpu/codegen/fusion.h"
#include "runtime/gpu/device/transports.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime::gpu {
namespace {

int kind_of(Round round) { return (round.is_first ? 2 : 0) + (round.is_last ? 1 : 0); }

}  // namespace

Replayer::Replayer(CommandBuffer& recording, Device& device, Watch watch, int64_t reserved)
    : recording_(recording),
      device_(device),
      watch_(std::move(watch)),
      is_awaited_(recording.calls.size()),
      step_start_(device.new_event()),
      microbatch_start_(device.new_event()),
      step_end_(device.new_event()),
      progress_(recording, device, watch_) {
  device.compile();
  const int64_t free = device.free_bytes();
  size_ = lay_out(recording, true);
  if (size_.bytes + reserved > free) size_ = lay_out(recording, false);
  if (size_.bytes + reserved > free) {
    throw MachineError(
        "rank {} needs {} on its GPU, and {} more for NCCL and the libraries, but it has {} free; plan for "
        "this "
        "GPU with --cluster, or use more GPUs",
        watch_.rank, format_bytes(size_.bytes), format_bytes(reserved), format_bytes(free));
  }
  arena_ = device.allocate(size_.bytes);
  for (const Round round : {Round{true, true}, {true, false}, {false, false}, {false, true}}) {
    if (recording.microbatches > 1 || (round.is_first && round.is_last))
      waits_[kind_of(round)] = waits_of(recording, round);
  }
  for (const std::vector<Waits>& of_microbatch : waits_) {
    for (const Waits& waits : of_microbatch) {
      for (const int call : waits) {
        if (call >= 0) is_awaited_[call] = true;
      }
    }
  }
  for (int index = 0; index < count(recording.calls); ++index) {
    const Call& call = recording.calls[index];
    if (call.site.command == CallSite::kSetUp) first_step_call_ = index + 1;
    if (call.communicates()) labels_[index] = watch_.describe(call.site);
    starts_.push_back(device.new_event());
  }
  set_inputs_up();
}

void Replayer::set_inputs_up() {
  for (const auto& [host, stored] : recording_.uploads) {
    if (host.elements() > 0) device_.upload(memory_at(stored.place), host.data(), host.type.bytes());
  }
  LoopbackTransport unused(device_);
  for (int index = 0; index < first_step_call_; ++index) {
    start(index, unused, Pass::plain);
    progress_.started(index, false, unused);
  }
  progress_.drain(unused);
}

Memory Replayer::memory_at(const Place& place) const {
  if (place.buffer < 0) return {};
  const CommandBuffer::Buffer& buffer = recording_.buffers[place.buffer];
  return Memory{arena_.get() + buffer.offset, buffer.bytes}.from(place.offset);
}

bool Replayer::begins_span(int index) const {
  return index == 0 || index == count(recording_.calls) ||
         recording_.calls[index].site != recording_.calls[index - 1].site;
}

void Replayer::run_on_host(const Call& call, const HostCall& host) {
  std::vector<Array> operands;
  for (size_t i = 0; i < host.operands.size(); ++i) {
    const Array& operand = operands.emplace_back(Array::allocate(host.operands[i]));
    if (operand.elements() > 0)
      device_.download(operand.data(), memory_at(call.reads[i]), operand.type.bytes());
  }
  const Array result =
      at_place([&] { return watch_.describe(call.site); }, [&] { return host.run(operands); });
  device_.upload(memory_at(call.writes[0]), result.data(), result.type.bytes());
}

std::vector<int64_t> Replayer::download_table(const RowExchange& exchange, const Place& place) {
  std::vector<int64_t> table(3 * exchange.chunks());
  device_.download(reinterpret_cast<std::byte*>(table.data()), memory_at(place),
                   std::ssize(table) * size_of(DType::int64));
  return table;
}

void Replayer::start_rows(int index, const RowExchange& exchange, Transport& transport) {
  const Call& call = recording_.calls[index];
  const Memory input = memory_at(call.reads[0]), table = memory_at(call.reads[1]),
               output = memory_at(call.writes[0]);
  const Stream stream = call.site.stream;
  if (exchange.bins == 0 || transport.start_rows(exchange, input, table, output, stream, labels_.at(index)))
    return;
  progress_.drain(transport);
  const std::vector<int64_t> sizes = download_table(exchange, call.reads[1]);
  // A transport knows a group by its ranks in ascending order.
  Group group = exchange.group;
  std::ranges::sort(group);
  const int own = member_index(group, watch_.rank);
  const std::vector<Stretch> nothing(group.size());
  for (const RowExchange::Round& round : exchange.rounds(sizes)) {
    Collective collective{Collective::exchange, group, own, DType::uint8, nothing, nothing};
    for (int member = 0; member < count(group); ++member) {
      const int place = member_index(group, exchange.group[member]);
      collective.sends[place] = round.sends[member];
      collective.receives[place] = round.receives[member];
    }
    transport.start(std::array{Message{collective, input, output}}, stream, labels_.at(index));
  }
}

void Replayer::start(int index, Transport& transport, Pass pass) {
  const Call& call = recording_.calls[index];
  if (const auto* bucket = std::get_if<CollectiveBatch>(&call.work)) {
    std::vector<Message> messages;
    for (size_t i = 0; i < bucket->size(); ++i)
      messages.push_back({(*bucket)[i], memory_at(call.reads[i]), memory_at(call.writes[i])});
    transport.start(messages, call.site.stream, labels_.at(index));
  } else if (const auto* exchange = std::get_if<RowExchange>(&call.work)) {
    start_rows(index, *exchange, transport);
  } else if (const auto* host = std::get_if<HostCall>(&call.work)) {
    progress_.drain(transport);
    if (pass != Pass::rehearsal) run_on_host(call, *host);
  } else {
    std::vector<Memory> tensors;
    tensors.reserve(call.reads.size() + call.writes.size());
    for (const Place& place : call.reads) tensors.push_back(memory_at(place));
    for (const Place& place : call.writes) tensors.push_back(memory_at(place));
    std::get<Routine*>(call.work)->start(tensors, memory_at(call.workspace), call.site.stream);
  }
}

void Replayer::replay_microbatch(Round round, Transport& transport, Pass pass) {
  const bool is_profiled = round.is_last && pass == Pass::profiled;
  device_.record(microbatch_start_, Stream::compute);
  for (const Stream stream : {Stream::communication, Stream::network})
    device_.wait(stream, microbatch_start_);
  for (int index = first_step_call_; index < count(recording_.calls); ++index) {
    const CallSite& site = recording_.calls[index].site;
    if (!site.runs_in(round)) continue;
    for (const int call : waits_[kind_of(round)][index]) {
      if (call >= 0) device_.wait(site.stream, progress_.end_of(call));
    }
    if (is_profiled && begins_span(index)) device_.record(starts_[index], site.stream);
    start(index, transport, pass);
    progress_.started(index, is_awaited_[index] || (is_profiled && begins_span(index + 1)), transport);
  }
  progress_.join_streams();
  device_.record(step_end_, Stream::compute);
  progress_.drain(transport);
  while (!device_.has_happened(step_end_)) std::this_thread::yield();  // All that it follows has ended.
  transport.check(true);
}

void Replayer::count_routed_bytes(Round round) {
  for (CommandBuffer::Routed& routed : recording_.routed) {
    if (!routed.site.runs_in(round) || routed.exchange.chunks() == 0) continue;
    routed.bytes_received += routed.exchange.bytes_received(download_table(routed.exchange, routed.table));
  }
}

Nanoseconds Replayer::replay(Transport& transport, Pass pass) {
  const int last = recording_.microbatches - 1;
  const int first = pass == Pass::rehearsal ? last : 0;
  for (int microbatch = first; microbatch <= last; ++microbatch) {
    for (const auto& [place, numbers] : recording_.varying)
      device_.upload(memory_at(place), reinterpret_cast<const std::byte*>(&numbers[microbatch]),
                     sizeof(int64_t));
    if (microbatch == first) device_.record(step_start_, Stream::compute);
    // As the simulation's spans do, the profile has every call.
    const Round round{microbatch == first || (microbatch == last && pass == Pass::profiled),
                      microbatch == last};
    replay_microbatch(round, transport, pass);
    if (pass == Pass::checked) count_routed_bytes(round);
  }
  return device_.time_between(step_start_, step_end_);
}

void Replayer::rehearse() {
  LoopbackTransport alone(device_);
  replay(alone, Pass::rehearsal);
  set_inputs_up();  // An optimizer has written to them.
  if (recording_.fault_buffer < 0) return;
  const std::vector<std::byte> zeros(recording_.buffers[recording_.fault_buffer].bytes);
  device_.upload(memory_at({recording_.fault_buffer, 0}), zeros.data(), std::ssize(zeros));
}

std::vector<Replayer::Span> Replayer::spans() {
  std::vector<Span> spans;
  for (int first = first_step_call_, last = first; last < count(recording_.calls); ++last) {
    if (!begins_span(last + 1)) continue;
    spans.push_back({recording_.calls[first].site, device_.time_between(microbatch_start_, starts_[first]),
                     device_.time_between(starts_[first], progress_.end_of(last))});
    first = last + 1;
  }
  return spans;
}

void Replayer::collect() {
  std::vector<IndexFault> faults(recording_.fault_commands.size());
  if (!faults.empty()) {
    const Memory memory = memory_at({recording_.fault_buffer, 0});
    device_.download(reinterpret_cast<std::byte*>(faults.data()), memory, memory.bytes);
  }
  for (size_t i = 0; i < faults.size(); ++i) {
    if (faults[i].has_happened == 0) continue;
    throw InputError("{}: index {} is out of range for a dim of size {}; check the inputs' values",
                     watch_.describe({recording_.fault_commands[i]}), faults[i].index, faults[i].size);
  }
  for (const auto& [host, stored] : recording_.downloads) {
    if (host.elements() == 0) continue;
    if (Expression{stored, host.type}.is_dense()) {
      device_.download(host.data(), memory_at(stored.place), host.type.bytes());
      continue;
    }
    // An output that is a view costs the step nothing, and is put in order here.
    const Indices offsets = flat_offsets(everything_in(host.shape()), stored.strides);
    const Array stretch = Array::allocate({{offsets.back() + 1}, host.type.dtype});
    device_.download(stretch.data(), memory_at(stored.place), stretch.type.bytes());
    std::memcpy(host.data(), take(stretch, {offsets}).data(), host.type.bytes());
  }
}

}  // namespace dtplan::runtime::gpu
