#include <numeric>

#include "runtime/gpu/bench.h"
#include "runtime/gpu/ranks.h"
#include "runtime/gpu/record/recorder.h"
#include "runtime/gpu/replay/replayer.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

/// A pass times kRepeats calls in a row after the warm-ups, as nccl-tests does with its default of 20. The
/// median of three passes drops one outlier.
constexpr int kWarmUps = 3;
constexpr int kRepeats = 20;
constexpr int kPasses = 3;
constexpr int64_t kWidth = sizeof(float);

/// Holds the stream while the host queues what follows, so that the GPU is timed and not the host.
class HeadStart : public Routine {
 public:
  explicit HeadStart(Device& device) : device_(device) {}
  void start(std::span<const Memory> /*tensors*/, Memory /*workspace*/, Stream stream) override {
    device_.pause(stream, 2'000'000);
  }

 private:
  Device& device_;
};

/// [ranks, length]: the inputs of the ranks from `first_rank` on, from element `first` on. Their sums are
/// exact.
Lazy inputs_of(int first_rank, int ranks, int64_t first, int64_t length) {
  const Lazy numbers = sequence_along({7 * first_rank + first, {ranks, length}, {7, 1}}, 0, 1);
  return reshape(cast(map(Function::fmod, {numbers, integer(61)}), DType::float32), {ranks, length});
}

/// One collective at one size, on one rank.
struct Trial {
  Collective collective;
  Lazy wanted;
  int64_t elements;  ///< In each piece.
  int64_t bytes;     ///< Of the larger buffer.
  int64_t input_in_place = 0, output_in_place = 0;
};

Trial trial_of(MoveKind kind, int64_t bytes, const Bootstrap& world) {
  const int ranks = world.size();
  const int me = world.rank();
  const bool has_pieces =
      kind == MoveKind::all_gather || kind == MoveKind::reduce_scatter || kind == MoveKind::all_to_all;
  const int64_t elements = std::max<int64_t>(1, bytes / kWidth / (has_pieces ? ranks : 1));
  const int64_t piece = elements * kWidth;
  const auto stretches = [&](int64_t step, int only = -1) {
    std::vector<Stretch> all;
    for (int member = 0; member < ranks; ++member)
      all.push_back({member * step, only < 0 || only == member ? piece : 0});
    return all;
  };
  const auto trial = [&](Collective::Kind how, const auto& sends, const auto& receives, const Lazy& wanted) {
    return Trial{{how, world.everyone(), me, DType::float32, sends, receives},
                 wanted,
                 elements,
                 piece * (has_pieces ? ranks : 1)};
  };
  const Lazy from_each =
      inputs_of(0, ranks, kind == MoveKind::all_gather || !has_pieces ? 0 : me * elements, elements);
  const int previous = (me + ranks - 1) % ranks;
  Trial made;
  switch (kind) {
    case MoveKind::all_gather:
      made = trial(Collective::all_gather, stretches(0), stretches(piece), from_each);
      made.input_in_place = me * piece;
      return made;
    case MoveKind::reduce_scatter:
      made = trial(Collective::reduce_scatter, stretches(piece), stretches(0), reduce(from_each, {}, {0}));
      made.output_in_place = me * piece;
      return made;
    case MoveKind::all_reduce:
      return trial(Collective::all_reduce, stretches(0), stretches(0), reduce(from_each, {}, {0}));
    case MoveKind::all_to_all:
      return trial(Collective::exchange, stretches(piece), stretches(piece), from_each);
    case MoveKind::broadcast:
      return trial(Collective::broadcast, stretches(0, me == 0 ? -1 : ranks), stretches(0, 0),
                   inputs_of(0, 1, 0, elements));
    default:
      return trial(Collective::exchange, stretches(0, (me + 1) % ranks), stretches(0, previous),
                   inputs_of(previous, 1, 0, elements));
  }
}

