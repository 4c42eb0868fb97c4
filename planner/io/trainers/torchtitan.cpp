#include <toml++/toml.h>

#include <cmath>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/io/trainers/launch_settings.h"

namespace dtplan::io {
namespace {

/// A list inside a list is one word, with spaces between its items.
std::string toml_word(const toml::node& node) {
  if (const toml::array* list = node.as_array()) {
    std::vector<std::string> items;
    for (const toml::node& item : *list) items.push_back(toml_word(item));
    return join(items, " ");
  }
  if (node.is_boolean()) return node.value_or(false) ? "true" : "false";
  if (node.is_number()) return fmt::format("{}", node.value_or(0.0));
  return node.value_or(std::string());
}

void add_table(const toml::table& table, const std::string& prefix, LaunchSettings& settings) {
  for (const auto& [name, node] : table) {
    const std::string key = prefix + std::string(name.str());
    if (node.is_table()) {
      add_table(*node.as_table(), key + ".", settings);
      continue;
    }
    std::vector<std::string> words = {toml_word(node)};
    if (const toml::array* list = node.as_array()) {
      words.clear();
      for (const toml::node& item : *list) words.push_back(toml_word(item));
    }
    settings.add(key, std::move(words), static_cast<int>(node.source().begin.line));
  }
}

LaunchSettings parse_toml(const std::string& text) {
  LaunchSettings settings;
  try {
    add_table(toml::parse(text), "", settings);
  } catch (const toml::parse_error& error) {
    throw InputError("line {}: {}; it must be torchtitan's TOML", error.source().begin.line,
                     error.description());
  }
  return settings;
}

/// torchtitan takes a list of names as one text with commas too.
std::vector<std::string> names_in(LaunchSettings& settings, const std::string& key) {
  std::vector<std::string> names;
  for (const std::string& word : settings.words(key)) {
    for (const std::string_view name : split(word, ',')) names.emplace_back(name);
  }
  return names;
}

Launch read_titan_launch(LaunchSettings& settings, int gpus) {
  const auto degree = [&](const char* kind, int otherwise = 1) {
    const std::string key = fmt::format("parallelism.{}_degree", kind);
    const int64_t given = settings.number(key, otherwise, otherwise);
    if (given == 0 || given > limits::kRanks) settings.fail(key, fmt::format("give 1 to {}", limits::kRanks));
    return static_cast<int>(given);
  };
  Degrees degrees{degree("pipeline_parallel"), degree("data_parallel_replicate"), 1,
                  degree("context_parallel"),  degree("tensor_parallel"),         degree("expert_parallel")};
  const int shards = degree("data_parallel_shard", -1);
  if (1.0 * degrees.pp * degrees.replicas * degrees.cp * degrees.tp * std::abs(shards) > limits::kRanks)
    throw InputError("its degrees multiply to more than {} GPUs, the limit", limits::kRanks);
  degrees.dp = shards > 0 ? shards : remaining_ranks(gpus, degrees.gpus());
  if (degree("expert_tensor_parallel") > 1)
    settings.fail("parallelism.expert_tensor_parallel_degree",
                  "dtplan prices no tensor parallelism inside experts");
  const int64_t local = settings.number("training.local_batch_size", 8);
  const int64_t global = settings.number("training.global_batch_size", -1, -1);
  const int64_t batch = global > 0 ? global : local * degrees.data();
  const int64_t piece = settings.number("parallelism.pipeline_parallel_microbatch_size", 1);
  if (degrees.pp > 1 && batch != local * degrees.data())
    settings.fail("training.global_batch_size",
                  "dtplan prices one pass of a pipeline a step; make it local_batch_size times the "
                  "data-parallel ranks");
  return {degrees, batch, settings.number("training.seq_len", 2048), degrees.pp > 1 ? piece : local};
}

const std::vector<std::string>& titan_schedules() {
  // By ScheduleKind. torchtitan lacks the two that have no name.
  static const std::vector<std::string> names = {"GPipe", "1F1B",          "Interleaved1F1B", "",
                                                 "",      "ZBVZeroBubble", "DualPipeV"};
  return names;
}

/// With no list of modules, the embedding and the head each count as some layers, and the first stages take
/// what is over.
std::vector<int> titan_stage_layers(LaunchSettings& settings, const TrainerLayout& layout, int64_t layers) {
  const int64_t first = settings.number("parallelism.pipeline_parallel_first_stage_less_layers", 1, 0);
  const int64_t last = settings.number("parallelism.pipeline_parallel_last_stage_less_layers", 1, 0);
  const int64_t each = settings.number("parallelism.pipeline_parallel_layers_per_stage", 0);
  std::vector<int> by_stage;
  for (const std::string& stage : settings.words("parallelism.module_fqns_per_model_part")) {
    const auto is_layer = [](std::string_view module) { return module.starts_with("layers."); };
    by_stage.push_back(static_cast<int>(std::ranges::count_if(split(stage, ' '), is_layer)));
  }
  if (!by_stage.empty() || layout.degrees.pp == 1) return by_stage;
  const int64_t all = layers + first + last;
  const int64_t stages =
      each > 0 ? ceil_div(all, each)
               : layout.degrees.pp * (layout.recipe.schedule > ScheduleKind::one_f_one_b ? 2 : 1);
  if (all / stages < std::max({first, last, int64_t{1}}) || stages > kMaxStages)
    throw InputError("{} layers are too few for its {} stages", layers, stages);
  for (int64_t stage = 0; stage < stages; ++stage)
    by_stage.push_back(static_cast<int>(all / stages + (stage < all % stages ? 1 : 0) -
                                        (stage == 0 ? first : 0) - (stage + 1 == stages ? last : 0)));
  return by_stage;
}

void read_titan_recomputation(LaunchSettings& settings, const DecoderFacts& facts, RecipeOptions& recipe) {
  const size_t mode = settings.choice("activation_checkpoint.mode", {"selective", "none", "full"});
  const std::string key = "activation_checkpoint.selective_ac_option";
  const bool is_by_op = settings.word(key, "2") == "op";
  recipe.recompute = mode == 1               ? Recompute::none
                     : mode == 0 && is_by_op ? Recompute::selective
                                             : Recompute::full;
  if (mode != 0 || is_by_op) return;
  const int64_t recomputed = facts.layers / settings.number(key, 2);  // Every n-th layer.
  recipe.recomputed_share =
      recomputed == 0 ? 1 : static_cast<double>(recomputed) / static_cast<double>(facts.layers);
  if (recomputed == 0) recipe.recompute = Recompute::none;
}

Fp8 read_titan_fp8(LaunchSettings& settings, const DecoderFacts& facts) {
  const std::string key = "model.converters";
  std::vector<std::string> converters = names_in(settings, key);
  std::ranges::sort(converters);
  if (converters.empty()) return Fp8::none;
  for (const std::string kind : {"float8", "mx"}) {
    std::vector<std::string> wanted = {"quantize.linear." + kind};
    if (facts.experts > 0) wanted.insert(wanted.begin(), "quantize.grouped_mm." + kind);
    if (converters != wanted) continue;
    const std::string filter = "quantize.linear." + kind + ".filter_fqns";
    const std::vector<std::string> skipped = names_in(settings, filter);
    for (const std::string& name : skipped) {
      if (name != "output" && !name.ends_with("router.gate") && name != "auto_filter_small_kn")
        settings.fail(filter, fmt::format("dtplan prices every large linear layer in fp8, '{}' too", name));
    }
    if (std::ranges::count(skipped, "output") == 0 && (kind == "float8" || settings.has(filter)))
      LaunchSettings::approximate(filter, "it lacks \"output\", but the head is priced in 16 bits");
    if (kind == "mx") return Fp8::mxfp8;
    settings.choice("quantize.linear.float8.emulate", {"false"});
    if (settings.choice("quantize.linear.float8.recipe_name", {"tensorwise", "rowwise"}) == 1)
      return Fp8::rowwise;
    if (const char* gathers = "quantize.linear.float8.enable_fsdp_float8_all_gather";
        !settings.flag(gathers, false))
      LaunchSettings::approximate(gathers, "it is off, but weights are priced as gathered in fp8");
    return Fp8::tensorwise;
  }
  settings.fail(key,
                "dtplan prices quantize.linear.float8 or .mx, with quantize.grouped_mm of the same kind in a "
                "mixture of experts");
}

void read_titan_layout(LaunchSettings& settings, const DecoderFacts& facts, TrainerLayout& layout) {
  Degrees& degrees = layout.degrees;
  RecipeOptions& recipe = layout.recipe;
  Framework& framework = layout.framework;
  for (const auto& [key, only] : std::initializer_list<std::pair<const char*, const char*>>{
           {"training.enable_cpu_offload", "false"},
           {"training.mixed_precision_param", "bfloat16"},
           {"training.mixed_precision_reduce", "float32"},
           {"optimizer.early_step_in_backward", "false"},
           {"optimizer.implementation", "fused"},
           {"parallelism.disable_loss_parallel", "false"},
           {"parallelism.pipeline_parallel_schedule_csv", ""},
           {"parallelism.context_parallel_load_balancer", "headtail"},
           {"compile.backend", "inductor"},
           {"debug.deterministic", "false"},
           {"fault_tolerance.enable", "false"}})
    settings.choice(key, {only});
  settings.choice("optimizer.name", {"AdamW", "Adam"});
  recipe.is_mixed = settings.choice("training.dtype", {"float32", "bfloat16"}) == 0;
  if (settings.flag("debug.moe_force_load_balance", false)) recipe.expert_imbalance = 1;

  const std::string reshard = "parallelism.fsdp_reshard_after_forward";
  const size_t policy = settings.choice(reshard, {"default", "never", "always"});
  if (degrees.pp > 1 && policy == 2)
    settings.fail(reshard, "dtplan prices a pipeline with its weights kept gathered");
  layout.sharding = degrees.pp > 1 ? Sharding::optimizer
                    : policy == 1  ? Sharding::gradients
                                   : Sharding::parameters;
  if (degrees.dp * degrees.cp == 1) {
    layout.sharding = Sharding::none;
    std::swap(degrees.dp, degrees.replicas);
  }
  std::vector<std::string> schedules = titan_schedules();
  std::erase(schedules, "");
  const std::string schedule =
      schedules[settings.choice("parallelism.pipeline_parallel_schedule", schedules, 1)];
  recipe.schedule =
      static_cast<ScheduleKind>(std::ranges::find(titan_schedules(), schedule) - titan_schedules().begin());
  recipe.stage_layers = titan_stage_layers(settings, layout, facts.layers);
  read_titan_recomputation(settings, facts, recipe);
  recipe.fp8 = read_titan_fp8(settings, facts);

  const std::vector<std::string> parts = settings.has("compile.components")
                                             ? names_in(settings, "compile.components")
                                             : std::vector<std::string>{"model", "loss"};
  const bool compiles = settings.flag("compile.enable", false);
  const bool of_model = compiles && std::ranges::count(parts, "model") > 0;
  const bool of_loss = compiles && std::ranges::count(parts, "loss") > 0;
  recipe.is_fused = of_model || of_loss;
  recipe.fuses_loss = of_loss || !recipe.is_fused;
  recipe.fuses_model = of_model || !recipe.is_fused;
  const auto set = [&](Overlap kind, bool is_on) { framework.overlaps[static_cast<size_t>(kind)] = is_on; };
  set(Overlap::matmuls, settings.flag("parallelism.enable_async_tensor_parallel", false) && degrees.tp > 1);
  set(Overlap::experts, settings.flag("parallelism.pipeline_parallel_expert_parallel_overlap", true) &&
                            degrees.ep > 1 && degrees.pp > 1 && recipe.schedule == ScheduleKind::dualpipe_v);
  // Only its validation reads this.
  settings.choice("parallelism.context_parallel_rotate_method", {"allgather", "alltoall"});
  framework.dispatcher =
      settings.choice("parallelism.expert_parallel_comm_backend", {"standard", "deepep"}) == 0
          ? Dispatcher::alltoall
          : Dispatcher::deepep;
}

std::string titan_pipeline(const TrainerLayout& layout, const DecoderFacts& facts) {
  const std::vector<int>& layers = layout.recipe.stage_layers;
  std::string text = fmt::format(
      "pipeline_parallel_schedule = \"{}\"\npipeline_parallel_microbatch_size = {}\n"
      "pipeline_parallel_expert_parallel_overlap = {}\nmodule_fqns_per_model_part = [\n",
      titan_schedules()[static_cast<size_t>(layout.recipe.schedule.value_or(ScheduleKind::one_f_one_b))],
      layout.microbatch_size(facts), layout.framework.has(Overlap::experts));
  for (int stage = 0, layer = 0; stage < count(layers); ++stage) {
    std::vector<std::string> modules;
    if (stage == 0) modules.emplace_back("tok_embeddings");
    for (const int end = layer + layers[stage]; layer < end; ++layer)
      modules.push_back(fmt::format("layers.{}", layer));
    if (stage + 1 == count(layers)) modules.insert(modules.end(), {"norm", "output"});
    text += fmt::format("  [\"{}\"],\n", join(modules, "\", \""));
  }
  return text + "]\n";
}

std::string titan_fp8(Fp8 recipe, const DecoderFacts& facts) {
  if (recipe == Fp8::none) return "";
  const char* const kind = recipe == Fp8::mxfp8 ? "mx" : "float8";
  std::string text = fmt::format(
      "\n[model]\nconverters = [\"quantize.linear.{0}\"{1}]\n\n[quantize.linear.{0}]\nfilter_fqns = "
      "[\"output\", \"router.gate\"]\n",
      kind, facts.experts > 0 ? fmt::format(", \"quantize.grouped_mm.{}\"", kind) : "");
  if (recipe == Fp8::rowwise) text += "recipe_name = \"rowwise\"\n";
  if (recipe == Fp8::tensorwise)
    text += "enable_fsdp_float8_all_gather = true\nprecompute_float8_dynamic_scale_for_fsdp = true\n";
  return facts.experts == 0 ? text
                            : text + fmt::format("\n[quantize.grouped_mm.{}]\nfqns = [\"experts\"]\n", kind);
}

std::string write_titan(const TrainerLayout& layout, const DecoderFacts& facts) {
  const auto& [pp, replicas, dp, cp, tp, ep] = layout.degrees;
  const RecipeOptions& recipe = layout.recipe;
  const Framework& framework = layout.framework;
  const bool shards = layout.sharding != Sharding::none;
  std::string text =
      fmt::format("\n[training]\nlocal_batch_size = {}\nglobal_batch_size = {}\nseq_len = {}\n{}",
                  pp > 1 ? facts.batch / layout.degrees.data() : layout.microbatch_size(facts), facts.batch,
                  facts.length, recipe.is_mixed ? "" : "dtype = \"bfloat16\"\n");
  text += fmt::format(
      "\n[parallelism]\ndata_parallel_replicate_degree = {}\ndata_parallel_shard_degree = {}\n"
      "fsdp_reshard_after_forward = \"{}\"\ntensor_parallel_degree = {}\nenable_async_tensor_parallel = {}\n"
      "context_parallel_degree = {}\n",
      shards ? replicas : dp, shards ? dp : 1, layout.sharding == Sharding::gradients ? "never" : "default",
      tp, framework.has(Overlap::matmuls), cp);
  if (facts.experts > 0)
    text += fmt::format(
        "expert_parallel_degree = {}\nexpert_tensor_parallel_degree = 1\nexpert_parallel_comm_backend = "
        "\"{}\"\n",
        ep, framework.dispatcher == Dispatcher::deepep ? "deepep" : "standard");
  text += fmt::format("pipeline_parallel_degree = {}\n{}", pp, pp > 1 ? titan_pipeline(layout, facts) : "");
  const bool is_by_layer = recipe.recomputed_share < 1;
  text += fmt::format("\n[activation_checkpoint]\nmode = \"{}\"\n",
                      is_by_layer ? "selective" : to_string(recipe.recompute.value_or(Recompute::none)));
  if (is_by_layer || recipe.recompute == Recompute::selective)
    text += fmt::format(
        "selective_ac_option = \"{}\"\n",
        is_by_layer ? std::to_string(std::lround(std::floor(1 / recipe.recomputed_share + 1e-9))) : "op");
  text += fmt::format("\n[compile]\nenable = {}\ncomponents = [{}]\n", recipe.is_fused,
                      !recipe.fuses_model ? R"("loss")"
                      : recipe.fuses_loss ? R"("model", "loss")"
                                          : R"("model")");
  return text + titan_fp8(recipe.fp8, facts);
}

}  // namespace

const TrainerFormat& torchtitan_format() {
  static const TrainerFormat format{
      "torchtitan 0.2.2",
      parse_toml,
      read_titan_launch,
      read_titan_layout,
      write_titan,
      "job.* profiling.* metrics.* lr_scheduler.* checkpoint.* validation.* comm.* memory_estimation.* "
      "fault_tolerance.* quantize.* debug.seed debug.deterministic_warn_only optimizer.lr optimizer.beta? "
      "optimizer.eps optimizer.weight_decay training.data* training.steps training.max_norm training.gc_* "
      "model.name model.flavor model.*_path model.print_after_conversion activation_checkpoint.debug "
      "activation_checkpoint.preserve_rng_state activation_checkpoint.determinism_check "
      "activation_checkpoint.early_stop activation_checkpoint.*memory_budget*"};
  return format;
}

}  // namespace dtplan::io
