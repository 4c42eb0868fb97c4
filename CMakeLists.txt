cmake_minimum_required(VERSION 3.24)
project(dtplan VERSION 0.1.0 DESCRIPTION "A sharding planner for large models" LANGUAGES C CXX)

option(DTPLAN_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(DTPLAN_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(SKBUILD)  # pip puts a wheel's data under the environment's prefix, so the layout is the usual one.
  set(CMAKE_INSTALL_BINDIR ${SKBUILD_DATA_DIR}/bin)
  set(CMAKE_INSTALL_LIBDIR ${SKBUILD_DATA_DIR}/libexec)  # `pip install --target` drops lib/.
  set(CMAKE_INSTALL_DATAROOTDIR ${SKBUILD_DATA_DIR}/share)
endif()
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Unity.cmake)

add_library(dtplan_options INTERFACE)
target_include_directories(dtplan_options INTERFACE ${PROJECT_SOURCE_DIR})
# Fused multiply-adds would make a plan depend on the processor.
target_compile_options(dtplan_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall -Wextra -Wpedantic -Wnon-virtual-dtor
  $<$<BOOL:${DTPLAN_WERROR}>:-Werror>>
  # GCC 12 sees overlaps and overflows inside std::string and std::vector that are not there.
  $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-stringop-overread -Wno-stringop-overflow -Wno-array-bounds>)

add_subdirectory(kernels)
add_subdirectory(planner)
add_library(dtplan::planner ALIAS dtplan_planner)
add_subdirectory(runtime)
add_subdirectory(app)
if(DTPLAN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
