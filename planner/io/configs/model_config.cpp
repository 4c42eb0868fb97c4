#include "planner/io/configs/model_config.h"

#include <algorithm>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/configs/decoder_settings.h"
#include "planner/io/configs/foreign_keys.h"

namespace dtplan::io {
namespace {

using Entry = Families::Entry;

/// The class that the checkpoint was saved from, which decides its head.
std::optional<Field> architecture_of(ConfigKeys& keys) {
  const std::optional<Field> given = keys.given("architectures");
  if (!given || given->json().is_string()) return given;
  return given->items().empty() ? std::nullopt : std::optional(given->items().front());
}

[[noreturn]] void refuse_family(const Field& name, const Families& families, const std::string& advice) {
  name.fail("'{}' is not one of {}; {}, or describe the family in a file for --family", name.text(),
            join(families.model_types(), ", "), advice);
}

const Entry& entry_for(const Json& document, const ModelStep& step, const Families& families,
                       const std::string& advice) {
  const Family root = families.root();
  ConfigKeys keys(document, step, root);
  const std::optional<Field> architecture = architecture_of(keys);
  std::optional<Field> name = keys.given("model_type");
  if (!name) name = architecture;
  if (!name) keys.fail_as_missing("model_type");
  const Entry* entry = families.of_type(name->text());
  if (entry == nullptr) entry = families.of_architecture(name->text());
  if (entry == nullptr) refuse_family(*name, families, advice);
  if (!architecture || entry->architectures.empty()) return *entry;
  const auto is_named = [&](const std::string& own) {
    return lowercase(own) == lowercase(architecture->text());
  };
  const bool is_retyped =
      keys.is_overridden("model_type") && families.of_architecture(architecture->text()) != nullptr;
  if (std::ranges::none_of(entry->architectures, is_named) && !is_retyped) {
    architecture->fail(
        "'{}' is not the causal language model of type {}, which is all that is built; {}, or plan that "
        "language model with --set architectures=null",
        architecture->text(), entry->model_type, advice);
  }
  return *entry;
}

/// The family of the decoder inside a multimodal model.
const Entry& inner_entry(const Field& decoder, const Entry& outer, const Families& families,
                         const std::string& advice) {
  const std::optional<Field> name = decoder.find("model_type");
  const Entry* entry = families.of_type(name ? name->text() : outer.decoder_type);
  if (entry == nullptr) refuse_family(decoder["model_type"], families, advice);
  if (!entry->decoder_key.empty()) decoder.fail("'{}' is not the type of a decoder", entry->model_type);
  return *entry;
}

/// The decoder's config, with the keys that transformers takes from the model around it.
Json inner_config(const Json& document, const Entry& outer) {
  const Field whole(document);
  Json inner = whole[outer.decoder_key].json();
  for (const char* key : {"architectures", "dtype", "torch_dtype", "quantization_config"}) {
    if (whole.find(key)) inner[key] = document[key];
  }
  if (whole.find("torch_dtype") && !whole.find("dtype")) inner.erase("dtype");
  if (const std::optional<Field> own = Field(outer.document).find("defaults")) {
    for (const auto& member : own->members()) {
      inner.erase(member.first);
      if (whole.find(member.first)) inner[member.first] = document[member.first];
    }
  }
  return inner;
}

void run_checks(Settings& settings, const std::string& advice) {
  for (const auto& [key, check] : settings.keys().family().checks) {
    const std::optional<Field> given = settings.keys().given(key);
    if (given && !settings.evaluate(check.holds).is_true())
      given->fail("{}; {}, or drop the key with --set {}=null", check.reason, advice, key);
  }
}

}  // namespace

bool is_model_config(const Json& document) {
  return !document.contains("ops") && (document.contains("model_type") || document.contains("architectures"));
}

models::DecoderConfig decoder_from_config(Json document, const ModelStep& given, const std::string& path) {
  ModelStep step = given;
  if (step.batch == 0) step.batch = step.usual_batch;
  if (step.length == 0) step.length = step.usual_length;
  if (step.is_for_trainer &&
      std::ranges::count(step.overrides, "dtype", &std::pair<std::string, std::string>::first) == 0)
    step.overrides.emplace_back("dtype", "bfloat16");
  if (step.batch == 0 || step.length == 0)
    throw InputError(
        "a model's config does not say how large a step is; give it, as in --batch 64 --seq 8192");
  const std::string advice =
      fmt::format("write its graph with 'python -m dtplan.export {} --batch {} --seq {}{}', and plan that",
                  path, step.batch, step.length, step.is_forward ? " --forward" : "");
  const Families families(step.family_files);
  const Entry* entry = &entry_for(document, step, families, advice);
  const Entry* outer = entry->decoder_key.empty() ? nullptr : entry;
  if (outer != nullptr) {
    entry = &inner_entry(Field(document)[outer->decoder_key], *outer, families, advice);
    if (Field(document).find("vision_config"))
      logging::warn("vision_config is ignored: only the decoder under {} is built", outer->decoder_key);
    document = inner_config(document, *outer);
  }
  const Family family = families.resolve(*entry, outer);
  ConfigKeys keys(std::move(document), step, family);
  for (const char* key : {"model_type", "architectures"}) keys.given(key);  // They have chosen the family.
  Settings settings(keys);
  refuse_foreign_keys(keys, advice);
  run_checks(settings, advice);
  models::DecoderConfig config = decoder_from_settings(settings, step);
  config.has_unfused_attention = step.has_unfused_attention;
  if (keys.given("quantization_config"))
    logging::warn("quantization_config is ignored: the weights are planned as {}", to_string(config.dtype));
  keys.check_overrides_were_read();
  return config;
}

}  // namespace dtplan::io
