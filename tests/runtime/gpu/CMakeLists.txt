# One set of tests runs on a double of CUDA, and on a GPU.
add_library(dtplan_gpu_values OBJECT support.cpp values_test.cpp routing_test.cpp)
target_link_libraries(dtplan_gpu_values PUBLIC dtplan_test_support)

function(dtplan_gpu_executable name)
  add_executable(${name} ${ARGN} $<TARGET_OBJECTS:dtplan_test_support>)
  target_link_libraries(${name} PRIVATE dtplan_gpu_values)
  dtplan_loads_cuda(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

dtplan_gpu_executable(dtplan_gpu_tests double.cpp host_kernels.cpp host_libraries.cpp host_logic_test.cpp
  machine_test.cpp)
target_compile_definitions(dtplan_gpu_tests PRIVATE DTPLAN_CXX="${CMAKE_CXX_COMPILER}")
set_source_files_properties(host_libraries.cpp PROPERTIES COMPILE_OPTIONS -O1)
foreach(name values_test routing_test host_logic_test machine_test)
  add_test(NAME gpu_${name} COMMAND dtplan_gpu_tests "-#" "[#${name}]")
endforeach()

if(TARGET dtplan_cuda)
  dtplan_gpu_executable(dtplan_gpu_check on_cuda.cpp)
  target_compile_definitions(dtplan_gpu_tests PRIVATE DTPLAN_HAS_CUDA)
  if(NCCL_LIBRARY AND NCCL_INCLUDE_DIR)
    # The real transport, over a fake of the library.
    target_sources(dtplan_gpu_tests PRIVATE fake_nccl.cpp ${PROJECT_SOURCE_DIR}/runtime/cuda/nccl.cpp)
    target_compile_definitions(dtplan_gpu_tests PRIVATE DTPLAN_HAS_NCCL)
    target_include_directories(dtplan_gpu_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR}
      $<TARGET_PROPERTY:CUDA::cudart,INTERFACE_INCLUDE_DIRECTORIES>)
  endif()
endif()
