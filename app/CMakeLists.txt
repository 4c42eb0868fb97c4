add_compile_options($<$<NOT:$<CONFIG:Debug>>:-O1>)  # Nothing here is hot.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS output/*.cpp)
add_library(dtplan_output STATIC ${sources})
target_link_libraries(dtplan_output PUBLIC dtplan_runtime)
dtplan_unity_build(dtplan_output)
include(output/report/embed.cmake)

# Everything that sees CLI11 is compiled as one source.
file(GLOB sources CONFIGURE_DEPENDS main.cpp commands/*.cpp flags/*.cpp)
add_executable(dtplan ${sources})
target_link_libraries(dtplan PRIVATE dtplan_output CLI11::CLI11)
target_compile_definitions(dtplan PRIVATE DTPLAN_VERSION="${PROJECT_VERSION}")
set_target_properties(dtplan PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(dtplan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
dtplan_loads_cuda(dtplan)

# Planning makes many small allocations, and takes about a fifth less time with it. Sanitizers bring their own.
find_library(MIMALLOC_LIBRARY mimalloc)
if(MIMALLOC_LIBRARY AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_libraries(dtplan PRIVATE ${MIMALLOC_LIBRARY})
endif()

# The binary, and what it loads.
add_custom_target(programs DEPENDS dtplan $<TARGET_NAME_IF_EXISTS:dtplan_cuda>)
