#include "planner/io/configs/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "planner/base/arithmetic.h"

namespace dtplan::io {
namespace {

using models::Rope;
constexpr double kTurn = 2 * std::numbers::pi;

double positive_or(const Field& parameters, std::string_view key, double otherwise) {
  return parameters.find(key) ? Settings::positive_in(parameters[key]) : otherwise;
}

/// YaRN takes a 0 for a key that is left out.
double nonzero_or(const Field& parameters, std::string_view key, double otherwise) {
  return parameters.find(key) && parameters[key].real() != 0 ? Settings::positive_in(parameters[key])
                                                             : otherwise;
}

/// The sets of parameters that bear on the current layer, weakest first. The last gives the kind of scaling,
/// and the others only a theta or a fraction that it lacks.
std::vector<Field> parameter_sets(Settings& settings) {
  ConfigKeys& keys = settings.keys();
  const bool is_by_type = settings.flag("rotary.by_layer_type");
  const std::string type = settings["attention.type"].text();
  std::vector<Field> sets;
  const auto add = [&](const std::optional<Field>& set, bool is_replaced) {
    if (!set) return;
    const bool is_nested = std::ranges::any_of(
        set->members(), [](const auto& member) { return member.second.json().is_object(); });
    if (!is_nested) {
      if (!is_by_type || type == "full_attention") sets.push_back(*set);
    } else if (is_by_type) {
      if (const std::optional<Field> own = set->find(type)) sets.push_back(*own);
    } else if (!is_replaced) {
      set->fail("all of this family's layers have the same rotary embeddings; give one set of parameters");
    }
  };
  std::optional<Field> scaling = keys.in_file("rope_scaling");
  if (scaling && scaling->json().empty()) scaling.reset();
  const std::optional<Field> parameters = keys.in_file("rope_parameters");
  const bool is_overridden = keys.is_overridden("rope_parameters");
  const bool is_flat = parameters && (parameters->find("rope_type") || parameters->find("rope_theta"));
  if (is_by_type && is_flat && !is_overridden)
    parameters->fail("this family has a set for each layer type; put it under \"full_attention\"");
  // "rope_scaling" replaces the whole of "rope_parameters", unless that is by layer type.
  if (!scaling || is_by_type) add(parameters, is_overridden);
  add(scaling, is_overridden);
  const std::optional<Field> overriding = keys.given("rope_parameters");
  if (is_overridden) {
    static const Json no_scaling = Json::object();
    add(overriding.value_or(Field(no_scaling)), false);
  } else if (sets.empty()) {
    add(Field(keys.family().defaults).find("rope_parameters"), false);
  }
  return sets;
}

/// A key among the parameters goes before the setting, unless the user has overridden that.
double strongest(Settings& settings, const std::vector<Field>& sets, const std::string& setting,
                 std::string_view key) {
  double value = settings.positive(setting);
  if (settings.keys().is_overridden(settings.evaluate(setting).key)) return value;
  for (const Field& set : sets) value = positive_or(set, key, value);
  return value;
}

int64_t rotated_width(Settings& settings, const std::vector<Field>& sets, int64_t head_width) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  double fraction = 1;
  if (settings.find("rotary.fraction")) {
    fraction = strongest(settings, sets, "rotary.fraction", kKey);
  } else if (!sets.empty() && positive_or(sets.back(), kKey, 1) != 1) {
    sets.back()[kKey].fail("this family rotates the whole of each head; leave it out");
  }
  if (fraction > 1) throw InputError("{}: {} is more than a whole head", kKey, fraction);
  const auto width = static_cast<int64_t>(static_cast<double>(head_width) * fraction);
  if (width == 0 || width % 2 != 0)
    throw InputError("rotary positions need an even head size, not {}; change --head-dim", width);
  return width;
}

/// YaRN's factor for the magnitude of queries and keys.
double yarn_gain(double factor, double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); }

