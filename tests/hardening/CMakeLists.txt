# A build of its own, by clang, with AddressSanitizer and UBSan. See scripts/sanitize and scripts/fuzz.
cmake_minimum_required(VERSION 3.24)
project(dtplan_hardening LANGUAGES C CXX)
option(DTPLAN_FUZZ "Build the fuzzer, and not the random plans" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
get_filename_component(root ../.. ABSOLUTE)
include(${root}/cmake/Dependencies.cmake)
include(${root}/cmake/Unity.cmake)

set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -gline-tables-only -ffp-contract=off)
add_link_options(${sanitizers})
if(DTPLAN_FUZZ)
  set(program fuzz_readers)
  add_compile_options(-O1 -fno-inline-functions -fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer)
else()
  set(program random_plans)
  set(CMAKE_BUILD_TYPE Debug)  # Nothing is optimised: the build takes longer than the run.
  set(CMAKE_CXX_FLAGS_DEBUG "")
endif()

add_library(dtplan_checked STATIC)
dtplan_add_graph_units(dtplan_checked)
dtplan_add_search_units(dtplan_checked)
if(DTPLAN_FUZZ)
  dtplan_add_format_units(dtplan_checked)
else()
  dtplan_add_cpu_units(dtplan_checked)
endif()
target_include_directories(dtplan_checked PUBLIC ${root})
target_compile_definitions(dtplan_checked PUBLIC _GLIBCXX_ASSERTIONS ZLIB_CONST DTPLAN_BLAS_LIBRARY="" DTPLAN_MODULE_DIR="")
target_link_libraries(dtplan_checked PUBLIC
  fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json simdjson::simdjson dtplan_minizip Threads::Threads ${CMAKE_DL_LIBS})

add_executable(${program} ${program}.cpp)
target_link_libraries(${program} PRIVATE dtplan_checked)
