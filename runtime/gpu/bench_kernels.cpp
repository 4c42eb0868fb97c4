#include "planner/cost/hardware/presets.h"
#include "planner/ops/graph_builder.h"
#include "runtime/check/unsharded.h"
#include "runtime/gpu/bench.h"
#include "runtime/gpu/device/transports.h"
#include "runtime/gpu/ranks.h"
#include "runtime/gpu/replay/replayer.h"

namespace dtplan::runtime::gpu {
namespace {

/// A round times several calls in a row, to spread the cost of its events. The median of the rounds is
/// reported.
constexpr int kKernelRepeats = 5;
constexpr int kRounds = 7;
constexpr int64_t kSampleRows = 32768;  // Enough that the tensors dwarf the GPU's cache.

struct Sample {
  std::string name, op;
  std::vector<std::pair<std::string, TensorType>> inputs;
  std::vector<Argument> arguments{};
  bool is_matmul = false;
  bool is_view = false;  ///< Then a copy of it is timed.
};

Attribute list_of(const Shape& numbers) {
  Attribute::List items;
  for (const int64_t number : numbers) items.emplace_back().value = number;
  return {items};
}

std::vector<Sample> copy_bound_samples() {
  const TensorType half{{kSampleRows, 4096}, DType::bfloat16};
  const TensorType single{half.shape, DType::float32};
  const TensorType row{{4096}, DType::bfloat16};
  const Argument last{"dim", {int64_t{-1}}};
  const Argument normalized{"normalized_shape", list_of({4096})};
  return {
      {"clone, float32", "clone", {{"self", single}}},
      {"add, bfloat16", "add", {{"self", half}, {"other", half}}},
      {"add a row, bfloat16", "add", {{"self", half}, {"other", row}}},
      {"bfloat16 to float32", "_to_copy", {{"self", half}}, {{"dtype", {"float32"}}}},
      {"silu, bfloat16", "silu", {{"self", half}}},
      {"gelu, float16", "gelu", {{"self", {half.shape, DType::float16}}}},
      {"swap heads and rows, bfloat16",
       "permute",
       {{"self", {{kSampleRows, 32, 128}, DType::bfloat16}}},
       {{"dims", list_of({1, 0, 2})}},
       false,
       true},
      {"transpose, bfloat16", "permute", {{"self", half}}, {{"dims", list_of({1, 0})}}, false, true},
      {"embedding, bfloat16",
       "embedding",
       {{"weight", {{4 * kSampleRows, 4096}, DType::bfloat16}}, {"indices", {{kSampleRows}, DType::int64}}}},
      {"sum of rows, float32", "sum.dim_IntList", {{"self", single}}, {{"dim", list_of({1})}}},
      {"sum of columns, bfloat16", "sum.dim_IntList", {{"self", half}}, {{"dim", list_of({0})}}},
      {"sum of all, float32", "sum.default", {{"self", single}}},
      {"softmax, float32", "softmax.int", {{"self", single}}, {last}},
      {"softmax, bfloat16", "softmax.int", {{"self", half}}, {last}},
      {"layer norm, bfloat16", "layer_norm", {{"input", half}, {"weight", row}, {"bias", row}}, {normalized}},
      {"RMS norm, bfloat16", "rms_norm", {{"input", half}, {"weight", row}}, {normalized}},
  };
}

std::vector<Sample> matmul_samples() {
  std::vector<Sample> samples;
  const auto add = [&](const std::string& op, const char* first, Shape a, const char* second, Shape b,
                       DType dtype) {
    samples.push_back(
        {fmt::format("{} {} {}, {}", op, dtplan::to_string(a), dtplan::to_string(b), to_string(dtype)),
         op,
         {{first, {std::move(a), dtype}}, {second, {std::move(b), dtype}}},
         {},
         true});
  };
  constexpr int64_t kSide = 4096;
  add("mm", "self", {2 * kSide, 2 * kSide}, "mat2", {2 * kSide, 2 * kSide}, DType::bfloat16);
  for (const DType dtype : {DType::float16, DType::float32})
    add("mm", "self", {kSide, kSide}, "mat2", {kSide, kSide}, dtype);
  add("linear", "input", {2 * kSide, kSide}, "weight", {kSide * 7 / 2, kSide}, DType::bfloat16);
  add("linear", "input", {4 * kSide, kSide}, "weight", {kSide / 8, kSide}, DType::bfloat16);
  add("bmm", "self", {64, kSide / 4, kSide / 8}, "mat2", {64, kSide / 8, kSide / 4}, DType::bfloat16);
  return samples;
}

Program program_of(const Sample& sample) {
  GraphBuilder builder;
  NodeSpec node{sample.op, sample.arguments, {{sample.is_view ? "view" : "result"}}};
  for (const auto& [name, type] : sample.inputs)
    node.arguments.push_back({name, {Slot{builder.add_input(name, type, InputKind::input)}}});
  builder.add_node(node);
  if (sample.is_view)
    builder.add_node({"clone", {{"self", {Slot{builder.graph().find("view")}}}}, {{"result"}}});
  builder.add_output({builder.graph().find("result"), kNone, kNone, "result"});
  return unsharded_program(make_step(Model{builder.finish()}), default_cluster());
}

class Copy : public Routine {
 public:
  explicit Copy(Device& device) : device_(device) {}
  void start(std::span<const Memory> tensors, Memory /*workspace*/, Stream stream) override {
    device_.copy(tensors[1], tensors[0], tensors[0].bytes, stream);
  }

