#include "runtime/check/proof.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "planner/base/text.h"
#include "planner/plan/memory_profile.h"
#include "planner/plan/segments.h"
#include "runtime/check/comparison.h"
#include "runtime/check/rounding_noise.h"
#include "runtime/check/unsharded.h"
#include "runtime/cpu/ranks.h"
#include "runtime/host/memory.h"
#include "runtime/host/scatter.h"

namespace dtplan::runtime {
namespace {

class Proof {
 public:
  Proof(const Program& program, const std::vector<Array>& inputs, uint64_t seed, Launcher launcher)
      : program_(program),
        graph_(program.graph()),
        seed_(seed),
        launcher_(std::move(launcher)),
        single_(reference_program(program)),
        scales_(single_.graph().tensors.size()) {
    for (const Tensor& tensor : graph_.tensors)
      share_ = std::max(share_, is_floating(tensor.type.dtype) ? Tolerance::share_for(tensor.type.dtype) : 0);
    for (int input = 0; input < count(inputs); ++input) {
      if (program.step->original_input(input) != input ||
          (graph_.inputs[input].kind == InputKind::microbatch_index && single_.graph().microbatches == 1))
        continue;
      if (inputs[input].storage)
        note_scale(single_.graph().inputs[single_inputs_.size()].tensor, inputs[input]);
      single_inputs_.push_back(inputs[input]);
    }
  }

  RunReport run(const NamedArrays& expected) {
    const cpu::MeshRun reference = cpu::run_on_threads(
        single_, single_inputs_, seed_,
        [&](int, int value, const Array& whole) { note_scale(single_.values[value].tensor, whole); });
    const cpu::MeshRun sharded = launcher_.run({});
    report_.unsharded_time = reference.wall_time;
    report_.sharded_time = sharded.wall_time;
    report_.expected_outputs = count(expected);
    check_outputs(sharded, reference.ranks[0].outputs);
    check_expected(expected);
    check_bytes(sharded);
    check_memory(sharded);
    return std::move(report_);
  }

 private:
  /// Records the scale that a tensor's tolerance is relative to. A result that cancels to almost nothing
  /// still carries its operands' rounding, so it inherits a small share of their scale. The cap keeps large
  /// operands from hiding a real error.
  void note_scale(TensorId tensor, const Array& whole) {
    constexpr double kInheritedShare = 0.05;
    constexpr double kMaxInherited = 1e-2;
    if (!is_floating(whole.type.dtype)) return;
    double inherited = 0;
    if (const int producer = single_.graph().tensors[tensor].producer; producer != kNone) {
      const Node& node = single_.graph().nodes[producer];
      for (const TensorId input : node.inputs)
        inherited = std::max(inherited, scales_[input] * (node.body().is_view() ? 1 : kInheritedShare));
    }
    scales_[tensor] = std::max(largest_finite_magnitude(whole), std::min(inherited, kMaxInherited));
  }

  /// 0 unless rounding alone takes the unsharded output out of its dtype's tolerance, so that no right plan
  /// could be held to that. The noise takes several runs to measure, so ask only once an output has failed.
  double noise_allowed(size_t output, const Array& wanted) {
    // The sharded run's rounding is one more sample of the noise, and may be larger than those seen.
    constexpr double kMargin = 4;
    // With less noise than this, an output still has leading digits. The margin must not hide an error in
    // those, so it then reaches no further than bfloat16's tolerance.
    constexpr double kCancelledShare = 0.1;
    if (noise_.empty()) noise_ = rounding_noise(single_, single_inputs_, seed_);
    const double noise = noise_[output];
    const double size = largest_finite_magnitude(wanted);
    if (noise <= share_ * size) return 0;
    if (noise > kCancelledShare * size) return kMargin * noise;
    return std::clamp(Tolerance::share_for(DType::bfloat16) * size, noise, kMargin * noise);
  }

  std::string complaint_about(size_t output, const std::vector<Array>& replicas, const Array& wanted,
                              double least_share = 0) {
    Tolerance tolerance{std::max(share_, least_share), scales_[single_.graph().outputs[output].tensor]};
    std::string complaint;
    for (const Array& replica : replicas) {
      Difference difference = compare(replica, wanted, tolerance);
      if (!difference.complaint.empty() && is_floating(wanted.type.dtype)) {
        tolerance.least_scale =
            std::max(tolerance.least_scale, noise_allowed(output, wanted) / tolerance.share);
        difference = compare(replica, wanted, tolerance);
      }
      report_.max_abs_error = std::max(report_.max_abs_error, difference.max_abs_error);
      report_.max_rel_error = std::max(report_.max_rel_error, difference.max_rel_error);
      if (complaint.empty()) complaint = difference.complaint;
    }
    return complaint;
  }

