#include "runtime/gpu/replay/replayer.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "runtime/gpu/codegen/fusion.h"
#include "runtime/gpu/device/loopback.h"
#include "runtime/host/copying.h"

namespace dtplan::runtime::gpu {

Player::Player(Tape& tape, Device& device, Watch watch, int64_t reserved)
    : tape_(tape),
      device_(device),
      watch_(std::move(watch)),
      is_awaited_(tape.calls.size()),
      step_start_(device.new_event()),
      microbatch_start_(device.new_event()),
      step_end_(device.new_event()),
      progress_(tape, device, watch_) {
  device.compile();
  const int64_t free = device.free_bytes();
  size_ = lay_out(tape, true);
  if (size_.bytes + reserved > free) size_ = lay_out(tape, false);
  if (size_.bytes + reserved > free) {
    throw MachineError(
        "rank {} needs {} on its GPU, and {} more for NCCL and the libraries, but it has {} free; plan for "
        "this "
        "GPU with --cluster, or use more GPUs",
        watch_.rank, format_bytes(size_.bytes), format_bytes(reserved), format_bytes(free));
  }
  arena_ = device.allocate(size_.bytes);
  if (tape.microbatches > 1) waits_[0] = waits_of(tape, false);
  waits_[1] = waits_of(tape, true);
  for (const std::vector<Waits>& of_microbatch : waits_) {
    for (const Waits& waits : of_microbatch) {
      for (const int call : waits) {
        if (call >= 0) is_awaited_[call] = true;
      }
    }
  }
  for (int index = 0; index < count(tape.calls); ++index) {
    const Call& call = tape.calls[index];
    if (call.origin.command == Origin::kSetUp) first_step_call_ = index + 1;
    if (call.communicates()) labels_[index] = watch_.describe(call.origin);
    starts_.push_back(device.new_event());
  }
  set_inputs_up();
}

void Player::set_inputs_up() {
  for (const auto& [host, stored] : tape_.uploads) {
    if (host.elements() > 0) device_.upload(memory_at(stored.place), host.data(), host.type.bytes());
  }
  StandIn unused(device_);
  for (int index = 0; index < first_step_call_; ++index) {
    start(index, unused, Pass::plain);
    progress_.started(index, false, unused);
  }
  progress_.drain(unused);
}

Memory Player::memory_at(const Place& place) const {
  if (place.buffer < 0) return {};
  const Tape::Buffer& buffer = tape_.buffers[place.buffer];
  return Memory{arena_.get() + buffer.offset, buffer.bytes}.from(place.offset);
}

bool Player::begins_span(int index) const {
  return index == 0 || index == count(tape_.calls) ||
         tape_.calls[index].origin != tape_.calls[index - 1].origin;
}

void Player::run_on_host(const Call& call, const HostStep& step) {
  std::vector<Array> operands;
  for (size_t i = 0; i < step.operands.size(); ++i) {
    const Array& operand = operands.emplace_back(Array::allocate(step.operands[i]));
    if (operand.elements() > 0)
      device_.download(operand.data(), memory_at(call.reads[i]), operand.type.bytes());
  }
  const Array result =
      at_place([&] { return watch_.describe(call.origin); }, [&] { return step.run(operands); });
  device_.upload(memory_at(call.writes[0]), result.data(), result.type.bytes());
}

std::vector<int64_t> Player::download_table(const RowExchange& exchange, const Place& place) {
  std::vector<int64_t> table(3 * exchange.chunks());
  device_.download(reinterpret_cast<std::byte*>(table.data()), memory_at(place),
                   std::ssize(table) * size_of(DType::int64));
  return table;
}

void Player::start_rows(int index, const RowExchange& exchange, Transport& transport) {
  const Call& call = tape_.calls[index];
  const Memory input = memory_at(call.reads[0]), table = memory_at(call.reads[1]),
               output = memory_at(call.writes[0]);
  const Stream stream = call.origin.stream;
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

void Player::start(int index, Transport& transport, Pass pass) {
  const Call& call = tape_.calls[index];
  if (const auto* bucket = std::get_if<Bucket>(&call.work)) {
    std::vector<Message> messages;
    for (size_t i = 0; i < bucket->size(); ++i)
      messages.push_back({(*bucket)[i], memory_at(call.reads[i]), memory_at(call.writes[i])});
    transport.start(messages, call.origin.stream, labels_.at(index));
  } else if (const auto* exchange = std::get_if<RowExchange>(&call.work)) {
    start_rows(index, *exchange, transport);
  } else if (const auto* step = std::get_if<HostStep>(&call.work)) {
    progress_.drain(transport);
    if (pass != Pass::rehearsal) run_on_host(call, *step);
  } else {
    std::vector<Memory> tensors;
    tensors.reserve(call.reads.size() + call.writes.size());
    for (const Place& place : call.reads) tensors.push_back(memory_at(place));
    for (const Place& place : call.writes) tensors.push_back(memory_at(place));
    std::get<Routine*>(call.work)->start(tensors, memory_at(call.workspace), call.origin.stream);
  }
}

void Player::play_microbatch(bool is_last, Transport& transport, Pass pass) {
  const bool is_profiled = is_last && pass == Pass::profiled;
  device_.record(microbatch_start_, Stream::compute);
  for (const Stream stream : {Stream::communication, Stream::network})
    device_.wait(stream, microbatch_start_);
  for (int index = first_step_call_; index < count(tape_.calls); ++index) {
    const Origin& origin = tape_.calls[index].origin;
    if (origin.is_once && !is_last) continue;
    for (const int call : waits_[is_last ? 1 : 0][index]) {
      if (call >= 0) device_.wait(origin.stream, progress_.end_of(call));
    }
    if (is_profiled && begins_span(index)) device_.record(starts_[index], origin.stream);
    start(index, transport, pass);
    progress_.started(index, is_awaited_[index] || (is_profiled && begins_span(index + 1)), transport);
  }
  progress_.join_streams();
  device_.record(step_end_, Stream::compute);
  progress_.drain(transport);
  while (!device_.has_happened(step_end_)) std::this_thread::yield();  // All that it follows has ended.
  transport.check(true);
}

void Player::count_routed_bytes(bool is_last) {
  for (Tape::Routed& routed : tape_.routed) {
    if ((routed.origin.is_once && !is_last) || routed.exchange.chunks() == 0) continue;
    routed.bytes_received += routed.exchange.bytes_received(download_table(routed.exchange, routed.table));
  }
}

Nanoseconds Player::play(Transport& transport, Pass pass) {
  const int last = tape_.microbatches - 1;
  const int first = pass == Pass::rehearsal ? last : 0;
  for (int microbatch = first; microbatch <= last; ++microbatch) {
    for (const auto& [place, numbers] : tape_.varying)
      device_.upload(memory_at(place), reinterpret_cast<const std::byte*>(&numbers[microbatch]),
                     sizeof(int64_t));
    if (microbatch == first) device_.record(step_start_, Stream::compute);
    play_microbatch(microbatch == last, transport, pass);
    if (pass == Pass::checked) count_routed_bytes(microbatch == last);
  }
  return device_.time_between(step_start_, step_end_);
}

void Player::rehearse() {
  StandIn alone(device_);
  play(alone, Pass::rehearsal);
  set_inputs_up();  // An optimizer has written to them.
  if (tape_.fault_buffer < 0) return;
  const std::vector<std::byte> zeros(tape_.buffers[tape_.fault_buffer].bytes);
  device_.upload(memory_at({tape_.fault_buffer, 0}), zeros.data(), std::ssize(zeros));
}

std::vector<Player::Span> Player::spans() {
  std::vector<Span> spans;
  for (int first = first_step_call_, last = first; last < count(tape_.calls); ++last) {
    if (!begins_span(last + 1)) continue;
    spans.push_back({tape_.calls[first].origin, device_.time_between(microbatch_start_, starts_[first]),
                     device_.time_between(starts_[first], progress_.end_of(last))});
    first = last + 1;
  }
  return spans;
}

void Player::collect() {
  std::vector<IndexFault> faults(tape_.fault_commands.size());
  if (!faults.empty()) {
    const Memory memory = memory_at({tape_.fault_buffer, 0});
    device_.download(reinterpret_cast<std::byte*>(faults.data()), memory, memory.bytes);
  }
  for (size_t i = 0; i < faults.size(); ++i) {
    if (faults[i].has_happened == 0) continue;
    throw InputError("{}: index {} is out of range for a dim of size {}; check the inputs' values",
                     watch_.describe({tape_.fault_commands[i]}), faults[i].index, faults[i].size);
  }
  for (const auto& [host, stored] : tape_.downloads) {
    if (host.elements() == 0) continue;
    if (Expression{stored, host.type}.is_dense()) {
      device_.download(host.data(), memory_at(stored.place), host.type.bytes());
      continue;
    }
    // An output that is a view costs the step nothing, and is put in order here.
    const Indices offsets = cpu::flat_offsets(cpu::everything_in(host.shape()), stored.strides);
    const Array stretch = Array::allocate({{offsets.back() + 1}, host.type.dtype});
    device_.download(stretch.data(), memory_at(stored.place), stretch.type.bytes());
    std::memcpy(host.data(), cpu::take(stretch, {offsets}).data(), host.type.bytes());
  }
}

}  // namespace dtplan::runtime::gpu
