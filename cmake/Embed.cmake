# Adds a source to `target` that defines `function`, which gives the text of each JSON file in `folder`.
function(dtplan_embed target folder function)
  file(GLOB files CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../${folder}/*.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(texts "")
  foreach(path IN LISTS files)
    file(READ ${path} text)
    string(APPEND texts "R\"embedded(${text})embedded\",\n")
  endforeach()
  set(source ${PROJECT_BINARY_DIR}/generated/${function}.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT "#include <string_view>\n#include <vector>\nnamespace dtplan::io {
std::vector<std::string_view> @function@() { return {\n@texts@}; }\n}\n")
  target_sources(${target} PRIVATE ${source})
endfunction()