  /// `shards` are by rank of the whole mesh.
  std::vector<Array> replicas_of(std::vector<Array> shards, TensorId tensor,
                                 const Placement& placement) const {
    const Mesh& mesh = program_.mesh;
    for (const int rank : mesh.group(0, ~AxisSet{0}))
      shards[rank] = Array(shards[mesh.counterpart(rank, pipeline_rank_of(program_, tensor))]);
    return assemble(shards, graph_.tensors[tensor].type.shape, placement, mesh);
  }

  void check_outputs(const cpu::MeshRun& sharded, const std::vector<Array>& wanted) {
    for (size_t index = 0; index < graph_.outputs.size(); ++index) {
      const TensorId tensor = graph_.outputs[index].tensor;
      std::vector<Array> shards;
      for (const RankResult& rank : sharded.ranks) shards.push_back(rank.outputs[index]);
      const std::vector<Array> replicas = replicas_of(std::move(shards), tensor, program_.outputs[index]);
      const int original = program_.step->original_output(static_cast<int>(index));
      report_.outputs.emplace(graph_.outputs[original].name, replicas[0]);
      const std::string complaint = complaint_about(original, replicas, wanted[original]);
      if (complaint.empty() || !report_.ok()) continue;
      report_.failures.push_back(fmt::format("output '{}' differs from the unsharded run: {}",
                                             graph_.outputs[index].name, complaint));
    }
    // One micro-batch's tensors are not those of the whole batch.
    if (!report_.ok() && launcher_.can_observe && graph_.microbatches == single_.graph().microbatches)
      find_first_difference();
  }

  /// Runs both again, this time keeping every value.
  void find_first_difference() {
    double kept_bytes = 0;
    for (const Program::Value& value : program_.values) {
      kept_bytes += 2.0 * program_.mesh.rank_count() *
                    static_cast<double>(local_bytes(graph_.tensors[value.tensor].type.padded(),
                                                    value.placement, program_.mesh));
    }
    if (kept_bytes + host_bytes_to_run(single_) > available_host_bytes()) return;
    std::vector<Array> wanted(scales_.size());
    for (size_t input = 0; input < single_inputs_.size(); ++input)
      wanted[single_.graph().inputs[input].tensor] = single_inputs_[input];
    cpu::run_on_threads(single_, single_inputs_, seed_, [&](int, int value, const Array& whole) {
      wanted[single_.values[value].tensor] = whole;
    });
    std::vector<std::vector<Array>> shards(program_.values.size(),
                                           std::vector<Array>(program_.mesh.gpu_count()));
    launcher_.run([&](int rank, int value, const Array& shard) { shards[value][rank] = shard; });
    for (int index = 0; index < count(program_.commands); ++index) {
      for (const int value : program_.commands[index].writes) {
        const auto& [tensor, placement] = program_.values[value];
        const auto same = single_.graph().by_name.find(graph_.tensors[tensor].name);
        if (same == single_.graph().by_name.end()) continue;
        const Array& whole = wanted[same->second];
        if (!whole.storage || whole.type != graph_.tensors[tensor].type || !program_.is_whole[value])
          continue;
        for (const Array& replica : replicas_of(shards[value], tensor, placement)) {
          const std::string complaint = compare(replica, whole, {share_, scales_[same->second]}).complaint;
          if (complaint.empty()) continue;
          report_.failures.insert(
              report_.failures.begin(),
              fmt::format("the first tensor that differs is '{}' in {}, at {}: {}",
                          graph_.tensors[tensor].name, to_string(program_.text(tensor, placement)),
                          describe_command(program_, index), complaint));
          return;
        }
      }
    }
  }