/// Records trial number `index`. Its timed calls have `index` as their command, and 1 or 2 as their
/// collective.
void record_trial(Recorder& recorder, int index, const Trial& trial, const Lazy& input, Routine& head_start) {
  const auto repeat = [&](int part, Place from, Place to) {
    std::vector<Call>& calls = recorder.recording().calls;
    calls.push_back({&head_start, {}, {to}, {}, {index, 0, 0, Stream::communication}});
    for (int call = 0; call < kWarmUps + kRepeats; ++call) {
      calls.push_back({CollectiveBatch{trial.collective},
                       {from},
                       {to},
                       {},
                       {index, call < kWarmUps ? 0 : part, 0, Stream::communication}});
    }
  };
  recorder.site = {index};
  const Lazy output = recorder.copy(broadcast(real(-1, DType::float32), {trial.bytes / kWidth}));
  const Place place = where_is(output).place;
  repeat(1, where_is(input).place, place);
  const Lazy got = reshape(slice(output, 0, 0, trial.wanted->elements()), trial.wanted->shape());
  const Lazy differs =
      cast(map(Function::bitwise_not, {map(Function::eq, {got, trial.wanted})}), DType::int64);
  const Lazy wrong = recorder.dense(reduce(reshape(differs, {differs->elements()}), {}, {0}));
  recorder.recording().buffers[where_is(wrong).place.buffer].is_output = true;
  recorder.recording().downloads.push_back({Array::allocate(wrong->type), where_is(wrong)});
  repeat(2, {place.buffer, trial.input_in_place}, {place.buffer, trial.output_in_place});
}

}  // namespace

std::vector<CollectiveSweep> sweep_collectives(const RankContext& context, TransportKind transport,
                                               const BenchOptions& options) {
  CommandBuffer recording;
  Recorder recorder(recording, context.device);
  HeadStart head_start(context.device);
  const int64_t largest = std::max(options.max_bytes, kWidth * context.ranks.size());
  const Lazy input = recorder.dense(inputs_of(context.ranks.rank(), 1, 0, largest / kWidth));
  recording.buffers[where_is(input).place.buffer].is_kept = true;
  std::vector<CollectiveSweep> sweeps;
  std::vector<std::string> labels;
  for (const MoveKind kind : options.collectives) {
    CollectiveSweep& sweep = sweeps.emplace_back(CollectiveSweep{kind, to_string(transport), {}});
    for (int64_t bytes = options.least_bytes; bytes <= options.max_bytes; bytes *= options.factor) {
      const Trial trial = trial_of(kind, bytes, context.ranks);
      record_trial(recorder, count(labels), trial, input, head_start);
      labels.push_back(fmt::format("the {} of {} bytes", to_string(kind), trial.bytes));
      sweep.rows.push_back({trial.bytes, trial.elements, 0, 0, 0});
    }
  }
  const auto describe = [&](const CallSite& site) {
    return site.command < 0 ? "filling the input" : labels[site.command];
  };
  Replayer replayer(recording, context.device,
                    {context.ranks.rank(), context.timeout, context.has_failed, describe});
  replayer.rehearse();
  const Link link = context.connect(transport, {context.ranks.everyone()}, largest);
  std::map<std::pair<int, int>, std::vector<Nanoseconds>> times;
  for (int pass = 0; pass < kPasses; ++pass) {
    context.barrier("timing");
    replayer.replay(*link, Replayer::Pass::profiled);
    for (const auto& [site, start, duration] : replayer.spans())
      times[{site.command, site.collective}].push_back(duration / kRepeats);
  }
  replayer.collect();
  const auto total = [&](int64_t mine) {
    const std::vector<int64_t> all = context.from_all(mine, "gathering the times");
    return std::accumulate(all.begin(), all.end(), int64_t{0});
  };
  int index = 0;
  for (CollectiveSweep& sweep : sweeps) {
    for (CollectiveSweep::Row& row : sweep.rows) {
      row.time = total(median_of(times.at({index, 1}))) / context.ranks.size();
      row.time_in_place = total(median_of(times.at({index, 2}))) / context.ranks.size();
      row.wrong = total(numbers_of<int64_t>(recording.downloads[index++].host)[0]);
    }
  }
  return sweeps;
}

}  // namespace dtplan::runtime::gpu
