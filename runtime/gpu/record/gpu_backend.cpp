#include "runtime/gpu/record/gpu_backend.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "planner/base/overloaded.h"
#include "planner/plan/timeline.h"
#include "planner/step/training_step.h"
#include "runtime/cpu/primitives.h"
#include "runtime/executor.h"
#include "runtime/gpu/codegen/formulas.h"
#include "runtime/gpu/record/library_ops.h"
#include "runtime/gpu/record/moves.h"
#include "runtime/gpu/record/primitives.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

Array as_array(const Lazy& lazy) { return {lazy->type, std::reinterpret_pointer_cast<std::byte>(lazy)}; }
Lazy as_lazy(const Array& array) { return std::reinterpret_pointer_cast<Expression>(array.storage); }

std::vector<Lazy> as_lazy(const std::vector<Array>& arrays) {
  std::vector<Lazy> values;
  for (const Array& array : arrays) values.push_back(as_lazy(array));
  return values;
}

Lazy uniform(const Lazy& seed, const Lazy& stream, const Region& region) {
  const Lazy offsets = global_offsets(region);
  const TensorType type{offsets->shape(), DType::float64};
  return make({Uniform{}, type, {seed, stream, offsets}});
}

/// A Region that outlives the launch that it was made for.
struct OwnedRegion {
  Shape whole;
  Placement placement;
};

}  // namespace

CommandBuffer::Buffer* GpuBackend::buffer_of(const Lazy& stored) {
  const int buffer = where_is(stored).place.buffer;
  return buffer < 0 ? nullptr : &recorder_.recording().buffers[buffer];
}

Array GpuBackend::as_input(const Lazy& stored) {
  if (CommandBuffer::Buffer* buffer = buffer_of(stored)) buffer->is_kept = true;
  return as_array(stored);
}

Lazy GpuBackend::parameter(int64_t number) {
  return as_lazy(upload(array_of<int64_t>({{}, DType::int64}, {number})));
}

Lazy GpuBackend::varying(std::vector<int64_t> by_microbatch) {
  const Lazy number = recorder_.new_tensor({{}, DType::int64});
  recorder_.recording().varying.push_back({where_is(number).place, std::move(by_microbatch)});
  return as_lazy(as_input(number));
}

Lazy GpuBackend::seed_by_microbatch(uint64_t seed) {
  if (program_.step->stages) return parameter(static_cast<int64_t>(seed));
  std::vector<int64_t> seeds;
  for (int microbatch = 0; !seed_ && microbatch < program_.graph().microbatches; ++microbatch)
    seeds.push_back(static_cast<int64_t>(microbatch_seed(seed, microbatch)));
  return seed_ ? seed_ : seed_ = varying(std::move(seeds));
}

Array GpuBackend::repeated_index() {
  if (program_.step->stages) return {};
  std::vector<int64_t> indices(program_.graph().microbatches);
  std::iota(indices.begin(), indices.end(), 0);
  return as_array(microbatch_ = varying(std::move(indices)));
}

Array GpuBackend::seeded(int input, const Seeding& seeding, uint64_t seed) {
  const TensorType& type = program_.graph().tensors[program_.graph().inputs[input].tensor].type;
  const Lazy unit =
      uniform(parameter(static_cast<int64_t>(seed)), parameter(static_cast<int64_t>(seeding.stream)),
              {type.shape, program_.inputs[input], program_.mesh, rank_});
  const auto number = [](double value) { return real(value, DType::float64); };
  Lazy values = map(Function::add,
                    {number(seeding.low), map(Function::mul, {number(seeding.high - seeding.low), unit})});
  if (!is_floating(type.dtype)) values = map(Function::floor, {values});
  Array array = as_input(recorder_.copy(cast(values, type.dtype)));
  seeded_.insert(array.storage);
  return array;
}

Array GpuBackend::upload(const Array& host) {
  if (seeded_.contains(host.storage)) return host;
  const Lazy stored = recorder_.new_tensor(host.type);
  recorder_.recording().uploads.push_back({host, where_is(stored)});
  return as_input(stored);
}

