add_library(dtplan_runtime STATIC)
target_link_libraries(dtplan_runtime PUBLIC dtplan_planner dtplan_kernels PRIVATE ${CMAKE_DL_LIBS})
file(RELATIVE_PATH modules_from_binary ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/dtplan)
target_compile_definitions(dtplan_runtime PRIVATE DTPLAN_MODULE_DIR="${modules_from_binary}"
  DTPLAN_BLAS_LIBRARY="$<$<BOOL:${DTPLAN_BLAS_LIBRARY}>:${DTPLAN_BLAS_LIBRARY}>")
dtplan_add_cpu_units(dtplan_runtime)
dtplan_add_unit(dtplan_runtime COLD runtime/gpu/device runtime/gpu/codegen runtime/gpu/record runtime/gpu/replay
  runtime/gpu runtime/mpi EXCEPT mpi/library.cpp)

add_subdirectory(cuda)
add_subdirectory(mpi)
