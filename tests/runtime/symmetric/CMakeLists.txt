# The same scenarios check the kernels on CPU threads, under ThreadSanitizer, and on a GPU.
set(scenarios transfer_scenarios.cpp variable_scenarios.cpp reduction_scenarios.cpp)
add_library(dtplan_symmetric_scenarios OBJECT ${scenarios})
target_link_libraries(dtplan_symmetric_scenarios PUBLIC dtplan_runtime)
target_compile_options(dtplan_symmetric_scenarios PRIVATE -O1)

add_executable(dtplan_symmetric_threads on_threads.cpp)
target_link_libraries(dtplan_symmetric_threads PRIVATE dtplan_symmetric_scenarios)
add_test(NAME symmetric_threads COMMAND dtplan_symmetric_threads 16)
# Its ranks wait by yielding, which is slow on a busy core.
set_tests_properties(symmetric_threads PROPERTIES RUN_SERIAL ON)

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_compiles("int main() {}" DTPLAN_HAS_TSAN)
if(DTPLAN_HAS_TSAN AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  # All of the runtime that the scenarios reach is compiled again.
  add_executable(dtplan_symmetric_tsan on_threads.cpp)
  dtplan_add_unit(dtplan_symmetric_tsan runtime/host runtime/comm runtime/symmetric EXCEPT modules.cpp)
  target_compile_options(dtplan_symmetric_tsan PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(dtplan_symmetric_tsan PRIVATE -fsanitize=thread)
  target_link_libraries(dtplan_symmetric_tsan PRIVATE dtplan_symmetric_scenarios)
  set_target_properties(dtplan_symmetric_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  # Older ThreadSanitizers cannot start under the address randomisation of newer kernels.
  execute_process(COMMAND setarch -R true RESULT_VARIABLE setarch_failed OUTPUT_QUIET ERROR_QUIET)
  if(NOT setarch_failed)
    set(launcher setarch -R)
  endif()
  add_test(NAME symmetric_tsan COMMAND ${launcher} $<TARGET_FILE:dtplan_symmetric_tsan> 3)
  set_tests_properties(symmetric_tsan PROPERTIES RUN_SERIAL ON ENVIRONMENT TSAN_OPTIONS=halt_on_error=1)
else()
  message(STATUS "ThreadSanitizer is not available, so its test is left out")
endif()

if(TARGET dtplan_cuda_symmetric)
  add_executable(dtplan_symmetric_check on_gpu.cpp gpu_timing.cpp)
  target_link_libraries(dtplan_symmetric_check PRIVATE dtplan_cuda_symmetric dtplan_symmetric_scenarios
    CUDA::cudart ${CMAKE_DL_LIBS})
  set_target_properties(dtplan_symmetric_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME symmetric_gpu COMMAND dtplan_symmetric_check --no-timing)
  set_tests_properties(symmetric_gpu PROPERTIES SKIP_RETURN_CODE 3)
endif()
