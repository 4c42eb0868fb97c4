# Compiles the sources of each folder as one, so that the standard library's templates are instantiated once
# a folder. Two files of a folder therefore cannot use one name in their unnamed namespaces.
function(dtplan_unity_build target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/..)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Adds to the library `target` the folders that a profile shows to be cold. At -O1 they build in half the time.
function(dtplan_cold_folders target)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE cold CONFIGURE_DEPENDS ${patterns})
  add_library(${target}_cold OBJECT ${cold})
  target_link_libraries(${target}_cold PRIVATE $<TARGET_PROPERTY:${target},LINK_LIBRARIES>)
  target_compile_options(${target}_cold PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
  dtplan_unity_build(${target}_cold)

  get_target_property(hot ${target} SOURCES)
  list(REMOVE_ITEM hot ${cold})
  set_target_properties(${target} PROPERTIES SOURCES "${hot};$<TARGET_OBJECTS:${target}_cold>")
endfunction()
