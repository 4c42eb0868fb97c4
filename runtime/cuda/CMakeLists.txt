# The CUDA backend: a library that the binary loads only when a GPU is asked for.
if(NOT TARGET CUDA::cudart)
  return()
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(dtplan_cuda_options INTERFACE)
target_include_directories(dtplan_cuda_options INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(dtplan_cuda_options INTERFACE dtplan_options fmt::fmt CUDA::cudart)
target_compile_options(dtplan_cuda_options INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr
  -Xcompiler=-Wall,-Wextra $<$<BOOL:${DTPLAN_WERROR}>:--Werror=all-warnings>>)

file(GLOB symmetric_sources CONFIGURE_DEPENDS symmetric*.cpp symmetric*.cu)
add_library(dtplan_cuda_symmetric OBJECT ${symmetric_sources})
target_link_libraries(dtplan_cuda_symmetric PUBLIC dtplan_cuda_options)

# The planner's and the runtime's symbols come from the executable that loads it.
add_library(dtplan_cuda MODULE cub.cpp cub_calls.cu cublas.cpp cuda_device.cpp kernel_cache.cpp missing_libraries.cpp)
target_link_libraries(dtplan_cuda PRIVATE dtplan_cuda_symmetric dtplan_cuda_options
  CUDA::cublas CUDA::cublasLt CUDA::nvrtc)
set_target_properties(dtplan_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS dtplan_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/dtplan)

# The headers that generated kernels include, as text for NVRTC.
set(embedded "")
foreach(header fused/cuda_block.h fused/elements.h fused/nvrtc_standard.h fused/types.h narrow_floats.h philox.h
               portable.h scalar.h special.h)
  file(READ ${PROJECT_SOURCE_DIR}/kernels/${header} text)
  string(APPEND embedded "std::pair<const char*, const char*>{\"kernels/${header}\", R\"header(${text})header\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/${header})
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/embedded_headers.h @ONLY CONTENT
  "#include <array>\n#include <utility>\nconstexpr std::array kEmbeddedHeaders = {\n@embedded@};\n")
target_include_directories(dtplan_cuda SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)

# Adds `name`.cpp if the library and all the headers are found.
function(dtplan_optional_library name)
  string(TOUPPER ${name} upper)
  find_library(${upper}_LIBRARY ${name} HINTS ${CUDAToolkit_LIBRARY_DIR})
  set(folders "")
  foreach(header IN LISTS ARGN)
    string(TOUPPER ${header}_INCLUDE_DIR folder)
    find_path(${folder} ${header}.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include)
    if(NOT ${folder} OR NOT ${upper}_LIBRARY)
      message(STATUS "lib${name} or ${header}.h was not found, so the CUDA backend does without ${name}")
      return()
    endif()
    list(APPEND folders ${${folder}})
  endforeach()
  target_sources(dtplan_cuda PRIVATE ${name}.cpp)
  target_include_directories(dtplan_cuda SYSTEM PRIVATE ${folders})
  target_link_libraries(dtplan_cuda PRIVATE ${${upper}_LIBRARY})
  set_property(SOURCE missing_libraries.cpp APPEND PROPERTY COMPILE_DEFINITIONS DTPLAN_HAS_${upper})
endfunction()
dtplan_optional_library(nccl nccl)
dtplan_optional_library(cudnn cudnn cudnn_frontend)
# The frontend is large, and only describes calls: optimising it would triple the time to build it.
set_source_files_properties(cudnn.cpp PROPERTIES COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O0)
