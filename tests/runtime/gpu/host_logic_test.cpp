#include <iterator>
#include <set>
#include <sstream>

#include "app/output/bench_results.h"
#include "app/output/gpu_results.h"
#include "app/output/run_results.h"
#include "planner/base/text.h"
#include "runtime/check/inputs.h"
#include "runtime/gpu/bench.h"
#include "runtime/gpu/codegen/formulas.h"
#include "runtime/gpu/codegen/fusion.h"
#include "runtime/gpu/codegen/index.h"
#include "runtime/gpu/replay/arena.h"
#include "runtime/gpu/replay/waits.h"
#include "tests/runtime/gpu/double.h"
#include "tests/runtime/gpu/support.h"
#include "tests/support/catch.h"

using namespace dtplan;
using namespace dtplan::test;
using namespace dtplan::runtime::gpu;

namespace {

/// A copy from one placement to another.
Trial move_of(const std::string& mesh, const std::string& input, const PlacementText& to) {
  Model model = one_op("clone", {input});
  model.output_pins[0] = to;
  return {input, plan_on(model, mesh, "eager")};
}

/// On two nodes of two GPUs, so that both streams of collectives are in use.
Trial tiny_step(int microbatches) {
  return step_trial(example_model("tiny/llama-train.pt2"), "dp=2,tp=2", "fsdp+tp",
                    {Optimizer::adamw, true, true, microbatches, Recompute::full}, 2);
}

/// Llama-3 8B on 64 GPUs.
PlannedProgram large_step(const std::string& strategy, const RecipeOptions& recipes) {
  return step_trial(example_model("llama3-8b-train.json.gz"), "dp=8,tp=8", strategy, recipes).planned;
}

CommandBuffer recording_of(FakeDriver& driver, Device& device, const PlannedProgram& planned) {
  CommandBuffer recording;
  recording.uses_network_stream = true;
  driver.prepared.clear();
  record(recording, device, planned.program, 0, nullptr, 0);
  return recording;
}

int64_t launches_in(const CommandBuffer& recording) {
  return std::ranges::count_if(recording.calls,
                               [](const runtime::gpu::Call& call) { return call.site.command >= 0; });
}

}  // namespace

TEST_CASE("digits that a reshape took apart join again") {
  const Index flat = Index::variable("pack", 45, Index::with_thread) * 8 + Index::lane(8);
  for (const Shape& shape :
       {Shape{360}, Shape{5, 9, 8}, Shape{8, 45}, Shape{2, 3, 1, 60}, Shape{6, 5, 3, 4}}) {
    CAPTURE(shape);
    CHECK(offset_of(position_in(shape, flat), strides_of(shape)).text() == "lane + pack * 8");
  }
  CHECK(offset_of(position_in({15, 24}, flat), {0, 1}).text() == "lane + pack % 3 * 8");
  CHECK(offset_of(position_in({15, 24}, flat), {32, 1}).is_aligned_run(8));
  CHECK_FALSE(offset_of(position_in({15, 24}, flat), {28, 1}).is_aligned_run(8));
  CHECK_FALSE(offset_of(position_in({8, 45}, flat), {0, 1}).is_aligned_run(8));
}

TEST_CASE("softmax and norms are one kernel each, and a view is none") {
  FakeDriver driver;
  const std::unique_ptr<Device> device = driver.open(0);
  const auto launches = [&](const Model& model) {
    return launches_in(recording_of(driver, *device, plan_on(model, "x=1")));
  };
  CHECK(launches(one_op("_softmax", {"self:bfloat16[4096,4096]"}, R"("dim": 1, "half_to_float": false)")) ==
        1);
  CHECK(launches(one_op("native_layer_norm", {"input:bfloat16[8,512,768]", "weight:bfloat16[768]"},
                        R"("normalized_shape": [768], "eps": 1e-5)", 3)) == 1);
  CHECK(launches(one_op("rms_norm", {"input:float16[4096,4096]", "weight:float16[4096]"},
                        R"("normalized_shape": [4096])")) == 1);
  CHECK(launches(one_op("gelu", {"self:bfloat16[4096,4096]"})) == 1);
  CHECK(launches(one_op("linear", {"input:bfloat16[8,512,768]", "weight:bfloat16[64,768]"})) == 1);
  CHECK(launches(one_op("t", {"self:bfloat16[64,768]"})) == 0);
}

