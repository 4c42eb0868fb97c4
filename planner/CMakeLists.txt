file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(dtplan_planner STATIC ${sources})
target_link_libraries(dtplan_planner
  PUBLIC dtplan_options fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE simdjson::simdjson dtplan_minizip)
target_compile_definitions(dtplan_planner PRIVATE ZLIB_CONST)
dtplan_cold_folders(dtplan_planner compare explain io/hardware io/problems models ops/aten ops/exchanges ops/registry
  ops/tracing)
dtplan_unity_build(dtplan_planner)