  void check_expected(const NamedArrays& expected) {
    // Another library's float64 special functions differ this much.
    constexpr double kOtherLibraryShare = 1e-6;
    bool has_failed = false;
    for (size_t output = 0; output < single_.graph().outputs.size(); ++output) {
      const std::string& name = single_.graph().outputs[output].name;
      if (!expected.contains(name)) continue;
      const std::string complaint =
          complaint_about(output, {report_.outputs.at(name)}, expected.at(name), kOtherLibraryShare);
      if (complaint.empty() || std::exchange(has_failed, true)) continue;
      report_.failures.push_back(
          fmt::format("output '{}' differs from the expected values: {}", name, complaint));
    }
  }

  void check_bytes(const cpu::MeshRun& sharded) {
    bool has_failed = false;
    for (int index = 0; index < count(program_.commands); ++index) {
      int64_t moved = 0;
      double priced = program_.commands[index].send ? program_.commands[index].send->total_bytes : 0;
      for (const RankResult& rank : sharded.ranks) moved += rank.bytes_received[index];
      // Routed rows are priced as if they spread evenly. All of them may stay, or all may leave.
      double max_routed = 0;
      for (const Program::Collective& collective : program_.commands[index].collectives) {
        const double members = program_.mesh.group_size(collective.move.axes);
        priced += collective.is_routed ? 0 : collective.total_bytes;
        max_routed += collective.is_routed ? collective.total_bytes * members / (members - 1) : 0;
      }
      if (const auto* reshard = program_.commands[index].as<Instruction::Redistribution>();
          reshard != nullptr && max_routed > 0) {
        // Every row of a ragged tensor may travel, after a byte that says so.
        const TensorType& type = graph_.tensors[reshard->tensor].type;
        max_routed = 0;
        for (const TensorType& sent : {type, TensorType{{type.shape[0]}, DType::boolean}})
          max_routed += bytes_moved(reshard->move, sent, reshard->from, reshard->to, program_.mesh);
      }
      const int runs = program_.commands[index].runs(graph_);
      priced *= runs;
      max_routed *= runs;
      report_.bytes_moved += runs * ceil_div(moved, int64_t{runs} * program_.mesh.rank_count());
      const bool agrees = moved >= std::llround(priced) && moved <= std::llround(priced + max_routed);
      if (agrees || std::exchange(has_failed, true)) continue;
      report_.failures.push_back(fmt::format("{} moved {} bytes, but was priced at {}",
                                             describe_command(program_, index), moved, priced));
    }
    report_.bytes_moved /= program_.mesh.pipeline_size();
  }

  /// It is less than planned only where tensors lie on different submeshes, which a plan counts together.
  void check_memory(const cpu::MeshRun& sharded) {
    const std::vector<int64_t> planned = padded_peaks(program_);
    bool has_failed = false;
    for (int rank = 0; rank < count(sharded.ranks); ++rank) {
      const int64_t held = sharded.ranks[rank].peak_bytes, most = planned[program_.mesh.pipeline_rank(rank)];
      report_.peak_bytes = std::max(report_.peak_bytes, held);
      if (held > most && !std::exchange(has_failed, true))
        report_.failures.push_back(
            fmt::format("a rank held {} bytes, but the plan's peak is {}", held, most));
    }
  }

  const Program& program_;
  const Graph& graph_;
  uint64_t seed_;
  Launcher launcher_;
  Program single_;
  std::vector<Array> single_inputs_;
  std::vector<double> scales_;  ///< By tensor of the reference.
  std::vector<double> noise_;   ///< By output.
  double share_ = 0;  ///< That of the coarsest dtype in the graph, whose rounding any later tensor may carry.
  RunReport report_;
};

void check_expected_names(const Graph& graph, const NamedArrays& expected) {
  std::vector<std::string> names;
  for (const GraphOutput& output : graph.outputs) names.push_back(output.name);
  for (const auto& [name, array] : expected) {
    if (std::ranges::count(names, name) == 0)
      throw InputError("--expect has '{}', which is not an output of the graph{}", name,
                       did_you_mean(name, names));
  }
}

}  // namespace

RunReport prove(const Program& program, const std::vector<Array>& inputs, const NamedArrays& expected,
                uint64_t seed, Launcher launcher) {
  check_expected_names(program.graph(), expected);
  if (!launcher.run)
    launcher.run = [&](const Observer& observer) {
      return cpu::run_on_threads(program, inputs, seed, observer);
    };
  return Proof(program, inputs, seed, std::move(launcher)).run(expected);
}

}  // namespace dtplan::runtime
