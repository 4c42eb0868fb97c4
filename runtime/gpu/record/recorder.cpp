#include "runtime/gpu/record/recorder.h"

#include <algorithm>
#include <numeric>

#include "planner/base/hash.h"

namespace dtplan::runtime::gpu {
namespace {

bool is_stored(const Lazy& value) { return value->as<Stored>() != nullptr; }

/// What a value only rearranges. Storing that instead keeps its kernel's accesses in order.
Lazy source_of(Lazy value) {
  while (value->as<prim::Reshape>() != nullptr || value->as<prim::Transpose>() != nullptr ||
         value->as<prim::Broadcast>() != nullptr)
    value = value->operands[0];
  return value;
}

std::vector<Place> places_of(const std::vector<Lazy>& tensors) {
  std::vector<Place> places;
  for (const Lazy& tensor : tensors) places.push_back(where_is(tensor).place);
  return places;
}

/// A split reduction: into how many stretches each of a fold's rows is cut, so that there is work for the
/// whole GPU. It aims at 1024 blocks where threads share a row, and otherwise at 2^20 threads, and leaves
/// each enough elements to be worth a second kernel. A stretch is a multiple of 8 elements, for vector loads.
int64_t parts_for(const Expression& fold) {
  const int64_t length = fold_length(fold);
  const bool is_cooperative = fold.as<Fold>()->is_cooperative;
  const int64_t most = is_cooperative ? std::min(1024 / fold.elements(), length / 8192)
                                      : std::min((int64_t{1} << 20) / fold.elements(), length / 16);
  if (most < 4) return 1;
  for (int64_t parts = most; parts > most / 2; --parts) {
    if (length % (parts * 8) == 0) return parts;
  }
  return most;
}

}  // namespace

Place Recorder::new_buffer(int64_t bytes) {
  if (bytes == 0) return {};
  recording_.buffers.push_back({bytes});
  return {count(recording_.buffers) - 1, 0};
}

Lazy Recorder::new_tensor(const TensorType& type) {
  return stored_at(new_buffer(type.bytes()), type, strides_of(type.shape));
}

bool Recorder::run_at(const Work& work, std::vector<Place> reads, std::vector<Place> writes) {
  Routine* routine = memoized(recording_.routines, work, [&] { return device_.prepare(work); }).get();
  if (routine == nullptr) return false;
  recording_.calls.push_back(
      {routine, std::move(reads), std::move(writes), new_buffer(routine->workspace_bytes()), site});
  return true;
}

bool Recorder::run(const Work& work, const std::vector<Lazy>& reads, const std::vector<Lazy>& writes) {
  return run_at(work, places_of(reads), places_of(writes));
}

void Recorder::add(decltype(Call::work) work, const std::vector<Lazy>& reads,
                   const std::vector<Lazy>& writes) {
  recording_.calls.push_back({std::move(work), places_of(reads), places_of(writes), {}, site});
}

/// Leaves under `value` only what a generated kernel can compute.
void Recorder::resolve(const Lazy& value, std::set<Lazy>& seen) {
  if (!seen.insert(value).second) return;
  if (const auto* later = value->as<Deferred>()) {
    const Lazy made = later->make();
    resolve(made, seen);
    *value = *made;
    return;
  }
  for (const Lazy& operand : value->operands) resolve(operand, seen);
  value->become_view_if_possible();
  if (value->as<Fold>() != nullptr) spread_out(value);
}

void Recorder::resolve(const Lazy& value) {
  std::set<Lazy> seen;
  resolve(value, seen);
}

/// A fold of few long rows is done in stages, and one of a plain vector by the library.
void Recorder::spread_out(const Lazy& fold) {
  const Fold how = *fold->as<Fold>();
  const Lazy rows = fold->operands[0];
  const int64_t length = fold_length(*fold);
  if (fold->elements() == 1 && rows->is_dense() && length > kShortFold) {
    const Lazy total = new_tensor(fold->type);
    run(Total{fold->type.dtype, how.kind, length}, {rows}, {total});
    *fold = *total;
    return;
  }
  const int64_t parts = parts_for(*fold);
  if (parts == 1) return;
  const int last = fold->type.rank();
  const int64_t stretch = length / parts / 8 * 8;
  Shape shape = fold->shape();
  shape.insert(shape.end(), {parts, stretch});
  std::vector<int> order(last + 2);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  const Lazy stretches = transpose(reshape(slice(rows, last, 0, parts * stretch), shape), order);
  const Shape kept(stretches->shape().begin(), stretches->shape().end() - 1);
  const Lazy partial = make({how, {kept, fold->type.dtype}, {stretches}});
  store({partial});
  Lazy total = reduce(partial, {how.kind}, {0});
  if (const int64_t rest = length - parts * stretch; rest > 0)
    total = map(function_of(how.kind),
                {total, make({how, fold->type, {slice(rows, last, length - rest, rest)}})});
  resolve(total);
  *fold = *total;
}

void Recorder::launch(const FusedKernel& fused, const std::vector<Assignment>& assignments) {
  std::vector<Place> writes;
  for (const Assignment& assignment : assignments) writes.push_back(assignment.target.place);
  if (fused.checks_indices) {
    if (recording_.fault_buffer < 0) {
      recording_.fault_buffer = count(recording_.buffers);
      recording_.buffers.push_back({0, true});
    }
    int64_t& bytes = recording_.buffers[recording_.fault_buffer].bytes;
    writes.push_back({recording_.fault_buffer, bytes});
    bytes += sizeof(IndexFault);
    recording_.fault_commands.push_back(site.command);
  }
  run_at(fused.kernel, fused.inputs, writes);
}

void Recorder::compute(std::vector<Lazy> values) {
  // All of a kernel's results are in registers at once, since every load comes before any store.
  constexpr int kMaxOutputs = 6;
  std::ranges::stable_sort(values, std::greater(), &Expression::elements);
  for (;;) {
    for (const Lazy& value : values) resolve(value);
    std::erase_if(values, is_stored);
    if (values.empty()) return;
    const Lazy fold = leading_fold(values[0]);
    std::vector<Assignment> assignments;
    for (const Lazy& value : values) {
      const bool fits =
          value->elements() == values[0]->elements() || (fold && value->elements() == fold->elements());
      if (fits && count(assignments) < kMaxOutputs &&
          std::ranges::count(assignments, value, &Assignment::value) == 0)
        assignments.push_back({value, {{}, strides_of(value->shape())}});
    }
    try {
      const FusedKernel fused = fuse(assignments);
      for (Assignment& assignment : assignments)
        assignment.target.place = new_buffer(assignment.value->type.bytes());
      launch(fused, assignments);
      recording_.calls.back().overwritable = fused.overwritable;
      for (const Assignment& assignment : assignments)
        *assignment.value = {assignment.target, assignment.value->type};
    } catch (const Unfusable& obstacle) {
      compute({obstacle.value});
    }
  }
}

void Recorder::store(const std::vector<Lazy>& values) {
  std::vector<Lazy> sources;
  for (const Lazy& value : values) {
    resolve(value);
    sources.push_back(source_of(value));
  }
  compute(sources);
  compute(values);
}

Lazy Recorder::copy(const Lazy& value) {
  Lazy result = new_tensor(value->type);
  assign({value, where_is(result)});
  return result;
}

Lazy Recorder::dense(const Lazy& value) {
  resolve(value);
  compute({value});
  return value->is_dense() ? value : copy(value);
}

void Recorder::assign(const Assignment& assignment) {
  while (assignment.value->elements() > 0) {
    resolve(assignment.value);
    if (assignment.offsets) resolve(assignment.offsets);
    try {
      return launch(fuse({assignment}), {assignment});
    } catch (const Unfusable& obstacle) {
      compute({obstacle.value});
    }
  }
}

Lazy Recorder::accumulate(const Lazy& term, const Lazy& is_first) {
  Lazy sum = new_tensor(term->type);
  if (sum->elements() == 0) return sum;
  recording_.buffers[where_is(sum).place.buffer].is_kept = true;
  resolve(term);
  if (leading_fold(term)) store({term});  // A kernel that works by rows must not write what it reads.
  assign(
      {map(prim::Function::where, {is_first, term, map(prim::Function::add, {sum, term})}), where_is(sum)});
  return sum;
}

}  // namespace dtplan::runtime::gpu
