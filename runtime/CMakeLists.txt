file(GLOB sources CONFIGURE_DEPENDS *.cpp cpu/*.cpp gpu/*.cpp symmetric/*.cpp)
add_library(dtplan_runtime STATIC ${sources})
target_link_libraries(dtplan_runtime PUBLIC dtplan_planner dtplan_kernels PRIVATE ${CMAKE_DL_LIBS})
target_precompile_headers(dtplan_runtime PRIVATE ${dtplan_common_headers})
set_source_files_properties(cpu/blas.cpp PROPERTIES COMPILE_DEFINITIONS
  DTPLAN_BLAS_LIBRARY="$<$<BOOL:${DTPLAN_BLAS_LIBRARY}>:${DTPLAN_BLAS_LIBRARY}>")

# Recording a step is quick, and this halves the time to build it.
file(GLOB recording gpu/*.cpp)
set_source_files_properties(${recording} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

file(RELATIVE_PATH modules_from_binary ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/dtplan)
set_source_files_properties(modules.cpp PROPERTIES COMPILE_DEFINITIONS DTPLAN_MODULE_DIR="${modules_from_binary}")

add_subdirectory(cuda)
add_subdirectory(mpi)
