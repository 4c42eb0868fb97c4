file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(dtplan_test_support OBJECT ${support})
target_link_libraries(dtplan_test_support PUBLIC dtplan_output Catch2::Catch2 valijson)
target_compile_definitions(dtplan_test_support PUBLIC DTPLAN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The tests' own code is not hot, and Catch2's macros are slow to optimise.
target_compile_options(dtplan_test_support PUBLIC -O0)
if(TARGET Catch2::Catch2WithMain AND NOT Catch2_VERSION MATCHES "^2")
  target_compile_definitions(dtplan_test_support PUBLIC DTPLAN_CATCH2_V3)
endif()

# The GPU backend's tests have programs of their own.
file(GLOB_RECURSE suites CONFIGURE_DEPENDS planner/*_test.cpp runtime/*_test.cpp)
list(FILTER suites EXCLUDE REGEX "/runtime/gpu/[a-z_]*\\.cpp$")
add_executable(dtplan_tests ${suites})
target_link_libraries(dtplan_tests PRIVATE dtplan_test_support)
dtplan_unity_build(dtplan_tests)

# One CTest test a file: Catch2's -# tags each case with its file's name.
foreach(suite IN LISTS suites)
  get_filename_component(name ${suite} NAME_WE)
  add_test(NAME ${name} COMMAND dtplan_tests "-#" "[#${name}]" --warn NoAssertions)
endforeach()

add_executable(random_plans hardening/random_plans.cpp)
target_link_libraries(random_plans PRIVATE dtplan_runtime)
target_compile_options(random_plans PRIVATE -O0)
add_test(NAME random_plans COMMAND random_plans 0 300)

add_subdirectory(runtime/gpu)
add_subdirectory(runtime/symmetric)
if(TARGET dtplan_cuda)
  add_custom_target(gpu_check_programs DEPENDS programs dtplan_gpu_check dtplan_symmetric_check)
endif()

find_package(Python3 3.10 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "Python 3.10 or later was not found, so the command-line tests are left out")
  return()
endif()
file(GLOB scripts CONFIGURE_DEPENDS *_test.py cli/*_test.py)
foreach(script IN LISTS scripts)
  get_filename_component(name ${script} NAME_WE)
  add_test(NAME ${name} COMMAND Python3::Interpreter ${script})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT DTPLAN=$<TARGET_FILE:dtplan> SKIP_RETURN_CODE 77)
endforeach()
set_tests_properties(pytorch_test PROPERTIES COST 1)  # The longest, so it starts first.
