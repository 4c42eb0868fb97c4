#include "app/flags/recorded_flags.h"

#include "app/flags/flag_values.h"
#include "app/flags/model_flags.h"
#include "planner/base/text.h"

namespace dtplan::app {
namespace {

/// By name, in the order in which they are declared: whether each may be repeated.
const std::vector<std::pair<std::string, bool>>& recorded_flags() {
  static const auto flags = [] {
    CLI::App command;
    command.set_help_flag();
    PlanningFlags planning;
    planning.add_to(command);
    std::vector<std::pair<std::string, bool>> names;
    for (const CLI::Option* option : command.get_options()) {
      if (option->get_name() != "--threads" && option->get_name() != "--trace")
        names.emplace_back(option->get_name(), option->get_items_expected_max() > 1);
    }
    return names;
  }();
  return flags;
}

bool replaces(const io::Origin::Option& given, const io::Origin::Option& recorded) {
  if (given.flag != recorded.flag) return false;
  const bool may_repeat = std::ranges::count(recorded_flags(), std::pair(given.flag, true)) > 0;
  if (!may_repeat || given.value == recorded.value) return true;
  std::error_code ignored;
  return recorded.is_file && (!io::is_there(*recorded.value) || io::is_stream(*recorded.value) ||
                              std::filesystem::equivalent(*recorded.value, *given.value, ignored));
}

bool is_replaced(const io::Origin::Option& recorded, const io::Origin& given) {
  return std::ranges::any_of(given.options, [&](const auto& own) { return replaces(own, recorded); });
}

std::vector<io::Origin::Option> merged(const io::Origin& recorded, const io::Origin& given) {
  std::vector<std::string> known;
  for (const auto& [flag, may_repeat] : recorded_flags()) known.push_back(flag);
  std::vector<io::Origin::Option> options;
  for (const io::Origin::Option& option : recorded.options) {
    if (std::ranges::count(known, option.flag) == 0)
      throw InputError("origin.options: {} is not a planning flag{}", option.flag,
                       did_you_mean(option.flag, known));
    if (is_replaced(option, given)) continue;
    if (option.value && io::is_stream(*option.value))
      throw InputError("its {0} was read from a stream; give {0} again", option.flag);
    options.push_back(option);
    // A plan was found within a recorded limit, so a bare number there is bytes however small it is.
    if (option.flag == "--memory" && option.value && memory_lacks_unit(*option.value))
      options.back().value = *option.value + "B";
  }
  options.insert(options.end(), given.options.begin(), given.options.end());
  return options;
}

}  // namespace

bool names_a_file(const CLI::Option& option, const std::string& value) {
  if (option.get_type_name().find("FILE") == std::string::npos) return false;
  if (option.get_name() == "--cluster" && names_a_preset(value) && value.find('+') == std::string::npos)
    return false;
  return option.get_name() == "--mesh" ? io::names_a_mesh_file(value) : io::is_there(value);
}

io::Origin origin_of(const CLI::App& command, const io::Path& graph) {
  io::Origin origin{graph};
  for (const auto& [flag, may_repeat] : recorded_flags()) {
    const CLI::Option& option = *command.get_option(flag);
    if (option.get_items_expected_max() == 0) {
      if (option.count() > 0 && option.as<bool>()) origin.options.push_back({flag});
      continue;
    }
    for (const std::string& value : option.results())
      origin.options.push_back({flag, value, names_a_file(option, value)});
  }
  return origin;
}

bool shapes_the_graph(const std::string& flag) {
  CLI::App command;
  io::ModelStep step;
  add_model_flags(command, step);
  return command.get_option_no_throw(flag) != nullptr || flag == "--train" || flag == "--dim" ||
         flag == "--rules" || flag == "--pin";
}

bool sets_prices(const std::string& flag) {
  CLI::App command;
  FrameworkFlags framework;
  framework.add_to(command);
  return command.get_option_no_throw(flag) != nullptr || flag == "--cluster" || flag == "--target";
}

io::Origin traced_to_graph(const io::Document& opened, const io::Origin& given) {
  if (!std::holds_alternative<Plan>(opened.contents)) return given;
  io::Origin origin{opened.origin.graph.empty() ? io::Path(io::kStandardInput) : opened.origin.graph};
  for (const auto& [flag, may_repeat] : recorded_flags()) {
    for (const io::Origin::Option& option : opened.origin.options) {
      const bool is_inherited = option.flag == flag && (flag == "--mesh" || shapes_the_graph(flag));
      if (is_inherited && !is_replaced(option, given)) origin.options.push_back(option);
    }
    for (const io::Origin::Option& option : given.options) {
      if (option.flag == flag) origin.options.push_back(option);
    }
  }
  return origin;
}

RecordedFlags::RecordedFlags(const io::Origin& recorded, const io::Origin& given, int threads)
    : graph_(given.graph.empty() ? recorded.graph : given.graph) {
  planning_.add_to(command_);
  std::vector<std::string> words = {"--threads", std::to_string(threads)};
  for (const io::Origin::Option& option : merged(recorded, given))
    words.push_back(option.value ? option.flag + "=" + *option.value : option.flag);
  std::ranges::reverse(words);  // CLI11 takes them from the back.
  try {
    command_.parse(words);
  } catch (const CLI::ParseError& error) {
    throw InputError("origin.options: {}", error.what());
  }
}

}  // namespace dtplan::app