Array GpuBackend::download(const Array& device) {
  const Stored& stored = where_is(as_lazy(device));
  if (CommandBuffer::Buffer* buffer = buffer_of(as_lazy(device))) buffer->is_output = true;
  if (leaves_outputs_on_device) return {};
  return recorder_.recording()
      .downloads.emplace_back(CommandBuffer::Transfer{Array::allocate(device.type), stored})
      .host;
}

Lazy GpuBackend::on_host(const Launch& launch, const std::vector<Lazy>& operands) {
  HostCall call;
  std::vector<OwnedRegion> regions;
  for (const Lazy& operand : operands) call.operands.push_back(operand->type);
  for (const Region& region : launch.regions) regions.push_back({region.whole, region.placement});
  regions.push_back({launch.result.whole, launch.result.placement});
  call.run = [regions, equation = launch.equation, &mesh = launch.result.mesh, rank = launch.result.rank,
              seed = launch.seed, node = launch.node](std::vector<Array> arrays) {
    const Region result{regions.back().whole, regions.back().placement, mesh, rank};
    Launch again{equation, std::move(arrays), {}, result, seed, node};
    for (size_t i = 0; i + 1 < regions.size(); ++i)
      again.regions.push_back({regions[i].whole, regions[i].placement, mesh, rank});
    return cpu::compute(again);
  };
  const TensorType type = cpu::result_type(launch);
  return deferred(type, [this, call, operands, type] {
    std::vector<Lazy> reads;
    for (const Lazy& operand : operands) reads.push_back(recorder_.dense(operand));
    Lazy result = recorder_.new_tensor(type);
    recorder_.add(call, reads, {result});
    return result;
  });
}

Lazy GpuBackend::lower(const Launch& launch, const std::vector<Lazy>& operands) {
  if (needs_host(launch.equation)) return on_host(launch, operands);
  const TensorType type = cpu::result_type(launch);
  const Shape& shape = type.shape;
  const auto node = [&](const auto& form) { return make({form, type, operands}); };
  const auto elementwise = [&](const auto& form) {
    for (const Lazy& operand : operands) broadcast(operand, shape);  // Throws if the shards do not line up.
    return node(form);
  };
  return std::visit(
      Overloaded{
          [&](const prim::Constant& constant) { return node(constant); },
          [&](const prim::Iota&) { return sequence_along(held_indices(launch.result, 0), 0, 1); },
          [&](const prim::Random& random) {
            const Lazy stream =
                operands.empty() ? parameter(prim::random_stream(launch.node, random.draw)) : operands[0];
            return uniform(seed_by_microbatch(launch.seed), stream, launch.result);
          },
          [&](const prim::Map& form) { return elementwise(form); },
          [&](const prim::Cast& form) { return elementwise(form); },
          [&](const prim::Bitcast& form) { return node(form); },
          [&](const prim::Reshape&) { return reshape(operands[0], shape); },
          [&](const prim::Transpose& form) { return transpose(operands[0], form.order); },
          [&](const prim::Broadcast&) { return broadcast(operands[0], shape); },
          [&](const prim::Slice& form) {
            return slice(operands[0], form.dim, launch.regions[0].slice_start(form.dim, form.start),
                         shape[form.dim], form.step);
          },
          [&](const prim::Concat& form) { return concat(recorder_, operands, form.dim); },
          [&](const prim::Reduce& form) { return reduce(operands[0], form.reduction, form.dims); },
          [&](const prim::Scan& form) { return scan(recorder_, form, operands[0]); },
          [&](const prim::Sort& form) { return argsort(recorder_, form, operands[0]); },
          [&](const prim::Contract& form) { return contract(recorder_, form, operands[0], operands[1]); },
          [&](const prim::Gather& form) { return gather(form, operands, launch.regions[0], shape); },
          [&](const prim::Scatter& form) { return scatter(recorder_, form, operands, launch.result); },
          [](const auto&) -> Lazy { throw std::logic_error("a primitive has no GPU kernel"); },
      },
      launch.equation.primitive);
}

