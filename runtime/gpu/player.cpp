#include "runtime/gpu/player.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "runtime/cpu/copying.h"
#include "runtime/gpu/fusion.h"

namespace dtplan::runtime::gpu {
namespace {

constexpr int kOverlapCalls = 8;
/// Well under what a stream's queue holds, past which a launch would block.
constexpr int kMostCallsAhead = 160;
constexpr int kCallsBetweenMarks = 32;

}  // namespace

void StandIn::start(const Collective& collective, Memory input, Memory output, const std::string& /*label*/) {
  const Collective::Stretch own = std::ranges::max(collective.sends, {}, &Collective::Stretch::bytes);
  for (const auto& [offset, bytes] : collective.receives) {
    if (const int64_t copied = std::min(bytes, own.bytes); copied > 0)
      device_.copy(output.from(offset), input.from(own.offset), copied, Stream::communication);
    if (collective.reduces()) return;
  }
}

bool StandIn::start_rows(const RowExchange& exchange, Memory input, Memory /*table*/, Memory output,
                         const std::string& /*label*/) {
  if (const int64_t bytes = std::min(exchange.in_rows(), exchange.out_rows()) * exchange.row_bytes; bytes > 0)
    device_.copy(output, input, bytes, Stream::communication);
  return true;
}

Player::Player(Tape& tape, Device& device, Watch watch)
    : tape_(tape),
      device_(device),
      watch_(std::move(watch)),
      is_marked_(tape.calls.size()),
      step_start_(device.new_event()),
      step_end_(device.new_event()) {
  device.compile();
  constexpr int64_t kReserve = int64_t{1} << 29;  // For the libraries' kernels, which load later.
  const int64_t free = device.free_bytes();
  arena_bytes_ = lay_out(tape, kOverlapCalls);
  if (arena_bytes_ + kReserve > free) arena_bytes_ = lay_out(tape, 0);
  if (arena_bytes_ > free) {
    throw MachineError(
        "rank {} needs {} on its GPU, which has {} free; plan with a lower --memory, or use more GPUs",
        watch_.rank, format_bytes(arena_bytes_), format_bytes(free));
  }
  arena_ = device.allocate(arena_bytes_);
  const int calls = count(tape.calls);
  for (int index = 0; index < calls; ++index) {
    const Call& call = tape.calls[index];
    if (call.origin.command == Origin::kSetUp) first_step_call_ = index + 1;
    if (call.waits_for >= 0) is_marked_[call.waits_for] = true;
    if (std::holds_alternative<Collective>(call.work) || std::holds_alternative<RowExchange>(call.work))
      labels_[index] = watch_.describe(call.origin);
    const bool ends_turn = index + 1 == calls ||
                           tape.calls[index + 1].origin.stream() != call.origin.stream() ||
                           std::holds_alternative<HostStep>(tape.calls[index + 1].work);
    if (ends_turn || labels_.contains(index) || index % kCallsBetweenMarks == 0) is_marked_[index] = true;
    starts_.push_back(device.new_event());
    ends_.push_back(device.new_event());
  }
  for (const auto& [host, stored] : tape.uploads) {
    if (host.elements() > 0) device.upload(memory_at(stored.place), host.data(), host.type.bytes());
  }
  if (first_step_call_ == 0) return;
  is_marked_[first_step_call_ - 1] = true;
  StandIn unused(device);
  play(0, first_step_call_, unused, Pass::plain);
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

void Player::catch_up(int index, Transport& transport) {
  using Clock = std::chrono::steady_clock;
  // A transport that times out by itself can name the peer too, so it is given a moment longer.
  const auto patience =
      std::chrono::nanoseconds(watch_.timeout + std::min<Nanoseconds>(watch_.timeout, 1'000'000'000));
  for (; !in_flight_.empty() && in_flight_.front() < index; in_flight_.pop_front()) {
    const Clock::time_point since = Clock::now();
    while (!device_.has_happened(ends_[in_flight_.front()])) {
      transport.check(false);
      if (watch_.has_another_failed) throw Aborted();
      const auto waited = Clock::now() - since;
      if (waited > patience) {
        throw Rejection(
            "{} did not finish on rank {} within {}; a rank has died or hangs, or --timeout is too short",
            watch_.describe(tape_.calls[in_flight_.front()].origin), watch_.rank,
            format_time(watch_.timeout));
      }
      if (waited > std::chrono::microseconds(200)) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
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

void Player::start_rows(int index, const RowExchange& exchange, Transport& transport) {
  const Call& call = tape_.calls[index];
  const Memory input = memory_at(call.reads[0]), table = memory_at(call.reads[1]),
               output = memory_at(call.writes[0]);
  if (exchange.bins == 0 || transport.start_rows(exchange, input, table, output, labels_.at(index))) return;
  catch_up(index, transport);
  std::vector<int64_t> sizes(3 * exchange.chunks());
  device_.download(reinterpret_cast<std::byte*>(sizes.data()), table,
                   std::ssize(sizes) * size_of(DType::int64));
  // A transport knows a group by its ranks in ascending order.
  Group group = exchange.group;
  std::ranges::sort(group);
  const auto place_of = [&](int rank) {
    return static_cast<int>(std::ranges::find(group, rank) - group.begin());
  };
  const std::vector<Collective::Stretch> nothing(group.size());
  for (const RowExchange::Round& round : exchange.rounds(sizes)) {
    Collective collective{Collective::exchange, group, place_of(watch_.rank), DType::uint8, nothing, nothing};
    for (int member = 0; member < count(group); ++member) {
      const int place = place_of(exchange.group[member]);
      collective.sends[place] = {round.sends[member].offset, round.sends[member].bytes};
      collective.receives[place] = {round.receives[member].offset, round.receives[member].bytes};
    }
    transport.start(collective, input, output, labels_.at(index));
  }
}

void Player::start(int index, Transport& transport, Pass pass) {
  const Call& call = tape_.calls[index];
  if (const auto* collective = std::get_if<Collective>(&call.work)) {
    transport.start(*collective, memory_at(call.reads[0]), memory_at(call.writes[0]), labels_.at(index));
  } else if (const auto* exchange = std::get_if<RowExchange>(&call.work)) {
    start_rows(index, *exchange, transport);
  } else if (const auto* step = std::get_if<HostStep>(&call.work)) {
    catch_up(index, transport);
    if (pass != Pass::rehearsal) run_on_host(call, *step);
  } else {
    std::vector<Memory> tensors;
    tensors.reserve(call.reads.size() + call.writes.size());
    for (const Place& place : call.reads) tensors.push_back(memory_at(place));
    for (const Place& place : call.writes) tensors.push_back(memory_at(place));
    std::get<Routine*>(call.work)->start(tensors, memory_at(call.workspace), call.origin.stream());
  }
}

Nanoseconds Player::play(int first, int end, Transport& transport, Pass pass) {
  int last_communication = -1;
  device_.record(step_start_, Stream::compute);
  device_.wait(Stream::communication, step_start_);
  for (int index = first; index < end; ++index) {
    const Call& call = tape_.calls[index];
    const Stream stream = call.origin.stream();
    catch_up(index - kMostCallsAhead, transport);
    if (call.waits_for >= 0) device_.wait(stream, ends_[call.waits_for]);
    if (pass == Pass::profiled && begins_span(index)) device_.record(starts_[index], stream);
    start(index, transport, pass);
    if (is_marked_[index] || (pass == Pass::profiled && begins_span(index + 1)))
      device_.record(ends_[index], stream);
    if (is_marked_[index]) in_flight_.push_back(index);
    if (stream == Stream::communication) last_communication = index;
  }
  if (last_communication >= 0) device_.wait(Stream::compute, ends_[last_communication]);
  device_.record(step_end_, Stream::compute);
  catch_up(end, transport);
  while (!device_.has_happened(step_end_)) std::this_thread::yield();  // All that it follows has ended.
  transport.check(true);
  return device_.time_between(step_start_, step_end_);
}

Nanoseconds Player::play(Transport& transport, Pass pass) {
  return play(first_step_call_, count(tape_.calls), transport, pass);
}

void Player::rehearse() {
  StandIn alone(device_);
  play(alone, Pass::rehearsal);
  if (tape_.fault_buffer < 0) return;
  const std::vector<std::byte> zeros(tape_.buffers[tape_.fault_buffer].bytes);
  device_.upload(memory_at({tape_.fault_buffer, 0}), zeros.data(), std::ssize(zeros));
}

std::vector<Player::Span> Player::spans() {
  std::vector<Span> spans;
  for (int first = first_step_call_, last = first; last < count(tape_.calls); ++last) {
    if (!begins_span(last + 1)) continue;
    spans.push_back({tape_.calls[first].origin, device_.time_between(step_start_, starts_[first]),
                     device_.time_between(starts_[first], ends_[last])});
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
