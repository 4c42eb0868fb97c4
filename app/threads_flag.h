#pragma once

#include <CLI/CLI.hpp>

namespace dtplan::app {

inline void add_threads_flag(CLI::App& command, int& threads, const char* help) {
  command.add_option("--threads", threads, help)->type_name("N")->check(CLI::Range(1, 1024).description(""));
}

}  // namespace dtplan::app