TEST_CASE("without cuDNN, attention and convolution run on their primitives") {
  FakeDriver driver;
  driver.has_cudnn = false;
  for (const Model& model :
       {one_op("scaled_dot_product_attention",
               {"query:float16[1,2,8,8]", "key:float16[1,2,8,8]", "value:float16[1,2,8,8]"}),
        one_op("conv2d", {"input:float32[2,3,5,5]", "weight:float32[4,3,3,3]"})})
    CHECK(run_trial(driver, {"", plan_on(model, "x=1")}).failures == kNoFailures);
}

TEST_CASE("each move makes the NCCL calls that it should") {
  struct Row {
    std::string mesh, input, to, calls;
  };
  const Row row = GENERATE(values<Row>({
      {"x=3", "self:float32[6,4]@S(0)", "R", "all_gather 32 int8 of 3"},
      {"x=2", "self:bfloat16[3,4]@S(1)", "R", "all_gather 12 int8 of 2"},
      {"x=3", "self:float32[4,2]@S(0)", "R", "group of 3 sends and 2 receives"},  // The last shard is empty.
      {"x=2", "self:float32[3,8]@P(sum)", "S(1)", "reduce_scatter 12 float32 of 2"},
      {"x=2", "self:float32[5]@P(sum)", "S(0)", "group of 2 sends and 2 receives"},
      {"x=4", "self:float16[7]@P(sum)", "R", "all_reduce 7 float16 of 4"},
      {"x=2", "self:float32[8]@P(max)", "R",
       "group of 2 sends and 2 receives; group of 2 sends and 2 receives"},
      {"x=2", "self:int64[4,6]@S(0)", "S(1)", "group of 2 sends and 2 receives"},
      {"x=2,y=3", "self:float32[6,6]@S(0),S(1)", "S(0),R", "all_gather 24 int8 of 3"},
  }));
  CAPTURE(row.mesh, row.input, row.to);
  FakeDriver driver;
  const Trial trial = move_of(row.mesh, row.input, split_placement(row.to));
  CHECK(run_trial(driver, trial, {{64}, TransportKind::symmetric}).failures == kNoFailures);
  if (!driver.has_nccl()) return;
  CHECK(run_trial(driver, trial).failures == kNoFailures);
  CHECK(join(driver.nccl_calls[0], "; ") == row.calls + "; abort");
}

TEST_CASE("a step is right whichever stream runs ahead") {
  const Trial trial = tiny_step(2);
  FakeDriver driver;
  for (const Stream favoured : {Stream::compute, Stream::communication, Stream::network}) {
    driver.favoured = favoured;
    CHECK(run_trial(driver, trial).failures == kNoFailures);
  }
}

TEST_CASE("the arena is as small as the plan says, and no live buffers meet") {
  FakeDriver driver;
  const std::unique_ptr<Device> device = driver.open(0);
  const auto [strategy, recipes] = GENERATE(
      table<std::string, RecipeOptions>({{"fsdp+tp", {}},
                                         {"hsdp", {Optimizer::adamw, true, true, 1, Recompute::selective}},
                                         {"fsdp+tp", {Optimizer::adamw, true, false, 4, Recompute::full}}}));
  CAPTURE(strategy, recipes.microbatches.value_or(0));
  const PlannedProgram planned = large_step(strategy, recipes);
  CommandBuffer recording = recording_of(driver, *device, planned);
  const ArenaSize size = lay_out(recording, true);
  const auto peak = static_cast<double>(planned.plan.summary.peak_memory_bytes);
  CHECK(size.tensors == Approx(peak).epsilon(0.01));
  CHECK(size.bytes == Approx(peak).epsilon(0.1));
  // What a call reads must still be what was last written to those bytes.
  std::map<int64_t, int> by_offset;
  for (int buffer = 0; buffer < count(recording.buffers); ++buffer) {
    if (recording.buffers[buffer].is_kept) by_offset[recording.buffers[buffer].offset] = buffer;
  }
  int overwritten = 0;
  int host_steps = 0;
  for (const runtime::gpu::Call& call : recording.calls) {
    for (const Place& place : call.writes) {
      const CommandBuffer::Buffer& buffer = recording.buffers[place.buffer];
      auto first = by_offset.lower_bound(buffer.offset);
      if (first != by_offset.begin() &&
          std::prev(first)->first + recording.buffers[std::prev(first)->second].bytes > buffer.offset)
        --first;
      by_offset.erase(first, by_offset.lower_bound(buffer.offset + buffer.bytes));
      by_offset[buffer.offset] = place.buffer;
    }
    for (const Place& place : call.reads) {
      const auto found = by_offset.find(recording.buffers[place.buffer].offset);
      const bool is_intact = found != by_offset.end() && found->second == place.buffer;
      overwritten += is_intact || call.site.command == CallSite::kSetUp ? 0 : 1;
    }
    host_steps += std::holds_alternative<HostCall>(call.work) ? 1 : 0;
  }
  CHECK(overwritten == 0);
  CHECK(host_steps == 0);
}

