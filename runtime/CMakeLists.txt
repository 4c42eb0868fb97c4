file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/runtime/(cuda/[a-z_]*|mpi/library)\\.cpp$")  # These are loadable modules.
add_library(dtplan_runtime STATIC ${sources})
target_link_libraries(dtplan_runtime PUBLIC dtplan_planner dtplan_kernels PRIVATE ${CMAKE_DL_LIBS})
file(RELATIVE_PATH modules_from_binary ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/dtplan)
target_compile_definitions(dtplan_runtime PRIVATE DTPLAN_MODULE_DIR="${modules_from_binary}"
  DTPLAN_BLAS_LIBRARY="$<$<BOOL:${DTPLAN_BLAS_LIBRARY}>:${DTPLAN_BLAS_LIBRARY}>")
dtplan_cold_folders(dtplan_runtime check comm gpu mpi)
dtplan_unity_build(dtplan_runtime)

add_subdirectory(cuda)
add_subdirectory(mpi)
