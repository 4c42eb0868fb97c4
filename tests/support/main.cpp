#include <spdlog/spdlog.h>

#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"

int main(int argc, char** argv) {
  spdlog::set_level(spdlog::level::err);
  return Catch::Session().run(argc, argv);
}
