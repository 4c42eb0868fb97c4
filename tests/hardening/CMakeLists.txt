# A build of its own, by clang, with AddressSanitizer and UBSan. See scripts/sanitize and scripts/fuzz.
cmake_minimum_required(VERSION 3.24)
project(dtplan_hardening LANGUAGES C CXX)
option(DTPLAN_FUZZ "Build the fuzzer, and not the random plans" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
get_filename_component(root ../.. ABSOLUTE)
include(${root}/cmake/Dependencies.cmake)

set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/planner/*.cpp)
if(DTPLAN_FUZZ)
  set(program fuzz_readers)
  list(FILTER sources EXCLUDE REGEX "/planner/(compare|explain|io/report|io/results|lazy|solver|problem|strategies|search)/")
  list(APPEND sources ${root}/planner/solver/integer_lists.cpp)
  set(searching prefetch slack calibration)
  set(writing [a-z]*_writer problem_export program_json)
  foreach(name IN LISTS searching writing)
    list(FILTER sources EXCLUDE REGEX "/${name}\\.cpp$")
  endforeach()
  set(common_headers <nlohmann/json.hpp> <filesystem>)
  add_compile_options(-O1 -fno-inline-functions -fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer)
else()
  set(program random_plans)
  list(FILTER sources EXCLUDE REGEX "/planner/(compare|explain|models|io)/")
  file(GLOB runtime CONFIGURE_DEPENDS ${root}/runtime/*.cpp ${root}/runtime/cpu/*.cpp ${root}/runtime/symmetric/*.cpp)
  list(APPEND sources ${runtime})
  set(common_headers ${root}/planner/ops/aten/families.h ${root}/planner/search/planner.h ${root}/planner/problem/solving.h)
endif()

# Most of the time to build goes on the standard library's templates. With these flags it is spent once.
add_compile_options(${sanitizers} -gline-tables-only -ffp-contract=off -fpch-instantiate-templates)
add_link_options(${sanitizers})
add_library(dtplan_checked STATIC ${sources})
target_include_directories(dtplan_checked PUBLIC ${root})
target_compile_definitions(dtplan_checked PUBLIC _GLIBCXX_ASSERTIONS DTPLAN_BLAS_LIBRARY="" DTPLAN_MODULE_DIR="")
target_link_libraries(dtplan_checked PUBLIC
  fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json simdjson::simdjson dtplan_minizip Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(dtplan_checked PRIVATE
  <algorithm> <cmath> <map> <numeric> <set> <thread> <spdlog/spdlog.h>
  ${common_headers})

add_executable(${program} ${program}.cpp)
target_link_libraries(${program} PRIVATE dtplan_checked)