void read_yarn(const Field& parameters, double trained_length, Rope& rope) {
  const auto width = static_cast<double>(rope.width);
  // The index of the frequency that turns this many times within the trained length.
  const auto index_turning = [&](double turns) {
    return width * std::log(trained_length / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  double fast = index_turning(nonzero_or(parameters, "beta_fast", 32));
  double slow = index_turning(nonzero_or(parameters, "beta_slow", 1));
  if (parameters.find("truncate") ? parameters["truncate"].flag() : !parameters.json().contains("truncate")) {
    fast = std::floor(fast);
    slow = std::ceil(slow);
  }
  if (!std::isfinite(fast) || !std::isfinite(slow)) parameters.fail("YaRN needs a rope_theta other than 1");
  rope.scaling = Rope::by_index;
  rope.kept_at = std::max(fast, 0.0);
  rope.divided_at = std::min(slow, width - 1);
  if (rope.divided_at == rope.kept_at) rope.divided_at += 1e-3;

  const double own = nonzero_or(parameters, "mscale", 0);
  const double of_all = nonzero_or(parameters, "mscale_all_dim", 0);
  rope.amplitude = positive_or(parameters, "attention_factor",
                               own * of_all > 0 ? yarn_gain(rope.factor, own) / yarn_gain(rope.factor, of_all)
                                                : yarn_gain(rope.factor, 1));
}

void read_longrope(const Field& parameters, double trained_length, double length, Rope& rope) {
  const Field divisors = parameters[length > trained_length ? "long_factor" : "short_factor"];
  for (const Field& divisor : divisors.items()) rope.divisors.push_back(Settings::positive_in(divisor));
  if (count(rope.divisors) != rope.width / 2)
    divisors.fail("it has {} entries, but a head has {} frequencies", rope.divisors.size(), rope.width / 2);
  const double gain = std::log(std::max(rope.factor, 1.0)) / std::log(std::max(trained_length, 2.0));
  rope.amplitude = positive_or(parameters, "attention_factor", std::sqrt(1 + gain));
}

void read_scaling(Settings& settings, const Field& parameters, std::string type, double length, Rope& rope) {
  // Phi-3's first configs called LongRoPE by these names.
  if ((type == "su" || type == "yarn") && parameters.find("long_factor")) type = "longrope";
  if (type != "linear" && type != "dynamic" && type != "llama3" && type != "yarn" && type != "longrope")
    parameters.fail("'{}' is not a known type; use default, linear, dynamic, llama3, yarn or longrope", type);
  const auto positions = static_cast<double>(settings.size("model.positions"));
  // Here the key beside the parameters goes first.
  const std::optional<Field> beside = settings.find("rotary.trained_length");
  const double trained_length = beside
                                    ? Settings::positive_in(*beside)
                                    : positive_or(parameters, "original_max_position_embeddings", positions);
  rope.factor = type == "yarn" || type == "longrope"
                    ? positive_or(parameters, "factor", positions / trained_length)
                    : Settings::positive_in(parameters["factor"]);
  if (type == "dynamic") {
    const auto width = static_cast<double>(rope.width);
    const double stretch = std::max(1.0, length / positions);
    if (width > 2) rope.theta *= std::pow(rope.factor * (stretch - 1) + 1, width / (width - 2));
    rope.factor = 1;
  }
  if (type == "yarn") read_yarn(parameters, trained_length, rope);
  if (type == "longrope") read_longrope(parameters, trained_length, length, rope);
  if (type == "llama3") {
    rope.scaling = Rope::by_wavelength;
    rope.divided_at = kTurn * Settings::positive_in(parameters["low_freq_factor"]) / trained_length;
    rope.kept_at = kTurn * Settings::positive_in(parameters["high_freq_factor"]) / trained_length;
    if (rope.kept_at < rope.divided_at) parameters.fail("high_freq_factor must not be below low_freq_factor");
    // Llama 4 makes the ramp a step.
    if (rope.kept_at == rope.divided_at) rope.kept_at *= 1 + 1e-6;
  }
}

}  // namespace

void read_rope(Settings& settings, int64_t length, models::AttentionConfig& attention) {
  const std::vector<Field> sets = parameter_sets(settings);
  Rope rope;
  rope.style =
      static_cast<Rope::Style>(settings.choice("rotary.style", {"rotate_half", "halves", "interleaved"}));
  rope.is_in_float32 = settings.flag("rotary.in_float32");
  rope.width =
      rotated_width(settings, sets, attention.latent ? attention.latent->rotary_width : attention.head_width);
  rope.theta = strongest(settings, sets, "rotary.theta", "rope_theta");
  const std::string type =
      sets.empty() ? "default" : sets.back().text_or("rope_type", sets.back().text_or("type", "default"));
  if (type != "default") {
    read_scaling(settings, sets.back(), type, static_cast<double>(length), rope);
    if (settings.flag("rotary.scales_scores"))
      attention.scale *= std::pow(yarn_gain(rope.factor, nonzero_or(sets.back(), "mscale_all_dim", 0)), 2);
  }
  attention.rope = std::move(rope);
}

}  // namespace dtplan::io
