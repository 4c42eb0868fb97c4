#include <cmath>
#include <numeric>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/trainers/shell_arguments.h"

namespace dtplan::io {
namespace {

constexpr auto kFp8Recipes = std::to_array<std::pair<const char*, Fp8>>({{"delayed", Fp8::delayed},
                                                                         {"tensorwise", Fp8::tensorwise},
                                                                         {"blockwise", Fp8::blockwise},
                                                                         {"mxfp8", Fp8::mxfp8}});

/// By ContextMethod, after `any`; and by Sharding.
const std::vector<std::string> kContextTypes = {"p2p", "all_gather", "a2a"};
const std::vector<std::string> kShardingStrategies = {"no_shard", "optim", "optim_grads",
                                                      "optim_grads_params"};

Launch read_megatron_launch(LaunchSettings& settings, int gpus) {
  const auto size = [&](const std::string& key) {
    const int64_t given = settings.number(key, 1);
    if (given > limits::kRanks) settings.fail(key, fmt::format("give 1 to {}", limits::kRanks));
    return static_cast<int>(given);
  };
  Degrees degrees{size("--pipeline-model-parallel-size"),
                  size("--num-distributed-optimizer-instances"),
                  1,
                  size("--context-parallel-size"),
                  size("--tensor-model-parallel-size"),
                  size("--expert-model-parallel-size")};
  if (1.0 * degrees.pp * degrees.replicas * degrees.cp * degrees.tp > limits::kRanks)
    throw InputError("its degrees multiply to more than {} GPUs, the limit", limits::kRanks);
  if (gpus == 0 && settings.has("--nproc-per-node"))
    gpus = static_cast<int>(std::min(int64_t{size("--nproc-per-node")} * size("--nnodes"), limits::kRanks));
  degrees.dp = remaining_ranks(gpus, degrees.gpus());
  for (const char* key : {"--micro-batch-size", "--seq-length"}) {
    if (!settings.has(key)) settings.fail(key, "it is missing, and Megatron needs it too");
  }
  const int64_t microbatch = settings.number("--micro-batch-size", 1);
  return {degrees, settings.number("--global-batch-size", microbatch * degrees.data()),
          settings.number("--seq-length", 1), microbatch};
}

/// The sizes that the file gives its model must be those of the graph.
void check_same_model(LaunchSettings& settings, const DecoderFacts& facts) {
  const auto expect = [&](const char* key, int64_t own) {
    if (settings.number(key, own, 0) != own)
      settings.fail(key, fmt::format("the model has {}; name the config of this model", own));
  };
  expect("--num-layers", facts.layers);
  expect("--num-attention-heads", facts.heads);
  expect("--num-experts", facts.experts);
  if (settings.has("--group-query-attention")) {
    expect("--num-query-groups", facts.key_heads);
  } else if (settings.has("--num-attention-heads") && facts.key_heads != facts.heads) {
    settings.fail("--group-query-attention",
                  fmt::format("it is missing, and the model has {} key heads", facts.key_heads));
  }
  if (!facts.has_latent_attention) expect("--kv-channels", facts.head_size);
  for (const auto& [key, holds] :
       {std::pair("--multi-latent-attention", facts.has_latent_attention),
        std::pair("--qk-layernorm", facts.has_head_norms || facts.has_latent_attention)}) {
    if (settings.has(key) && !holds) settings.fail(key, "the model has none; name the config of this model");
  }
  expect("--hidden-size", facts.width);
  // A mixture need have no dense layer.
  if (facts.experts == 0) expect("--ffn-hidden-size", facts.mlp_width);
  if (facts.experts > 0) expect("--moe-ffn-hidden-size", facts.expert_width);
  if ((settings.number("--mtp-num-layers", 0, 0) > 0) != facts.predicts_further)
    settings.fail("--mtp-num-layers", "give it and --mtp together, or neither");
  settings.has("--ffn-hidden-size");
  if (const char* key = "--moe-shared-expert-intermediate-size";
      settings.has(key) && !facts.weight_sides.contains(settings.number(key, 1)))
    settings.fail(key, "no weight of the model has that size; name the config of this model");
  for (const char* key : {"--vocab-size", "--padded-vocab-size"}) {
    // Padding and special tokens add a few in a hundred.
    const auto is_near = [&](int64_t side) { return std::abs(side - settings.number(key, 1)) <= side / 20; };
    if (settings.has(key) && std::ranges::none_of(facts.weight_sides, is_near))
      settings.fail(key, "the model has no such vocabulary; give --vocab, or name the config of this model");
  }
  if (settings.has("--moe-router-topk") && !facts.top_ks.contains(settings.number("--moe-router-topk", 1)))
    settings.fail("--moe-router-topk", "no router of the model picks so many; name the config of this model");
}

/// Writes out the repeats of "Et*3|(tt|)*29,L".
std::string unrolled(std::string text) {
  constexpr int64_t kLongest = 1 << 16;
  std::erase(text, ',');
  for (size_t star = text.find('*'); star != std::string::npos; star = text.find('*')) {
    const size_t end = std::min(text.find_first_not_of("0123456789", star + 1), text.size());
    const bool is_group = star > 0 && text[star - 1] == ')';
    const size_t begin = is_group ? text.rfind('(', star) : star - 1;
    const int64_t times = parse_integer(text.substr(star + 1, end - star - 1)).value_or(kLongest);
    if (begin >= star || times * static_cast<int64_t>(star - begin) + std::ssize(text) >= kLongest)
      return "?";
    const std::string part = is_group ? text.substr(begin + 1, star - begin - 2) : text.substr(begin, 1);
    text.erase(begin, end - begin);
    for (int64_t time = 0; time < times; ++time) text.insert(begin, part);
  }
  return text;
}

std::vector<int> megatron_stage_layers(LaunchSettings& settings, int ranks, int64_t layers) {
  const std::string listed = "--pipeline-model-parallel-layout";
  if (settings.has(listed)) {
    const std::string text = unrolled(settings.word(listed, ""));
    if (text.find_first_not_of("EtmL|") != std::string::npos)
      settings.fail(listed, "write it as in Et*3|(tt|)*6,L");
    std::vector<int> by_stage(1);
    for (const char letter : text)
      letter == '|' ? by_stage.push_back(0) : void(by_stage.back() += letter == 't' ? 1 : 0);
    return by_stage;
  }
  const int64_t embedding = settings.has("--account-for-embedding-in-pipeline-split") ? 1 : 0;
  const int64_t loss = settings.has("--account-for-loss-in-pipeline-split") ? 1 : 0;
  const int64_t first = settings.number("--decoder-first-pipeline-num-layers", -1, 0);
  const int64_t last = settings.number("--decoder-last-pipeline-num-layers", -1, 0);
  const int64_t others = ranks - (first < 0 ? 0 : 1) - (last < 0 ? 0 : 1);
  const int64_t usual =
      (layers + embedding + loss - std::max<int64_t>(first, 0) - std::max<int64_t>(last, 0)) /
      std::max<int64_t>(others, 1);
  const int64_t each = settings.number("--num-layers-per-virtual-pipeline-stage", 0);
  const int64_t chunks = settings.number("--num-virtual-stages-per-pipeline-rank",
                                         each > 0 ? std::max<int64_t>(1, usual / each) : 1);
  if (chunks * ranks > kMaxStages) throw InputError("it has over {} stages, the limit", kMaxStages);
  std::vector<int> by_stage;
  for (int64_t stage = 0; stage < chunks * ranks; ++stage) {
    const int64_t rank = stage % ranks;
    const int64_t own = rank == 0 && first >= 0 ? first : rank + 1 == ranks && last >= 0 ? last : usual;
    by_stage.push_back(static_cast<int>(std::max<int64_t>(
        0, own / chunks - (stage == 0 ? embedding : 0) - (stage + 1 == chunks * ranks ? loss : 0))));
  }
  return by_stage;
}

void read_megatron_recomputation(LaunchSettings& settings, const DecoderFacts& facts, TrainerLayout& layout) {
  RecipeOptions& recipe = layout.recipe;
  const size_t granularity = settings.choice("--recompute-granularity", {"selective", "full"},
                                             settings.has("--recompute-activations") ? 0 : 2);
  const bool is_by_block = settings.choice("--recompute-method", {"uniform", "block"}) == 1;
  const int64_t layers = settings.number("--recompute-num-layers", 1);
  std::vector<std::string> modules = settings.words("--recompute-modules");
  if (granularity != 0) modules.clear();
  if (settings.has("--moe-layer-recompute")) modules.emplace_back("moe");
  for (const std::string& module : modules) {
    if (std::ranges::count(split("layernorm mla_up_proj shared_experts", ' '), module) > 0 &&
        modules.size() == 1)
      LaunchSettings::approximate("--recompute-modules", module + " alone is priced as no recomputation");
    if (std::ranges::count(split("core_attn layernorm mla_up_proj shared_experts moe_act mlp moe", ' '),
                           module) == 0)
      settings.fail("--recompute-modules", fmt::format("dtplan does not know the module '{}'", module));
  }
  const auto lists = [&](const char* name) { return std::ranges::count(modules, name) > 0; };
  // Fused attention keeps no scores to begin with, and the norms' results alone are little.
  recipe.recompute = granularity == 1                           ? Recompute::full
                     : lists(facts.experts > 0 ? "moe" : "mlp") ? Recompute::mlp
                     : facts.experts > 0 && lists("moe_act")    ? Recompute::pointwise
                                                                : Recompute::none;
  if (granularity != 1) return;
  if (!is_by_block && layers > 1)
    settings.fail("--recompute-num-layers", "dtplan prices a checkpoint for each layer, so give 1");
  const int64_t most = recipe.stage_layers.empty() ? facts.layers : std::ranges::max(recipe.stage_layers);
  if (is_by_block)
    recipe.recomputed_share = std::min(1.0, static_cast<double>(layers) / static_cast<double>(most));
}

void read_megatron_kernels(LaunchSettings& settings, const DecoderFacts& facts, TrainerLayout& layout) {
  Framework& framework = layout.framework;
  if (!settings.has("--bf16") && !settings.has("--fp16"))
    settings.fail("--bf16", "it is missing, and dtplan prices 16-bit training");
  settings.choice("--transformer-impl", {"transformer_engine"});
  settings.choice("--optimizer", {"adam"});
  if (settings.choice("--attention-backend", {"auto", "fused", "flash"}) == 2)
    framework.attention = AttentionLibrary::flash2;
  if (layout.degrees.tp > 1 && !settings.has("--sequence-parallel"))
    settings.fail("--sequence-parallel", "it is missing, and dtplan prices tensor parallelism with it");
  layout.recipe.sums_in_half = settings.has("--grad-reduce-in-bf16");
  layout.recipe.fuses_loss = settings.has("--cross-entropy-loss-fusion");
  framework.fuses_accumulation = !settings.has("--no-gradient-accumulation-fusion");
  framework.clips_gradients = parse_real(settings.word("--clip-grad", "1")) != 0;
  const size_t recipe = settings.choice("--fp8-recipe", {"delayed", "tensorwise", "blockwise", "mxfp8"});
  layout.recipe.fp8 = settings.has("--fp8-format") ? kFp8Recipes.at(recipe).second : Fp8::none;
  settings.choice("--fp8-format", {"hybrid", "e4m3"});
  if (layout.recipe.fp8 != Fp8::none && layout.recipe.fp8 <= Fp8::tensorwise &&
      layout.sharding != Sharding::none && !settings.has("--fp8-param-gather"))
    LaunchSettings::approximate("--fp8-param-gather",
                                "it is missing, but weights are priced as gathered in fp8");
  if (facts.experts > 0 && !settings.has("--moe-permute-fusion"))
    LaunchSettings::approximate("--moe-permute-fusion",
                                "it is missing, but sorting tokens is priced as fused");
  for (const char* key : {"--attention-dropout", "--hidden-dropout"}) {
    if (parse_real(settings.word(key, "0")) != 0)
      LaunchSettings::approximate(key, "dropout is priced as the model's config has it");
  }
  const std::string etp = "--expert-tensor-parallel-size";
  if (settings.number(etp, layout.degrees.tp) > 1 && facts.experts > 0)
    settings.fail(etp, "dtplan prices no tensor parallelism inside experts, so give 1");
  if (!settings.has("--moe-grouped-gemm") && facts.experts > layout.degrees.ep)
    settings.fail("--moe-grouped-gemm", "it is missing, and dtplan prices experts with it");
  if (settings.has("--moe-router-force-load-balancing")) layout.recipe.expert_imbalance = 1;
  const std::string dispatcher = "--moe-token-dispatcher-type";
  if (layout.degrees.ep == 1) return void(settings.has(dispatcher));
  if (!settings.has(dispatcher))
    settings.fail(dispatcher, "dtplan prices alltoall or flex, and the default is allgather");
  framework.dispatcher =
      settings.choice(dispatcher, {"alltoall", "flex"}) == 0 ? Dispatcher::alltoall : Dispatcher::deepep;
}

void read_megatron_layout(LaunchSettings& settings, const DecoderFacts& facts, TrainerLayout& layout) {
  check_same_model(settings, facts);
  layout.sharding = settings.has("--use-distributed-optimizer") ? Sharding::optimizer : Sharding::none;
  const size_t strategy = settings.choice("--data-parallel-sharding-strategy", kShardingStrategies, 3);
  if (settings.has("--use-megatron-fsdp")) layout.sharding = static_cast<Sharding>(strategy);
  const std::vector<int> layers = megatron_stage_layers(settings, layout.degrees.pp, facts.layers);
  if (layout.degrees.pp > 1) layout.recipe.stage_layers = layers;
  layout.recipe.schedule =
      count(layers) > layout.degrees.pp ? ScheduleKind::interleaved : ScheduleKind::one_f_one_b;
  read_megatron_recomputation(settings, facts, layout);
  read_megatron_kernels(settings, facts, layout);
  Framework& framework = layout.framework;
  const auto set = [&](Overlap kind, const char* key) {
    framework.overlaps[static_cast<size_t>(kind)] = settings.has(key);
  };
  set(Overlap::gradients, "--overlap-grad-reduce");
  set(Overlap::updates, "--overlap-param-gather");
  set(Overlap::matmuls, "--tp-comm-overlap");
  set(Overlap::experts, "--overlap-moe-expert-parallel-comm");
  framework.context = static_cast<ContextMethod>(1 + settings.choice("--cp-comm-type", kContextTypes));
}

std::string stage_layout(const std::vector<int>& layers) {
  std::vector<std::string> stages;
  for (const int own : layers) stages.push_back(own > 3 ? fmt::format("t*{}", own) : std::string(own, 't'));
  return "'E" + join(stages, "|") + ",L'";
}

std::string write_megatron(const TrainerLayout& layout, const DecoderFacts& facts) {
  const auto& [pp, replicas, dp, cp, tp, ep] = layout.degrees;
  const RecipeOptions& recipe = layout.recipe;
  const Framework& framework = layout.framework;
  const bool has_fsdp = layout.sharding > Sharding::optimizer;
  std::string text = "# Give the model's own arguments too.";
  if (tp * cp > 1 && !has_fsdp) text += " Before Blackwell, set CUDA_DEVICE_MAX_CONNECTIONS=1.";
  text += "\n";
  const auto add = [&](bool holds, std::string_view flag, const auto&... value) {
    if (holds) text += (std::string(flag) + ... + fmt::format(" {}", value)) + "\n";
  };
  add(true, "--seq-length", facts.length);
  add(true, "--global-batch-size", facts.batch);
  add(true, "--micro-batch-size", layout.microbatch_size(facts));
  add(true, "--bf16");
  add(true, "--tensor-model-parallel-size", tp);
  add(tp > 1, "--sequence-parallel");
  add(framework.has(Overlap::matmuls), "--tp-comm-overlap");
  add(true, "--context-parallel-size", cp);
  add(cp > 1, "--cp-comm-type", kContextTypes.at(static_cast<size_t>(framework.context) - 1));
  add(true, "--pipeline-model-parallel-size", pp);
  add(pp > 1, "--pipeline-model-parallel-layout", stage_layout(recipe.stage_layers));
  add(facts.experts > 0, "--expert-model-parallel-size", ep);
  add(facts.experts > 0, "--expert-tensor-parallel-size", 1);
  add(facts.experts > 0, "--moe-grouped-gemm");
  add(facts.experts > 0, "--moe-permute-fusion");
  const bool has_deepep = framework.dispatcher == Dispatcher::deepep && ep > 1;
  add(facts.experts > 0, "--moe-token-dispatcher-type", has_deepep ? "flex" : "alltoall");
  add(has_deepep, "--moe-flex-dispatcher-backend", "deepep");
  add(has_deepep, "--moe-router-dtype", "fp32");
  add(framework.has(Overlap::experts), "--overlap-moe-expert-parallel-comm");
  add(layout.sharding != Sharding::none, "--use-distributed-optimizer");
  add(replicas > 1, "--num-distributed-optimizer-instances", replicas);
  add(has_fsdp, "--use-megatron-fsdp");
  add(has_fsdp, "--data-parallel-sharding-strategy",
      kShardingStrategies.at(static_cast<size_t>(layout.sharding)));
  add(has_fsdp, "--ckpt-format", "fsdp_dtensor");
  add(framework.has(Overlap::gradients), "--overlap-grad-reduce");
  add(framework.has(Overlap::updates), "--overlap-param-gather");
  add(recipe.sums_in_half, "--grad-reduce-in-bf16");
  add(recipe.fuses_loss, "--cross-entropy-loss-fusion");
  add(!framework.fuses_accumulation, "--no-gradient-accumulation-fusion");
  add(!framework.clips_gradients, "--clip-grad", 0);
  add(framework.attention == AttentionLibrary::flash2, "--attention-backend", "flash");
  add(facts.predicts_further, "--mtp-num-layers", 1);
  const bool is_full = recipe.recompute == Recompute::full, is_part = recipe.recomputed_share < 1;
  add(recipe.recompute != Recompute::none, "--recompute-granularity", is_full ? "full" : "selective");
  add(is_full, "--recompute-method", is_part ? "block" : "uniform");
  add(is_full, "--recompute-num-layers",
      is_part ? std::lround(recipe.recomputed_share * static_cast<double>(facts.layers)) : 1);
  add(recipe.recompute == Recompute::mlp, "--recompute-modules",
      facts.experts > 0 ? "layernorm mlp moe" : "mlp");
  add(recipe.recompute == Recompute::pointwise, "--recompute-modules", "layernorm moe_act");
  for (const auto& [name, kind] : kFp8Recipes) {
    add(recipe.fp8 == kind, "--fp8-format", kind == Fp8::blockwise || kind == Fp8::mxfp8 ? "e4m3" : "hybrid");
    add(recipe.fp8 == kind, "--fp8-recipe", name);
  }
  add(recipe.fp8 != Fp8::none && layout.sharding != Sharding::none && recipe.fp8 <= Fp8::tensorwise,
      "--fp8-param-gather");
  return text;
}

}  // namespace

const TrainerFormat& megatron_format() {
  static const TrainerFormat format{
      "Megatron-Core 0.21", parse_shell_arguments, read_megatron_launch, read_megatron_layout, write_megatron,
      // The launcher's.
      "nproc-per-node nnodes node-rank master-* rdzv-* standalone max-restarts tee redirects nodes ntasks* "
      "gpus* gres container-* no-container-* mpi output error partition account job-name time exclusive "
      // Data, logs, checkpoints and the course of training. No glob may match a flag that changes a step.
      "*data-path *data-args-path data-cache-path mock-data dataloader-type *data-sharding "
      "data-parallel-random-init num-dataset-builder-threads merge-file split num-workers tokenizer-* "
      "tiktoken-* trust-remote-code vocab-file vocab-extra-ids make-vocab-size-divisible-by eod-mask-loss "
      "no-create-attention-mask-in-dataloader reset-position-ids no-mmap-bin-files log-* logging-level "
      "*tensorboard* wandb-* *one-logger* timing-* profile* use-pytorch-profiler record-memory-history "
      "memory-snapshot-path save save-interval save-retain-interval no-save-* async-save non-persistent-* "
      "load "
      "no-load-* pretrained-checkpoint *ckpt* finetune exit-* eval-* train-iters train-samples seed lr lr-* "
      "min-lr decoupled-* *weight-decay* adam-* *init-method-* *loss-scale* hysteresis *opt-param-scheduler "
      "distributed-* *check-for-* rerun-mode manual-gc* calculate-per-token-loss no-initialization "
      "use-cpu-initialization init-model-with-meta-device "
      // What the model is, which its config says.
      "*max-position-embeddings position-embedding-type no-position-embedding *rotary* *rope-scaling* "
      "rope-type yarn-* normalization norm-epsilon apply-layernorm-1p swiglu squared-relu "
      "disable-bias-linear "
      "add-qkv-bias untie-embeddings-and-output-weights attention-dropout hidden-dropout qk-layernorm "
      "num-query-groups q-lora-rank kv-lora-rank qk-*head-dim v-head-dim "
      "mscale* moe-layer-freq moe-shared-expert-intermediate-size moe-router-* moe-*-loss-coeff "
      "mtp-loss-scaling-factor "
      // What is priced as being on, or is too little to count.
      "use-mcore-models use-flash-attn sequence-parallel moe-permute-fusion moe-flex-dispatcher-backend "
      "moe-enable-deepep moe-per-layer-logging fp8-param-gather fp8-amax-* fp8-margin fp16 "
      "attention-softmax-in-fp32 "
      "no-masked-softmax-fusion accumulate-allreduce-grads-in-fp32 cross-entropy-fusion-impl "
      "apply-query-key-layer-scaling"};
  return format;
}

}  // namespace dtplan::io