TEST_CASE("compute waits for a collective only when the program first needs its result") {
  FakeDriver driver;
  const std::unique_ptr<Device> device = driver.open(0);
  const PlannedProgram planned = large_step("fsdp+tp", {Optimizer::adamw, true, true, 1});
  const auto& [plan, program] = planned;
  CommandBuffer recording = recording_of(driver, *device, planned);
  lay_out(recording, true);
  // By command: the first op or output that reads what it leads to.
  std::vector<int> needed_at(program.commands.size(), INT32_MAX), read_at(program.values.size(), INT32_MAX);
  for (int index = count(program.commands) - 1; index >= 0; --index) {
    const Program::Command& command = program.commands[index];
    const auto* op = plan.instructions[index].as<Instruction::Op>();
    for (const int value : command.writes) needed_at[index] = std::min(needed_at[index], read_at[value]);
    if (op != nullptr ? !op->is_view : command.collectives.empty()) needed_at[index] = index;
    if (command.ring) needed_at[index] = index - command.ring_place;
    if (index + 1 < count(needed_at) && program.commands[index + 1].joins_bucket)
      needed_at[index] = std::min(needed_at[index], needed_at[index + 1]);
    for (const int value : command.reads) {
      if (value != kNone) read_at[value] = std::min(read_at[value], needed_at[index]);
    }
  }
  const std::vector<Waits> waits = waits_of(recording, {true, true});
  int early = 0;
  int overlapped = 0;
  for (int index = 0; index < count(waits); ++index) {
    const CallSite& site = recording.calls[index].site;
    for (const int awaited : waits[index]) {
      if (awaited < 0 || site.stream != Stream::compute) continue;
      early += site.command < needed_at[recording.calls[awaited].site.command] ? 1 : 0;
      const bool has_compute_between =
          std::any_of(recording.calls.begin() + awaited, recording.calls.begin() + index,
                      [](const runtime::gpu::Call& call) { return call.site.stream == Stream::compute; });
      overlapped += has_compute_between && recording.calls[awaited].site.stream == Stream::network ? 1 : 0;
    }
  }
  CHECK(early == 0);
  CHECK(overlapped >= 2 * 32);  // In each layer, both ways.
}

TEST_CASE("a bucket is one NCCL group, and micro-batches repeat only what they must") {
  FakeDriver driver;
  if (!driver.has_nccl()) return;
  const Trial trial = step_trial(example_model("tiny/llama-train.pt2"), "dp=2", "ddp",
                                 {Optimizer::sgd, true, false, 2, Recompute::selective});
  const auto& [plan, program] = trial.planned;
  REQUIRE(run_trial(driver, trial).failures == kNoFailures);
  int64_t joined = 0;
  for (const Program::Command& command : program.commands)
    joined += command.joins_bucket ? command.runs(plan.graph()) : 0;
  REQUIRE(joined > 0);
  const std::vector<std::string>& groups = driver.nccl_calls[0];
  CHECK(count(groups) - 1 == plan.summary.collectives - joined);  // The last is the abort.
  CHECK(std::ranges::count(join(groups, ""), '+') == joined);
}

