add_library(dtplan_output STATIC)
target_link_libraries(dtplan_output PUBLIC dtplan_runtime)
dtplan_add_unit(dtplan_output COLD app/output app/output/report)
include(output/report/embed.cmake)

add_executable(dtplan)
dtplan_add_unit(dtplan COLD app app/flags app/commands)  # All that sees CLI11.
target_link_libraries(dtplan PRIVATE dtplan_output CLI11::CLI11)
target_compile_definitions(dtplan PRIVATE DTPLAN_VERSION="${PROJECT_VERSION}")
set_target_properties(dtplan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
dtplan_loads_cuda(dtplan)

# Planning makes many small allocations, and takes about a fifth less time with it. Sanitizers bring their own.
find_library(MIMALLOC_LIBRARY mimalloc)
if(MIMALLOC_LIBRARY AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_libraries(dtplan PRIVATE ${MIMALLOC_LIBRARY})
endif()

# The binary, and what it loads.
add_custom_target(programs DEPENDS dtplan $<TARGET_NAME_IF_EXISTS:dtplan_cuda>)
