#pragma once

#include <CLI/CLI.hpp>

#include <cstdint>
#include <limits>
#include <string>

namespace dtplan::app {

/// A flag that takes a value, which --help shows as `type`. If that has "FILE" in it, see names_a_file().
template <class Value>
CLI::Option* add_value(CLI::App& command, const char* name, const char* type, Value& value,
                       std::string help) {
  return command.add_option(name, value, std::move(help))->type_name(type);
}

// For an option's transform(). Each rewrites what was typed as a plain decimal number, which is what CLI11
// then reads and a plan records. Left to itself, CLI11 takes "010" for eight.

/// See parse_count().
CLI::Validator count_between(int64_t least, int64_t most);
/// Above zero; see parse_seconds().
CLI::Validator seconds_up_to(double most = std::numeric_limits<double>::max());
/// From 0 to 100, with or without a '%'.
CLI::Validator percentage();

void add_threads_flag(CLI::App& command, int& threads, const char* help);

/// Whether a value of --memory has no unit and is too small to be meant as bytes: "80", "0.9" or "90%".
bool memory_lacks_unit(const std::string& text);

}  // namespace dtplan::app
