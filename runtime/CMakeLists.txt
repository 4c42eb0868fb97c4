file(GLOB sources CONFIGURE_DEPENDS *.cpp cpu/*.cpp gpu/*.cpp symmetric/*.cpp)
add_library(dtplan_runtime STATIC ${sources})
target_link_libraries(dtplan_runtime PUBLIC dtplan_planner dtplan_kernels PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(cpu/blas.cpp PROPERTIES COMPILE_DEFINITIONS
  DTPLAN_BLAS_LIBRARY="$<$<BOOL:${DTPLAN_BLAS_LIBRARY}>:${DTPLAN_BLAS_LIBRARY}>")

foreach(module cuda mpi)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${module}/CMakeLists.txt)
    add_subdirectory(${module})
  endif()
endforeach()