TEST_CASE("an update takes its input's place only if nothing needs the old values") {
  struct Row {
    std::string why;
    std::vector<int> overwritable;
    bool is_read_later, is_in_place;
  };
  const Row row = GENERATE(values<Row>({{"each element is read for itself", {0}, false, true},
                                        {"elements are read out of order", {}, false, false},
                                        {"a later call reads the input", {0}, true, false}}));
  CAPTURE(row.why);
  CommandBuffer recording;
  recording.buffers = {{512, true}, {512, false, true}, {512}};
  recording.calls.push_back({nullptr, {{0, 0}}, {{1, 0}}, {}, {0}, row.overwritable});
  recording.calls.push_back({nullptr, {{row.is_read_later ? 0 : 1, 0}}, {{2, 0}}, {}, {1}});
  recording.updates = {{0, 1}};
  recording.update_in_place();
  CHECK(lay_out(recording, true).bytes == (row.is_in_place ? 1024 : 1536));
}

TEST_CASE("a collective that fails or never ends stops every rank, and is named") {
  FakeDriver driver;
  const Trial trial = move_of("x=3", "self:float32[6,4]@S(0)", split_placement("R"));
  const runtime::gpu::RunOptions briefly{{64, 100'000'000}};
  REQUIRE(run_trial(driver, trial).ok());
  driver.stuck_gpu = 1;
  CHECK_THROWS_WITH(run_trial(driver, trial, briefly), says("the all_gather over x of step") && says("rank"));
  if (!driver.has_nccl()) return;
  for (int gpu = 0; gpu < 3; ++gpu) CHECK(driver.nccl_calls[gpu].back() == "abort");
  driver.stuck_gpu = -1;
  driver.broken_gpu = 2;
  CHECK_THROWS_WITH(run_trial(driver, trial),
                    says("NCCL failed on rank 2, in or before the all_gather over x of step"));
}

TEST_CASE("a run says what its machine lacks") {
  FakeDriver driver;
  const Trial trial = move_of("x=3", "self:float32[600,4]@S(0)", split_placement("R"));
  driver.gpus = 2;
  CHECK_THROWS_WITH(run_trial(driver, trial, {{64}, TransportKind::nccl}),
                    says("NCCL needs a GPU for each rank, and 3 ranks have 2"));
  driver.memory_bytes = 1024;
  CHECK_THROWS_WITH(run_trial(driver, trial), says("but it has 1.00 KiB free"));
}

TEST_CASE("a run keeps the room for NCCL that its plan does") {
  FakeDriver driver;
  const Trial trial = move_of("x=3", "self:float32[600,4]@S(0)", split_placement("R"));
  const Summary& summary = trial.planned.program.summary;
  driver.gpus = 3;
  driver.memory_bytes = summary.overhead(Overhead::workspaces) + summary.overhead(Overhead::nccl);
  CHECK_THROWS_WITH(run_trial(driver, trial, {{64}, TransportKind::nccl}), says("more for NCCL"));
  driver.memory_bytes = summary.device_memory_bytes();
  CHECK(run_trial(driver, trial, {{64}, TransportKind::nccl}).ok());
}

TEST_CASE("a report sets measured times beside predicted ones") {
  FakeDriver driver;
  driver.gpus = 1;
  const Trial trial = move_of("x=4", "self:float32[256]@P(sum)", split_placement("R"));
  const auto& [plan, program] = trial.planned;
  const RunReport report = run_trial(driver, trial, {{64}, TransportKind::automatic, 3});
  CHECK_THAT(app::run_text(plan, program, report),
             says("ok: strategy eager on 4 ranks (x=4), 1 x Double, transport symmetric") &&
                 says("4 ranks share 1 GPU, so these times are not a cluster's") &&
                 says("all_reduce over x") && says("aten.clone.default"));
  const io::Json collective =
      io::parse_json(app::run_json(plan, program, report))["gpu"]["collectives"].at(0);
  CHECK(collective["predicted_us"] == to_microseconds(plan.summary.comm));
  CHECK(collective["bus_gb_per_s"].get<double>() ==
        Approx(1024 * 1.5 / 1e3 / collective["measured_us"].get<double>()));
  std::set<std::pair<int, int>> tracks;
  const io::Json timeline = io::parse_json(app::timeline_text(program, *report.gpu));
  for (const io::Json& event : timeline["traceEvents"]) {
    if (event["ph"] == "X") tracks.emplace(event["pid"], event["tid"]);
  }
  CHECK(tracks.size() == 2 * (4 + 1));

  const GpuMeasurement alone = replay_rank(driver, program, 3, {{}, {}, 1});
  const io::Json replayed = app::gpu_times_json(program, alone);
  CHECK(replayed["replayed_rank"] == 3);
  CHECK(replayed["collectives"].empty());
  CHECK(replayed["compute_us"] > 0);
}

