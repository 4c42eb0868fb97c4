#pragma once

#include <set>

#include "planner/search/planner.h"
#include "planner/search/presets/presets.h"

/// What torchtitan and Megatron can be told, and the plan that it amounts to.
namespace dtplan {

enum class Trainer : uint8_t { torchtitan, megatron };
/// Each is also the name of its Framework.
constexpr std::array<std::string_view, 2> kTrainerNames = {"torchtitan", "megatron"};
inline std::string to_string(Trainer trainer) {
  return std::string(kTrainerNames[static_cast<size_t>(trainer)]);
}
std::optional<Trainer> trainer_named(std::string_view name);

/// What a trainer's rules ask of a decoder's training step. They are read off its graph.
struct DecoderFacts {
  /// Throws if the step is not that of a decoder in 16 bits.
  explicit DecoderFacts(const TrainingStep& step);

  int64_t batch = 0, length = 0;
  int64_t layers = 0, heads = 0, key_heads = 0, head_size = 0;
  int64_t width = 0, mlp_width = 0, expert_width = 0;
  int64_t experts = 0;                             ///< 0 for a dense model.
  bool has_head_norms = false, has_sinks = false;  ///< Weights as long as a head, or one for each head.
  bool has_latent_attention = false, ties_embeddings = false, predicts_further = false;
  std::set<int64_t> weight_sides, top_ks;
};

/// The ranks lie in this order from the outside in, but for `ep`: the experts fold onto the innermost `ep`
/// ranks.
struct Degrees {
  int pp = 1, replicas = 1, dp = 1, cp = 1, tp = 1, ep = 1;

  int64_t gpus() const { return int64_t{pp} * replicas * dp * cp * tp; }
  int data() const { return replicas * dp; }
  bool operator==(const Degrees&) const = default;
};

/// ZeRO's stages: what `dp` and `cp` shard, each with those before it. `replicas` shard nothing.
enum class Sharding : uint8_t { none, optimizer, gradients, parameters };

Sharding sharding_of(const Preset& preset);

struct TrainerLayout {
  Trainer trainer;
  Degrees degrees{};
  Sharding sharding = Sharding::none;
  RecipeOptions recipe{};
  Framework framework{};

  Mesh mesh() const;
  std::string strategy() const;
  /// The samples that a data-parallel rank has in a micro-batch.
  int64_t microbatch_size(const DecoderFacts& facts) const {
    return facts.batch / degrees.data() / recipe.microbatches.value_or(1);
  }
  /// Why the trainer cannot run it, or dtplan cannot price it; empty if both can. What `recipe` leaves open
  /// is not judged.
  std::string obstacle(const DecoderFacts& facts) const;
  /// `options`, held to it.
  PlanOptions applied_to(PlanOptions options) const;
};

/// `options` with the trainer's framework, and the recipe that both trainers always have.
PlanOptions for_trainer(Trainer trainer, PlanOptions options);

/// The inverse of TrainerLayout::mesh(). Throws a Rejection if the axes have other names or another order.
Degrees degrees_of(const Mesh& mesh, bool has_experts);

/// Empty if a stage begins inside a layer.
std::vector<int> layers_by_stage(const Pipeline& pipeline, const std::vector<int>& layer_starts);

/// The layout that a plan was made of. Throws a Rejection that says why, if there is none.
TrainerLayout layout_of(const Plan& plan, Trainer trainer);

}  // namespace dtplan