Array GpuBackend::compute(const Launch& launch) {
  constexpr int kDeepest = 96;  // Bounds the size of a kernel, and so the time to compile it.
  const Lazy value = lower(launch, as_lazy(launch.operands));
  if (value->depth > kDeepest) recorder_.store({value});
  return as_array(value);
}

CallSite GpuBackend::next_collective(int64_t bytes) {
  CallSite site = recorder_.site;
  // A ragged all-to-all is one collective to the plan, and two calls here.
  site.collective = std::min(collectives_++, count(program_.commands[site.command].collectives) - 1);
  site.bytes = bytes;
  const AxisSet axes = program_.commands[site.command].collectives.at(site.collective).move.axes;
  const bool leaves_node = lane_of(axes, program_.mesh, program_.cluster) == Lane::network;
  site.stream =
      leaves_node && recorder_.recording().uses_network_stream ? Stream::network : Stream::communication;
  return site;
}

Array GpuBackend::redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) {
  const Lazy value = as_lazy(shard);
  if (!move.is_collective()) return as_array(move_locally(recorder_, value, move.axes, from, to));
  if (value) recorder_.store({value});
  const CallSite outer = recorder_.site;
  const int64_t elements = std::max(element_count(from.shape()), element_count(to.shape()));
  recorder_.site = next_collective(elements * size_of(shard.type.dtype));
  const size_t first = recorder_.recording().calls.size();
  const Lazy result = move_across(recorder_, value, shard.type.dtype, move, from, to);
  count_bytes(first, outer.is_once || outer.is_first);
  recorder_.site = outer;
  return as_array(result);
}

void GpuBackend::count_bytes(size_t first, bool is_once) {
  const CommandBuffer& recording = recorder_.recording();
  for (size_t index = first; index < recording.calls.size(); ++index) {
    if (const auto* bucket = std::get_if<CollectiveBatch>(&recording.calls[index].work))
      bytes_received_ += bucket->front().bytes_received() * (is_once ? 1 : recording.microbatches);
  }
}

Array GpuBackend::pass_on(const Array& piece, const Group& group, int member) {
  const Lazy input = recorder_.dense(as_lazy(piece));
  const Lazy output = recorder_.new_tensor(piece.type);
  const int members = count(group);
  std::vector<Stretch> sends(members), arrivals(members);
  sends[(member + 1) % members].bytes = arrivals[(member + members - 1) % members].bytes = piece.type.bytes();
  const CallSite outer = recorder_.site;
  const size_t first = recorder_.recording().calls.size();
  recorder_.site = next_collective(piece.type.bytes());
  recorder_.add(CollectiveBatch{{Collective::exchange, group, member, piece.type.dtype, sends, arrivals}},
                {input}, {output});
  count_bytes(first, false);
  recorder_.site = outer;
  return as_array(output);
}

Array GpuBackend::exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) {
  const Lazy input = recorder_.dense(as_lazy(rows));
  const Lazy sizes = recorder_.dense(as_lazy(table));
  const Lazy output = recorder_.new_tensor({{exchange.out_rows(), rows.shape()[1]}, rows.type.dtype});
  const CallSite outer = recorder_.site;
  recorder_.site = next_collective(std::min(rows.type.bytes(), output->type.bytes()));
  recorder_.add(exchange, {input, sizes}, {output});
  recorder_.site = outer;
  if (CommandBuffer::Buffer* buffer = buffer_of(sizes); buffer != nullptr && !leaves_outputs_on_device) {
    buffer->is_output = true;
    recorder_.recording().routed.push_back({outer, exchange, where_is(sizes).place});
  }
  return as_array(output);
}