TEST_CASE("bench checks and times every collective, in the layout of nccl-tests") {
  FakeDriver driver;
  const std::vector kinds = {MoveKind::all_gather, MoveKind::reduce_scatter, MoveKind::all_reduce,
                             MoveKind::all_to_all, MoveKind::broadcast,      MoveKind::permute};
  const BenchReport report =
      bench(driver, {{8}, 3, TransportKind::automatic, kinds, 96, 384, 4, false, false});
  REQUIRE(report.sweeps.size() == (driver.has_nccl() ? 12 : 6));
  CHECK(report.wrong() == 0);
  std::istringstream lines(app::sweep_text(report, report.sweeps[0]));
  std::vector<std::vector<std::string>> rows;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream cells(line);
    if (line[0] != '#')
      rows.emplace_back(std::istream_iterator<std::string>(cells), std::istream_iterator<std::string>());
  }
  REQUIRE(rows.size() == 2);
  CHECK(rows[1].size() == 13);
  CHECK(join({rows[1].begin(), rows[1].begin() + 5}, " ") == "384 32 float none -1");
  CHECK(std::stod(rows[1][5]) == Approx(to_microseconds(report.sweeps[0].rows[1].time)).margin(0.01));
}

#ifdef DTPLAN_HAS_CUDA
TEST_CASE("generated kernels compile for sm_80 and sm_90") {
  FakeDriver driver;
  const std::unique_ptr<Device> device = driver.open(0);
  std::vector<Kernel> kernels;
  for (const Model& model :
       {one_op("native_layer_norm", {"input:bfloat16[64,4096]"}, R"("normalized_shape": [4096], "eps": 1e-5)",
               3),
        one_op("_softmax", {"self:float16[2,20000]"}, R"("dim": 1, "half_to_float": false)"),
        one_op("native_dropout", {"input:float32[64]"}, R"("p": 0.5, "train": true)", 2),
        one_op("scatter_reduce.two", {"self:float32[9]", "index:int64[5]", "src:float32[5]"},
               R"("dim": 0, "reduce": "amax")"),
        one_op("index_add", {"self:int64[9]", "index:int64[5]", "source:int64[5]"}, R"("dim": 0)"),
        transposed_copy("int16[1,96,80]"), one_op("mul", {"self:float8_e5m2[4]", "other:float8_e5m2[4]"})}) {
    for (const auto& [work, routine] : recording_of(driver, *device, plan_on(model, "x=1")).routines) {
      const auto* kernel = std::get_if<Kernel>(&work);
      if (kernel != nullptr && std::ranges::count(kernels, kernel->name(), &Kernel::name) == 0)
        kernels.push_back(*kernel);
    }
  }
  using enum prim::Function;
  for (const DType dtype : {DType::float32, DType::float64, DType::int32}) {
    Lazy all = stored_at({0, 0}, {{1}, dtype}, {1});
    for (auto function = neg; function < eq;
         function = static_cast<prim::Function>(static_cast<int>(function) + 1)) {
      const bool is_bitwise = function == bitwise_not || function >= bitwise_and;
      const bool is_real = (function >= prim::Function::exp && function < add) ||
                           (function >= prim::Function::atan2 && function <= prim::Function::nextafter);
      if ((is_floating(dtype) ? is_bitwise : is_real) || needs_host({prim::Map{function}, {}, all->type}))
        continue;
      all = map(function, std::vector(function < add ? 1 : 2, all));
    }
    kernels.push_back(fuse({{all, {{1, 0}, {1}}}}).kernel);
  }
  for (const int architecture : {80, 90})
    CHECK_THAT(driver.cross_compile(kernels, architecture), says(kernels.back().name()));
}
#endif
