file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(dtplan ${sources})
target_link_libraries(dtplan PRIVATE dtplan_runtime CLI11::CLI11)
target_precompile_headers(dtplan PRIVATE ${dtplan_common_headers} <CLI/CLI.hpp>)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS DTPLAN_VERSION="${PROJECT_VERSION}")
set_target_properties(dtplan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
dtplan_loads_cuda(dtplan)

# Planning makes many small allocations, and takes about a fifth less time with it. Sanitizers bring their own.
find_library(MIMALLOC_LIBRARY mimalloc)
if(MIMALLOC_LIBRARY AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_libraries(dtplan PRIVATE ${MIMALLOC_LIBRARY})
endif()

# The binary, and what it loads.
add_custom_target(programs DEPENDS dtplan $<TARGET_NAME_IF_EXISTS:dtplan_cuda>)
