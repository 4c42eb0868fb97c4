file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(dtplan_planner STATIC ${sources})
target_link_libraries(dtplan_planner
  PUBLIC dtplan_options fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE simdjson::simdjson dtplan_minizip)
target_precompile_headers(dtplan_planner PRIVATE ${dtplan_common_headers})
include(io/report/embed.cmake)