Array GpuBackend::transfer(int command, const Array& shard, const TensorType& type, int from, int to) {
  const bool receives = rank_ == to;
  const Group group = {std::min(from, to), std::max(from, to)};
  const int member = member_index(group, rank_);
  std::vector<Stretch> sends(2), arrivals(2);
  (receives ? arrivals : sends)[1 - member].bytes = type.bytes();
  const TensorType nothing{{0}, type.dtype};
  const Lazy input = receives ? recorder_.new_tensor(nothing) : recorder_.dense(as_lazy(shard));
  const Lazy output = recorder_.new_tensor(receives ? type : nothing);
  recorder_.site = {
      .command = command,
      .bytes = type.bytes(),
      .stream = recorder_.recording().uses_network_stream ? Stream::network : Stream::communication};
  recorder_.add(CollectiveBatch{{Collective::exchange, group, member, type.dtype, sends, arrivals}}, {input},
                {output});
  bucket_ = -1;
  bytes_received_ += output->type.bytes();
  note_tensors(program_.commands[command].writes, {output});
  return as_array(output);
}

void GpuBackend::begin_command(int index) {
  const Program::Command& command = program_.commands[index];
  recorder_.site = {.command = index, .is_once = command.is_once, .is_first = command.is_first};
  collectives_ = 0;
  first_call_ = count(recorder_.recording().calls);
  if (!command.joins_bucket) bucket_ = -1;
}

void GpuBackend::note_tensors(const std::vector<int>& values, const std::vector<Lazy>& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i] || buffer_of(tensors[i]) == nullptr) continue;
    buffer_of(tensors[i])->is_tensor = true;
    if (values[i] < count(input_buffers_)) input_buffers_[values[i]] = where_is(tensors[i]).place.buffer;
  }
}

void GpuBackend::hand_over(const GraphOutput& output, const Lazy& tensor) {
  if (!tensor || buffer_of(tensor) == nullptr) return;
  CommandBuffer& recording = recorder_.recording();
  if (!buffer_of(tensor)->handed_over_at) buffer_of(tensor)->handed_over_at = count(recording.calls);
  // A graph's own update may still read the old value.
  if (replaces_input(program_.graph(), output) && !program_.graph().holds_update &&
      input_buffers_[output.updates] >= 0 && tensor->is_dense())
    recording.updates.push_back({input_buffers_[output.updates], where_is(tensor).place.buffer});
}

void GpuBackend::end_op(const OpSite& op, const std::vector<Array>& operands, std::vector<Array>& made) {
  LocalOp local{op.operation, op.sharded, op.mesh, op.rank, as_lazy(operands), as_lazy(made)};
  use_libraries(recorder_, local);
  if (op.operation.accumulates && microbatch_)
    local.results[0] = recorder_.accumulate(local.results[0], map(Function::eq, {microbatch_, integer(0)}));
  // A ring's kernels must run in their turn. Only the last of a chain need be stored.
  if (program_.commands[recorder_.site.command].ring && op.operation.body.contains<prim::Contract>())
    recorder_.store(local.results);
  std::ranges::transform(local.results, made.begin(), as_array);
}

void GpuBackend::end_command(const std::vector<Array>& operands, std::vector<Array>& made) {
  const std::vector<Lazy> results = as_lazy(made);
  const Program::Command& command = program_.commands[recorder_.site.command];
  std::vector<Lazy> present = results;
  std::erase(present, nullptr);
  recorder_.store(present);
  note_tensors(command.reads, as_lazy(operands));
  note_tensors(command.writes, results);
  if (command.is_first && !present.empty() && buffer_of(present[0]) != nullptr)
    buffer_of(present[0])->is_kept = true;
  if (const auto* output = command.as<Instruction::Output>())
    hand_over(program_.graph().outputs[output->index], as_lazy(operands[0]));
  if (command.as<Instruction::Redistribution>() != nullptr && !command.ring)
    bucket_ = recorder_.recording().join_bucket(bucket_, first_call_);
}

}  // namespace dtplan::runtime::gpu
