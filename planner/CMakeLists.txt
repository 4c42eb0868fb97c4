add_library(dtplan_planner STATIC)
target_link_libraries(dtplan_planner
  PUBLIC dtplan_options fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE simdjson::simdjson dtplan_minizip)
target_compile_definitions(dtplan_planner PRIVATE ZLIB_CONST)
dtplan_add_graph_units(dtplan_planner)
dtplan_add_search_units(dtplan_planner)
dtplan_add_format_units(dtplan_planner)
dtplan_add_unit(dtplan_planner COLD planner/compare planner/explain)
dtplan_add_unit(dtplan_planner COLD planner/trainers planner/io/trainers)