 private:
  Device& device_;
};

/// What the op must read and write; of a table, only the rows that it looks up.
int64_t traffic_of(const Graph& graph) {
  const int64_t written = graph.tensors.back().type.bytes();
  if (graph.nodes[0].body().contains<prim::Gather>()) return 2 * written;
  int64_t bytes = written;
  for (const GraphInput& input : graph.inputs) bytes += graph.tensors[input.tensor].type.bytes();
  return bytes;
}

/// The op and its baseline take turns on one command buffer, so that both see the same clocks.
KernelTiming time_sample(const RankContext& context, const Sample& sample) {
  const Program program = program_of(sample);
  CommandBuffer recording;
  record(recording, context.device, program, 0, nullptr, 0);
  std::vector<Call> own;
  for (Call& call : recording.calls) {
    if (call.site.command == CallSite::kSetUp) continue;
    call.site = {0};
    own.push_back(call);
  }
  KernelTiming timing{sample.name, sample.is_matmul, static_cast<double>(traffic_of(program.graph())), 0, 0};
  std::unique_ptr<Routine> baseline = std::make_unique<Copy>(context.device);
  Call other = own.back();
  if (sample.is_matmul) {
    for (const auto& [work, routine] : recording.routines) {
      const auto* gemm = std::get_if<Gemm>(&work);
      if (gemm == nullptr) continue;
      baseline = context.device.prepare_baseline(*gemm);
      timing.work = 2 * static_cast<double>(gemm->batches * gemm->m * gemm->n) * static_cast<double>(gemm->k);
    }
  } else {
    other.reads = {{count(recording.buffers), 0}};
    other.writes = {{count(recording.buffers) + 1, 0}};
    recording.buffers.insert(recording.buffers.end(), 2, {traffic_of(program.graph()) / 2, true});
  }
  other.work = baseline.get();
  other.site = {1};
  for (int round = 0; round < kRounds; ++round) {
    recording.calls.insert(recording.calls.end(), kKernelRepeats, other);
    for (int repeat = 0; repeat < kKernelRepeats; ++repeat)
      recording.calls.insert(recording.calls.end(), own.begin(), own.end());
  }
  Replayer replayer(recording, context.device,
                    {0, context.timeout, context.has_failed, [&](const CallSite&) { return sample.name; }});
  replayer.rehearse();
  LoopbackTransport alone(context.device);
  replayer.replay(alone, Replayer::Pass::profiled);
  std::array<std::vector<Nanoseconds>, 2> times;
  for (const Replayer::Span& span : replayer.spans())
    times.at(span.site.command).push_back(span.duration / kKernelRepeats);
  times[0].erase(times[0].begin());  // The call as it was recorded, which ran once.
  timing.time = median_of(times[0]);
  timing.baseline = median_of(times[1]);
  return timing;
}

}  // namespace

std::vector<KernelTiming> time_kernels(const RankContext& context, const BenchOptions& options) {
  std::vector<KernelTiming> timings;
  for (const auto& [is_wanted, samples] :
       {std::pair(options.copies, copy_bound_samples()), {options.products, matmul_samples()}}) {
    for (const Sample& sample : samples) {
      if (is_wanted) timings.push_back(time_sample(context, sample));
    }
  }
  return timings;
}

}  // namespace dtplan::runtime::gpu
